"""Lowers a tile program to one kernel, whose tasks are the programs of the grid."""

import math
from collections.abc import Collection, Sequence
from functools import partial, reduce

from tensmith.core import functions
from tensmith.core.dtypes import FLOAT32, INT32, INT64, Number
from tensmith.core.machine import Machine
from tensmith.core.shapes import Index, dense_strides, replaced, unflatten
from tensmith.core.symbolic import Dimension, Size, ceil_divide, product, typical
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops import tiles
from tensmith.graph.ops.launch import decoded
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder, Span
from tensmith.library import gemm, maths
from tensmith.library.arithmetic import Arithmetic
from tensmith.library.fused_stage import Placement
from tensmith.library.jit.prefetch import plan_prefetches
from tensmith.library.jit.staging import plan_staging
from tensmith.library.jit.sweeps import UNROLL, Row, Sweeper, long_axis

_TASK_SIZE = 1 << 16  # elements of tiles
_MAX_ITERATIONS = 1 << 62
# An extreme that minds NaN takes three instructions. These take one, and start from infinity.
_QUICKER = {"fmax": ("at_least", -math.inf), "fmin": ("at_most", math.inf)}
_ADD = ops.Elementwise("add")
_COLLIDING_PITCH = 512  # bytes, from which the rows of a product's operand share sets of the cache


def lower_tiles(
    program: tiles.TileProgram,
    machine: Machine,
    arrays: Sequence[ir.Buffer],
    grid: Sequence[Size],
    numbers: Sequence[Size],
    changing: Collection[int],
) -> ir.Kernel:
    """Lowers one launch. `changing` are the arrays whose elements a store may reach."""
    k = KernelBuilder(f"jit_{program.identifier}", machine)
    lowering = _TileLowering(k, program, arrays, changing)
    count = product(grid)
    share = _programs_per_task(program)
    span = Span.part(count, share, *k.tasks(ceil_divide(count, share)))
    for number in k.loop(span.start, span.stop) if count != 0 else ():
        values = *numbers, *grid, *unflatten(number, grid[::-1])[::-1]
        for node, value in zip(
            (*program.numbers, *program.grid, *program.place), values, strict=True
        ):
            lowering.held[node] = _number(k, node, value)
        lowering.prefetches = list(plan_prefetches(lowering))
        lowering.emit(program.body)
    return k.finish()


def lower_alone(
    program: tiles.TileProgram, machine: Machine, changing: Collection[int]
) -> ir.Procedure:
    """A procedure for any launch. Its sizes are the grid, each array's length, and numbers."""
    grid = [Dimension("grid", 1, (1 << 31) - 1, 1) for _ in program.grid]
    lengths = [Dimension("length", 0, 1 << 48, 1) for _ in program.arrays]
    numbers = [Dimension("number", -(1 << 63), (1 << 63) - 1, 1) for _ in program.numbers]
    arrays = tuple(ir.Buffer(x.dtype, n.expr) for x, n in zip(program.arrays, lengths, strict=True))
    extents, values = ([x.expr for x in sizes] for sizes in (grid, numbers))
    kernel = lower_tiles(program, machine, arrays, extents, values, changing)
    sizes, written = (*grid, *lengths, *numbers), frozenset(arrays[n] for n in program.written)
    return ir.Procedure(((kernel,),), arrays, (), {}, sizes, (), updated=written)


def _number(k: KernelBuilder, node: Node, value: Size) -> ir.Register:
    if isinstance(value, int):
        return k.immediate(decoded(value, node.dtype).item(), node.dtype)
    if node.dtype == FLOAT32:
        return k.bitcast(k.cast(k.from_index(value), INT32), FLOAT32)
    return k.cast(k.from_index(value), node.dtype)


