"""Emits sweeps: vectorised loops over a tile's rows that compute its elements."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

from tensmith.core.dtypes import INT32
from tensmith.core.shapes import Index, Shape, broadcast_index
from tensmith.core.symbolic import Size, Symbol, maximum, minimum, stride
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops import tiles
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder
from tensmith.library import maths
from tensmith.library.fused_stage import Placement, compute_element
from tensmith.library.jit.addresses import (
    AffineAnalysis,
    NotAffine,
    at,
    columns_in_use,
    columns_within,
)
from tensmith.library.jit.atomics import emit_atomic

Row: TypeAlias = Callable[[Size], Index]  # gives the index of a column

UNROLL = 4  # vectors of a row, where that hides the latency of a reduction


class RowPrefetch(NamedTuple):
    """A row of an array to prefetch."""

    buffer: ir.Buffer
    offset: Size
    column: Symbol


def long_axis(shape: Shape) -> int | None:
    """The axis that is vectorised: the last whose extent is not 1."""
    return next((axis for axis in reversed(range(len(shape))) if shape[axis] != 1), None)


class Sweeper:
    def __init__(
        self, k: KernelBuilder, program: tiles.TileProgram, arrays: Sequence[ir.Buffer]
    ) -> None:
        self.k, self.program, self.arrays = k, program, arrays
        self.held: dict[Node, ir.Register] = {}  # scalars, and a product's sum in its epilogue
        self.staged: dict[Node, Placement] = {}
        self.shifted: dict[Node, tuple[Node, ir.Register]] = {}  # as a first value and a shift
        self.prefetches: list[RowPrefetch] = []  # for the first compute-only sweep of their length
        self._plain: dict[Node, Size] = {}  # the offset of each access that needs no mask here
        self._idle: set[Node] = set()  # the accesses whose mask is false here

    # Loops

    def rows(self, shape: Shape) -> Iterator[Row]:
        axis = long_axis(shape)
        assert axis is not None
        ones = (0,) * (len(shape) - axis - 1)
        for outer in self.k.nest(shape[:axis]):
            yield lambda column, outer=outer: (*outer, column, *ones)  # type: ignore[misc]

    def sweep(self, root: Node) -> Iterator[Index]:
        """Indices that cover a tile, for reading it."""
        if long_axis(root.shape) is None:
            yield (0,) * root.rank
            return
        for row in self.rows(root.shape):
            yield from (index for index, _ in self.along(root, row))

    def along(self, root: Node, row: Row, unrolls: bool = False) -> Iterator[tuple[Index, int]]:
        """The vectors of a row, each with its number in an unrolled loop."""
        k, lanes = self.k, self.k.machine.lanes
        length = next(n for n in reversed(root.shape) if n != 1)
        assert isinstance(length, int)
        column, vectors = Symbol("column", 0, length - 1), length // lanes
        if vectors and (stretches := self._stretches(root, row(column.expr), column)):
            offsets, plain, used = stretches
            for number in k.loop(0, plain):
                position = number * lanes + k.lane()
                self._plain = {x: at(offset, column, position) for x, offset in offsets.items()}
                yield row(position), 0
            self._plain = {}
            yield from ((row(n * lanes + k.lane()), 0) for n in k.loop(plain, used))
            self._idle = set(offsets)
            if not (root in offsets and isinstance(root.op, tiles.TileStore)):
                yield from ((row(n * lanes + k.lane()), 0) for n in k.loop(used, vectors))
            self._idle = set()
            return
        prefetches = [x for x in self.prefetches if x.column.high == column.high and root.rank == 1]
        self.prefetches = [x for x in self.prefetches if x not in prefetches]
        copies = UNROLL if unrolls and vectors >= UNROLL else 1
        for group in k.loop(0, max(1, vectors // copies)):
            for number in range(copies):
                start = (group * copies + number) * lanes
                for fetch in prefetches:
                    k.prefetch(fetch.buffer, at(fetch.offset, fetch.column, start), near=True)
                yield row(start + k.lane(min(length, lanes))), number

    def _stretches(
        self, root: Node, index: Index, column: Symbol
    ) -> tuple[dict[Node, Size], Size, Size] | None:
        """The offsets of a row's accesses, the vectors that need no mask, and those in any use."""
        k, offsets, slacks, ends = self.k, dict[Node, Size](), list[Size](), list[ir.Register]()
        for access, place in self._accesses(root, index):
            assert isinstance(access.op, tiles.Access)
            address, mask = (AffineAnalysis(k, column, self.read, self.shifted) for _ in range(2))
            with suppress(NotAffine):
                offset = address.value(access.operands[0], place)
                mask.add_mask(access.operands[1], place)
                if stride(offset, column) == 0 and isinstance(access.op, tiles.TileStore):
                    continue  # The last of its values has to stay.
                offsets[access], size = offset, self.arrays[access.op.array].size
                slacks += [*address.slacks, offset, size - 1 - offset, *mask.slacks, *mask.limits]
                ends.append(columns_in_use(k, mask))
        if not offsets:
            return None
        lanes, length = k.machine.lanes, column.high + 1
        end = k.apply("add", reduce(partial(k.apply, "at_least"), ends), lanes - 1)
        plain, used = (
            k.to_index(k.apply("shift_right", x, lanes.bit_length() - 1), length // lanes + 1, None)
            for x in (columns_within(k, slacks, column), end)
        )
        return offsets, plain, used

    def _accesses(self, root: Node, index: Index) -> Iterator[tuple[Node, Index]]:
        found = [(root, index)]
        seen = set(found)
        for node, place in found:  # which grows meanwhile
            if node in self.staged or node in self.held:
                continue
            if isinstance(node.op, tiles.Access):
                yield node, place
            for x in node.operands:
                locate = node.op.locate if isinstance(node.op, ops.View) else broadcast_index
                inner = locate(place, x.shape)
                if (x, inner) not in seen:
                    seen.add((x, inner))
                    found.append((x, inner))

    # Elements

    def read(self, node: Node, index: Index) -> ir.Register:
        if node in self.held:
            return self.held[node]
        index, k = broadcast_index(index, node.shape), self.k
        if placement := self.staged.get(node):
            return k.once(
                (placement, node, index), lambda: k.load(placement.buffer, placement.offset(index))
            )
        return k.once((self, node, index), lambda: self.compute(node, index))

    def compute(self, node: Node, index: Index) -> ir.Register:
        k, outer = self.k, self.k.origin
        k.origin = node.origins[0] if node.origins else outer
        result = self._compute(node, index)
        k.origin = outer
        return result

    def _compute(self, node: Node, index: Index) -> ir.Register:
        k = self.k
        match node.op:
            case tiles.TileRange(start):
                return self._count(start + index[0])
            case tiles.Given():
                first, shift = self.shifted[node]
                return k.apply("add", self.read(first, index), shift)
            case ops.Checked(message):
                holds = self.read(node.operands[1], index)
                self._check(k.apply("not", holds), ir.lane_of(*index), message)
                return holds
            case tiles.TileAtomic():
                return self._update(node, index)
            case tiles.Access():
                return self._access(node, index)
        return compute_element(k, node, index, self.read)

    def _count(self, position: Size) -> ir.Register:
        """As an int32, by one addition where it counts the lanes."""
        k, lane = self.k, ir.lane_of(position)
        if lane is None or stride(position, lane) != 1:
            return k.cast(k.from_index(position), INT32)
        parts = (k.cast(k.from_index(x), INT32) for x in (k.lane(), position - lane.expr))
        return k.apply("add", *parts)

    def _check(self, fault: ir.Register, lane: ir.Lane | None, message: str) -> None:
        if fault.vector:
            fault = maths.across(self.k, "or", self.k.in_use(lane, fault, False))
        self.k.check(fault, message)

    # Arrays

    def _access(self, node: Node, index: Index) -> ir.Register:
        assert isinstance(node.op, tiles.Access)
        k, buffer, is_load = self.k, self.arrays[node.op.array], isinstance(node.op, tiles.TileLoad)
        if node in self._plain and is_load:
            return k.load(buffer, self._plain[node])
        value, lane = self.read(node.operands[2], index), ir.lane_of(*index)
        if node in self._plain:
            k.store(buffer, self._plain[node], value)
            return value
        if node in self._idle:
            return value
        offset, mask = self._checked(node, index, buffer)
        if lane is None:
            result = k.variable(value, vector=False) if is_load else value
            for _ in k.provided(mask):
                if isinstance(result, ir.Variable) and is_load:
                    k.assign(result, k.load(buffer, offset))
                else:
                    k.store(buffer, offset, value)
            return result
        mask = k.in_use(lane, mask, False)
        if is_load:
            return k.apply("select", mask, k.load(buffer, offset, mask=mask), value)
        k.store(buffer, offset, value, mask)
        return value

    def _update(self, node: Node, index: Index) -> ir.Register:
        """One element of an atomic update. The index has no lane."""
        assert isinstance(node.op, tiles.TileAtomic)
        k, buffer = self.k, self.arrays[node.op.array]
        operands = [self.read(x, index) for x in node.operands[2:]]
        offset, mask = self._checked(node, index, buffer)
        old = k.variable(maths.cast(k, k.immediate(0, INT32), node.dtype), vector=False)
        for _ in k.provided(mask):
            k.assign(old, emit_atomic(k, node.op.function, buffer, offset, *operands))
        return old

    def _checked(self, access: Node, index: Index, buffer: ir.Buffer) -> tuple[Size, ir.Register]:
        """The offset, and a mask that is also false where the access strays and so fails."""
        k = self.k
        wanted = self.read(access.operands[1], index)
        offset, inside = self._locate(access.operands[0], index, buffer.size)
        fault = k.apply("and", wanted, k.apply("not", inside))
        self._check(fault, ir.lane_of(*index), self.program.stray(access))
        return offset, k.apply("and", wanted, inside)

    def _locate(self, offsets: Node, index: Index, size: Size) -> tuple[Size, ir.Register]:
        """The offset, with a lane in it if the index has one, and whether it is in the array."""
        k, lane = self.k, ir.lane_of(*index)
        if lane:
            with suppress(NotAffine):
                formulas = AffineAnalysis(k, lane, self.read, self.shifted)
                offset = formulas.value(offsets, index)
                if not formulas.slacks and stride(offset, lane) == 1:
                    start, number = offset - lane.expr, maths.term(k, self._count(lane.expr))
                    low, high = (
                        number.like(self._count(minimum(maximum(end, 0), k.machine.lanes)))
                        for end in (-start, size - start)
                    )
                    return offset, ((low <= number) & (number < high)).value
        value = self.read(offsets, index)
        wide = maths.term(k, k.variable(value, vector=True) if lane and not value.vector else value)
        inside = (wide >= 0) & (wide < wide.like(k.from_index(size)))
        return k.to_index(inside.pick(wide, 0).value, maximum(size, 1), lane), inside.value
