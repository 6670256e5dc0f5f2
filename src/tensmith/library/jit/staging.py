"""Decides which tiles are staged in scratch. The others are computed where they are read.

A sweep runs over one staged tile, or over one store, and computes on the fly all that leads there
from other staged tiles. So a vector add is one sweep with no scratch. Integers are never staged for
being shared, because an address has to keep its formula to become a plain vector load.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from tensmith.core.dtypes import FLOATS, NARROW_FLOATS
from tensmith.core.functions import FUNCTIONS
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops import tiles

_DEPTH_LIMIT = 48  # of a sweep's expression, which is built by recursion
_MAX_REDONE = 6  # the depth to which two sweeps compute a tile each, for less than its store costs
# These do not read their operands vector by vector, in the order of their own elements.
_REORDERING = (ops.Permute, ops.Reshape, ops.Reduce, ops.Scan, ops.MatMul, tiles.TileAtomic)


@dataclass
class Staging:
    staged: set[Node] = field(default_factory=set)
    needed: set[Node] = field(default_factory=set)
    products: dict[Node, Node] = field(default_factory=dict)  # by the tile that is their epilogue
    in_place: dict[Node, Node] = field(default_factory=dict)  # a tile, and whose scratch it takes
    # The variables to which each iteration only adds scalars, such as pointers, with those scalars.
    # One that is a variable itself stands for all that an inner loop has added to it.
    shifts: dict[tiles.TileChoice, list[Node]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Reading:
    time: int  # of the sweep, counted back from the end
    block: int
    root: Node | None = None
    route: tuple[Node, ...] = ()  # the nodes on the way that rearrange elements
    repeated: bool = False


def plan_staging(program: tiles.TileProgram, changing: Collection[int]) -> Staging:
    planner = _Planner(changing)
    for statement in reversed(list(tiles.walk(program.body))):  # inner loops first
        for choice in statement.carried if isinstance(statement, tiles.TileLoop) else ():
            planner.find_shift(choice)
    planner.visit(program.body)
    return planner.plan


class _Planner:
    def __init__(self, changing: Collection[int]) -> None:
        self.plan, self.changing, self.time = Staging(), changing, 0
        self.readings: defaultdict[Node, set[_Reading]] = defaultdict(set)
        self.depths: defaultdict[Node, int] = defaultdict(int)
        self.times: dict[Node, int] = {}  # of each sweep
        self.shifted: dict[Node, Node] = {}  # each such variable's first value

    def find_shift(self, choice: tiles.TileChoice) -> None:
        node, steps = choice.second, []
        while node is not choice.variable:
            if node in self.shifted:
                steps.append(node)
                node = self.shifted[node]
            elif node.op == ops.Elementwise("copy"):
                node = node.operands[0]
            elif node.op == ops.Elementwise("add") and not all(x.rank for x in node.operands):
                step, node = sorted(node.operands, key=lambda x: x.rank)
                steps.append(step)
            else:
                return
        if node.rank and node.dtype.kind == "i":
            self.plan.shifts[choice], self.shifted[node] = steps, choice.first

    def visit(self, block: tiles.Block) -> None:
        for statement in reversed(block):
            match statement:
                case Node():
                    self._visit_node(statement, block)
                case tiles.Exit(flag):
                    self._read(flag, block)
                case tiles.TileBranch(flag, merged, then, otherwise):
                    for arm, is_first in ((otherwise, False), (then, True)):
                        for choice in merged:
                            self._read(choice.first if is_first else choice.second, arm)
                        self.visit(arm)
                    self._read(flag, block)
                case tiles.TileLoop():
                    self._visit_loop(statement, block)

    def _read(self, node: Node, block: tiles.Block) -> None:
        self.readings[node].add(_Reading(self._tick(), id(block)))

    def _tick(self) -> int:
        self.time += 1
        return self.time

    def _visit_loop(self, loop: tiles.TileLoop, block: tiles.Block) -> None:
        plan, start = self.plan, self.time
        whole = [choice for choice in loop.carried if choice not in plan.shifts]
        for choice in loop.carried:
            for node in plan.shifts.get(choice, [choice.second]):
                self._read(node, loop.body)
        plan.staged.update(choice.second for choice in whole if choice.second.rank)
        self.visit(loop.body)
        for choice in loop.carried:
            readings = self.readings[choice.variable]
            if choice in plan.shifts:
                self.readings[choice.first] |= {replace(x, repeated=True) for x in readings}
                continue
            self._read(choice.first, block)
            if choice.second.rank:
                self._reuse_scratch(
                    choice.variable, choice.second, [x for x in readings if x.time > start]
                )
        if loop.limit:
            self._read(loop.limit, block)

    def _reuse_scratch(self, tile: Node, later: Node, readings: Iterable[_Reading]) -> None:
        """Gives a tile's scratch to another, if each element is read before that one writes it."""
        if later.type == tile.type and all(
            not x.route and not x.repeated if x.root is later else x.time > self.times[later]
            for x in readings
        ):
            self.plan.in_place[later] = tile

    def _visit_node(self, node: Node, block: tiles.Block) -> None:
        plan, op, readings = self.plan, node.op, self.readings[node]
        is_effect = isinstance(op, tiles.TileStore | tiles.TileAtomic | ops.Checked)
        if isinstance(op, ops.Source) or not (readings or is_effect):
            return
        plan.needed.add(node)
        depth = self.depths[node] + 1
        if isinstance(op, tiles.TileAtomic) and node.rank:
            self._stage_around_atomic(node)
        if is_effect or not node.rank or not self._may_inline(node, block):
            if node.rank and not is_effect:
                plan.staged.add(node)
                last = min(readings, key=lambda reading: reading.time)
                is_vacant = last.root in plan.staged and last.root not in plan.in_place
                if last.root and is_vacant and last.block == id(block):
                    self._reuse_scratch(node, last.root, readings)
            self.times[node] = self._tick()
            readings, depth = {_Reading(self.time, id(block), node)}, 0
        if isinstance(op, ops.MatMul):
            (reading,) = readings
            assert reading.root is not None
            plan.products[reading.root] = node
            plan.staged.update(x for x in node.operands if not isinstance(x.op, tiles.Given))
        for x in node.operands:
            moves = isinstance(op, _REORDERING)
            grows = x.type.size != node.type.size and not moves
            self.depths[x] = max(self.depths[x], depth)
            self.readings[x] |= {
                replace(r, route=r.route + (node,) * moves, repeated=r.repeated or grows)
                for r in readings
            }

    def _stage_around_atomic(self, node: Node) -> None:
        """It runs once, element by element. Its values get a vectorised sweep of their own."""
        if self.readings[node]:
            self.plan.staged.add(node)
        values = node.operands[2]
        if not isinstance(values.op, ops.Source | ops.View):
            self.plan.staged.add(values)

    def _may_inline(self, node: Node, block: tiles.Block) -> bool:
        """Whether the tile is computed inside the sweeps that read it, and not staged."""
        op, (reading, *others) = node.op, self.readings[node]
        if node in self.plan.staged or self.depths[node] >= _DEPTH_LIMIT:
            return False
        is_single = not others and not reading.repeated and reading.block == id(block)
        if isinstance(op, tiles.TileLoad):
            return is_single and op.array not in self.changing
        if isinstance(op, ops.MatMul):
            root = reading.root
            is_vacant = root in self.plan.staged and root not in self.plan.products
            return is_single and is_vacant and not reading.route
        if isinstance(op, ops.Reduce | ops.Scan):
            return False
        is_cheap = isinstance(op, ops.Elementwise) and FUNCTIONS[op.function].cost == 1
        is_twice = len(others) == 1 and all(
            x.block == id(block) and not x.repeated for x in (reading, *others)
        )
        if is_cheap and is_twice and self.depths[node] < _MAX_REDONE:
            return True
        return is_single or isinstance(op, ops.View) or node.dtype not in FLOATS + NARROW_FLOATS