def _programs_per_task(program: tiles.TileProgram) -> int:
    """How many programs make a task. One with a loop may be of any length, so is alone."""
    statements = list(tiles.walk(program.body))
    if any(isinstance(x, tiles.TileLoop) for x in statements):
        return 1
    work = sum(typical(x.type.size + x.flops) for x in statements if isinstance(x, Node))
    return max(1, _TASK_SIZE // max(1, work))


class _TileLowering(Sweeper):
    def __init__(
        self,
        k: KernelBuilder,
        program: tiles.TileProgram,
        arrays: Sequence[ir.Buffer],
        changing: Collection[int],
    ) -> None:
        super().__init__(k, program, arrays)
        self.plan = plan_staging(program, changing)
        self._operands = {x for node in self.plan.products.values() for x in node.operands}

    def emit(self, block: tiles.Block) -> None:
        reductions = {
            x.operands[0]: x for x in block if isinstance(x, Node) and self._fuses_into_sweep(x)
        }
        for statement in block:
            match statement:
                case Node() if statement in self.plan.needed and statement not in self.staged:
                    self.k.origin = statement.origins[0]
                    self._emit_node(statement, reductions.get(statement))
                case tiles.Exit(flag):
                    self.k.leave(self.read(flag, ()))
                case tiles.TileBranch():
                    self._emit_branch(statement)
                case tiles.TileLoop():
                    self._emit_loop(statement)

    def _fuses_into_sweep(self, node: Node) -> bool:
        """Whether it is a reduction that the sweep which stages its operand can do on the way."""
        is_free = node in self.plan.staged and node not in self.plan.in_place
        return is_free and isinstance(node.op, ops.Reduce) and _is_along_rows(node)

    def _emit_node(self, node: Node, reduction: Node | None) -> None:
        if isinstance(node.op, tiles.TileStore | ops.Checked):
            for index in self.sweep(node):
                self.compute(node, index)
        elif not node.rank:
            self.held[node] = self.compute(node, ())
        elif isinstance(node.op, tiles.TileAtomic):
            self._emit_atomic(node)
        elif node in self.plan.staged:
            older = self.plan.in_place.get(node)
            place = self.staged[older] if older else self._scratch(node)
            if node in self.plan.products:
                self._multiply(self.plan.products[node], node, place)
            elif isinstance(node.op, ops.Reduce):
                (self._reduce_rows if _is_along_rows(node) else self._reduce_across)(node, place)
            elif isinstance(node.op, ops.Scan):
                self._scan(node, place)
            elif reduction:
                self.staged[reduction] = self._scratch(reduction)
                self._reduce_rows(reduction, self.staged[reduction], place)
            else:
                self._fill(place, node)
            self.staged[node] = place

    def _emit_atomic(self, node: Node) -> None:
        place = self._scratch(node) if node in self.plan.staged else None
        for index in self.k.nest(node.shape):
            old = self.compute(node, index)
            if place:
                self._write(place, index, old)
        if place:
            self.staged[node] = place

    def _scratch(self, node: Node) -> Placement:
        shape, order = node.shape, tuple(range(node.rank))
        if node in self._operands and typical(shape[-1]) * node.dtype.itemsize >= _COLLIDING_PITCH:
            shape = replaced(shape, -1, shape[-1] + ops.PANEL)
        buffer = self.k.scratch(node.dtype, product(shape))
        return Placement(buffer, order, dense_strides(shape, order), (0,) * node.rank)

    def _write(self, place: Placement, index: Index, value: ir.Register) -> None:
        self.k.store(place.buffer, place.offset(index), value)

    def _fill(self, place: Placement, node: Node) -> None:
        for index in self.sweep(node):
            self._write(place, index, self.read(node, index))

    # Control flow

    def _declare(self, variable: Node) -> None:
        if variable.rank:
            self.staged[variable] = self._scratch(variable)
        else:
            zero = self.k.immediate(0, INT32)
            self.held[variable] = self.k.variable(maths.cast(self.k, zero, variable.dtype), False)

    def _assign(self, pairs: Sequence[tuple[Node, Node]]) -> None:
        """Gives variables their values, all at once."""
        k, scalars = self.k, []
        for variable, value in pairs:
            k.origin = (value.origins or variable.origins)[0]
            if not variable.rank:
                scalars.append((self.held[variable], k.variable(self.read(value, ()), False)))
            elif self.staged.get(value) != self.staged[variable]:
                self._fill(self.staged[variable], value)
        for register, copy in scalars:
            assert isinstance(register, ir.Variable)
            k.assign(register, copy)

    def _emit_branch(self, branch: tiles.TileBranch) -> None:
        k = self.k
        for choice in branch.merged:
            self._declare(choice.variable)
        flag = k.to_index(k.cast(self.read(branch.flag, ()), INT64), 2, None)
        for _ in k.when(flag):
            self.emit(branch.then)
            self._assign([(choice.variable, choice.first) for choice in branch.merged])
        for _ in k.when(1 - flag):
            self.emit(branch.otherwise)
            self._assign([(choice.variable, choice.second) for choice in branch.merged])

    def _emit_loop(self, loop: tiles.TileLoop) -> None:
        k, shifts, whole = self.k, {}, []
        for choice in loop.carried:
            if choice in self.plan.shifts:
                shifts[choice] = k.variable(k.immediate(0, choice.variable.dtype), False)
                self.shifted[choice.variable] = choice.first, shifts[choice]
            else:
                self._declare(choice.variable)
                whole.append(choice)
        self._assign([(choice.variable, choice.first) for choice in whole])
        limit = self.read(loop.limit, ()) if loop.limit else k.immediate(_MAX_ITERATIONS, INT64)
        for iteration in k.loop(0, k.to_index(limit, _MAX_ITERATIONS + 1, None)):
            self.held[loop.turn] = k.from_index(iteration)
            self.emit(loop.body)
            for choice, shift in shifts.items():
                for step in self.plan.shifts[choice]:
                    amount = self.shifted[step][1] if step.rank else self.read(step, ())
                    k.assign(shift, k.apply("add", shift, amount))
            self._assign([(choice.variable, choice.second) for choice in whole])

    # Operators that are more than one sweep

    def _multiply(self, node: Node, root: Node, place: Placement) -> None:
        k, (a, b), outer = self.k, node.operands, self.k.origin
        columns = typical(node.shape[1])

        def right(step: Index, column: Size) -> ir.Register:
            if columns < k.machine.lanes:  # The product reads a whole vector.
                column = k.lane(columns)
            return self.read(b, (*step, column))

        def finish(row: Size, column: Size, total: ir.Register) -> None:
            self.held[node] = total if columns > 1 or not total.vector else k.first(total)
            k.origin = outer
            self._write(place, (row, column), self.read(root, (row, column)))
            k.origin = node.origins[0]

        k.origin = node.origins[0]
        p = gemm.Gemm(
            rows=node.shape[0],
            columns=columns,
            depth=a.shape[1:],
            left=lambda row, step, _: self.read(a, (row, *step)),
            right=right,
            finish=finish,
            finish_cost=_cost(root, node),
            arithmetic=Arithmetic(node.dtype),
        )
        if p.tile(k.machine).streams:
            gemm.multiply_by_strips(k, p, Span.whole(columns))
        else:
            gemm.multiply(k, p)
        del self.held[node]

    def _reduce_across(self, node: Node, place: Placement) -> None:
        assert isinstance(node.op, ops.Reduce)
        k, function, (x,), (axis,) = self.k, node.op.function, node.operands, node.op.axes
        start = k.immediate(functions.identity(function, node.dtype), node.dtype)
        for position in k.vectors(Span.whole(place.buffer.size)):
            k.store(place.buffer, position, start)
        for index in self.sweep(x):
            cell = replaced(index, axis, 0)
            so_far = k.load(place.buffer, place.offset(cell))
            self._write(place, cell, maths.apply(k, function, so_far, self.read(x, index)))

    def _reduce_rows(self, node: Node, place: Placement, keep: Placement | None = None) -> None:
        """Reduces each row. With `keep`, it also stages the operand there."""
        assert isinstance(node.op, ops.Reduce)
        k, function, (x,) = self.k, node.op.function, node.operands
        exact = function, functions.identity(function, node.dtype)
        for row in self.rows(x.shape):
            quick = maths.term(k, self._fold(x, row, *_QUICKER.get(function, exact), keep))
            self._write(place, row(0), quick.value)
            if function in _QUICKER:
                self.staged |= {x: keep} if keep else {}
                prefetches, self.prefetches = self.prefetches, []  # not for this rare sweep
                for _ in k.provided((~(abs(quick) < math.inf)).value):
                    self._write(place, row(0), self._fold(x, row, *exact))
                self.prefetches = prefetches

    def _fold(
        self, x: Node, row: Row, function: str, start: Number, keep: Placement | None = None
    ) -> ir.Register:
        k, sums = self.k, list[ir.Register]()
        variables = [k.variable(k.immediate(start, x.dtype), vector=True) for _ in range(UNROLL)]
        for index, number in self.along(x, row, unrolls=True):
            value, total = self.read(x, index), variables[number]
            if keep:
                self._write(keep, index, value)
            k.assign(
                total, maths.apply(k, function, total, k.in_use(ir.lane_of(*index), value, start))
            )
            sums += [total] * (total not in sums)
        return maths.across(k, function, reduce(partial(maths.apply, k, function), sums))

    def _scan(self, node: Node, place: Placement) -> None:
        assert isinstance(node.op, ops.Scan)
        k, function, axis = self.k, node.op.function, node.op.axis
        for start in k.nest(replaced(node.shape, axis, 1)):
            total = k.variable(
                k.immediate(functions.identity(function, node.dtype), node.dtype), False
            )
            for position in k.loop(0, node.shape[axis]):
                index = replaced(start, axis, position)
                k.assign(total, maths.apply(k, function, total, self.read(node.operands[0], index)))
                self._write(place, index, total)


def _is_along_rows(reduction: Node) -> bool:
    assert isinstance(reduction.op, ops.Reduce)
    return reduction.op.axes == (long_axis(reduction.operands[0].shape),)


def _cost(root: Node, product: Node) -> int:
    """The cost of an epilogue. Only one that adds the product to something is surely short."""
    return 1 if root is product or (product in root.operands and root.op == _ADD) else 1 << 10
