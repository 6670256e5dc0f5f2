"""Kernels that run along rows: reductions, what is fused around them, and scans.

Layer norm and softmax have no kernel of their own. They are stages with two passes over a row that
reduce it, and a last pass that writes it. Reductions that do not need each other share a pass.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from tensmith.core import functions
from tensmith.core.dtypes import FLOAT32, FLOAT64
from tensmith.core.shapes import Index, broadcast_index, dense_strides, replaced, unflatten
from tensmith.core.symbolic import Size, bounds, ceil_divide, product, typical
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder, Span
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage, Placement
from tensmith.library.loops import Run, merge_axes, should_vectorise, split_into_tasks, sweep
from tensmith.schedule.fusion import Stage
from tensmith.schedule.layout import Order

_ACCUMULATORS = 4  # independent ones, to hide the latency of an addition
_LAST = -1  # They are numbered from the end, so that this one ends any iteration of a loop.
_LONGEST_FLOAT32_SUM = 256  # terms in one accumulator; a longer sum is kept in float64
_COSTLY = 10  # instructions, from which a value is better kept than computed in two passes
_LONGEST_KEPT_ROW = 1 << 18
_GROUP_ELEMENTS = 1 << 11  # in the rows of a task, which stay in the L1 cache


def emit_reduction(fused: FusedStage, order: Order) -> None:
    """Emits a reduction. `order` is its operand's layout, whose last axis is vectorised."""
    k, stage, frame = fused.k, fused.stage, fused.stage.frame
    assert frame is not None
    root = stage.root
    reduced = [node.operands[0] for node in stage.per_row if isinstance(node.op, ops.Reduce)]

    def probe(index: Index) -> list[Size]:
        written = fused.placements[root].offset(broadcast_index(index, root.shape))
        return [written, *fused.probe([*reduced, root], index)]

    rows = merge_axes(frame.shape, [axis for axis in order if axis not in frame.axes], probe)
    row = merge_axes(frame.shape, [axis for axis in order if axis in frame.axes], probe)
    innermost = next((axis for axis in reversed(order) if frame.shape[axis] != 1), None)
    along_row = innermost in frame.axes and should_vectorise(k, row)
    across_rows = not along_row and should_vectorise(k, rows)
    length = max(1, typical(product(run.extent for run in row)))
    spans = split_into_tasks(k, rows, length * (fused.cost + len(reduced)), across_rows)
    for start in sweep(k, rows, (0,) * root.rank, across_rows, spans):
        _emit_row(fused, row, start, along_row)


def emit_row_group(members: Sequence[FusedStage]) -> None:
    """Emits several stages as one kernel, which runs each on the few rows of a task."""
    k, rows = members[0].k, members[0].stage.root.shape[:-1]
    lengths = [(fused.stage.frame or fused.stage.root).shape[-1] for fused in members]
    count, size = product(rows), max(1, _GROUP_ELEMENTS // max(map(typical, lengths)))
    span = Span.part(count, size, *k.tasks(ceil_divide(count, size)))
    for fused, length in zip(members, lengths, strict=True):
        row = [Run((len(rows),), (length,))] * (length != 1)
        for number in k.loop(span.start, span.stop):
            _emit_row(fused, row, (*unflatten(number, rows), 0), along_row=bool(row))


def _emit_row(fused: FusedStage, row: Sequence[Run], start: Index, along_row: bool) -> None:
    stage = fused.stage
    fused.kept.clear()
    for nodes in _by_pass(stage):
        if reductions := [node for node in nodes if isinstance(node.op, ops.Reduce)]:
            _reduce(fused, reductions, row, start, along_row)
        for node in nodes:
            fused.read(node, start)  # once, outside the passes that use it
    for x in _same_along(fused, row):
        fused.read(x, broadcast_index(start, x.shape))  # or each store would force a new load
    is_full = stage.frame is None or stage.root.shape == stage.frame.shape
    if is_full and along_row and isinstance(stage.root.op, ops.Quantize):
        for index, _ in _unrolled(fused.k, row, start):  # Several vectors share their narrowing.
            fused.write(index)
    else:
        for index in sweep(fused.k, row if is_full else [], start, along_row):
            fused.write(index)


def _by_pass(stage: Stage) -> list[list[Node]]:
    """The values of a row, grouped by how many passes over it they take."""
    passes: dict[Node, int] = {}
    for node in stage.nodes:
        earlier = max((passes.get(x, 0) for x in node.operands), default=0)
        passes[node] = earlier + isinstance(node.op, ops.Reduce)
    ordered = sorted(stage.per_row, key=passes.__getitem__)
    return [list(group) for _, group in groupby(ordered, passes.__getitem__)]


def _same_along(fused: FusedStage, row: Sequence[Run]) -> Iterator[Node]:
    """Stored operands of the root that have one value for a row, as its scale has."""
    root = fused.stage.root
    for x in root.operands if isinstance(root.op, ops.POINTWISE) else ():
        extents = (1,) * (root.rank - x.rank) + x.shape
        if x in fused.placements and all(extents[axis] == 1 for run in row for axis in run.axes):
            yield x


def _reduce(
    fused: FusedStage, nodes: Sequence[Node], row: Sequence[Run], start: Index, along_row: bool
) -> None:
    """One pass over a row, which leaves the results of these reductions in `fused.given`."""
    k, length = fused.k, product(run.extent for run in row)
    vector = along_row or ir.lane_of(*start) is not None
    accumulators = [_Accumulator(fused, node, length, along_row, vector) for node in nodes]
    operands = dict.fromkeys(node.operands[0] for node in nodes) if along_row else ()
    kept = {x: place for x in operands if (place := _row_in_scratch(fused, x, row))}

    for index, number in _unrolled(k, row, start) if along_row else _plain(k, row, start):
        for x, place in kept.items():
            k.store(place.buffer, place.offset(index), fused.read(x, index))
        for accumulator in accumulators:
            accumulator.add(number, index)

    fused.kept |= kept
    for node, accumulator in zip(nodes, accumulators, strict=True):
        fused.given[node] = k.cast(accumulator.result(), node.dtype)


class _Accumulator:
    """The partial results of one reduction."""

    def __init__(
        self, fused: FusedStage, node: Node, length: Size, along_row: bool, vector: bool
    ) -> None:
        assert isinstance(node.op, ops.Reduce)
        k, (x,) = fused.k, node.operands
        self.fused, self.function, self.along_row = fused, node.op.function, along_row
        count = _ACCUMULATORS if along_row else 1
        terms = bounds(length)[1] // (count * k.machine.lanes if along_row else 1)
        is_sum = self.function == "add" and node.dtype == FLOAT32
        self.is_long = is_sum and terms > _LONGEST_FLOAT32_SUM
        is_square = x.op == ops.Elementwise("multiply") and len(set(x.operands)) == 1
        self.squares = is_sum and is_square and x in fused.stage.nodes
        self.operand = x.operands[0] if self.squares else x
        dtype = FLOAT64 if self.is_long else node.dtype
        self.identity = functions.identity(self.function, dtype)
        start = k.immediate(self.identity, dtype)
        self.parts = [k.variable(start, vector) for _ in range(1 if self.is_long else count)]
        self.pending: ir.Register | None = None  # Widening is slow, so a few vectors share it.

    def add(self, number: int, index: Index) -> None:
        k, value = self.fused.k, self.fused.read(self.operand, index)
        if self.along_row:
            value = k.in_use(ir.lane_of(*index), value, self.identity)
        if not self.is_long:
            k.assign(self.parts[number], self._joined(self.parts[number], value))
            return
        self.pending = self._joined(self.pending, value)
        if number == _LAST:
            k.assign(self.parts[0], k.apply("add", self.parts[0], k.cast(self.pending, FLOAT64)))
            self.pending = None

    def result(self) -> ir.Register:
        k = self.fused.k
        result: ir.Register = self.parts[0]
        for other in self.parts[1:]:
            result = maths.apply(k, self.function, result, other)
        return maths.across(k, self.function, result) if self.along_row else result

    def _joined(self, earlier: ir.Register | None, value: ir.Register) -> ir.Register:
        k = self.fused.k
        if earlier is None:
            return k.apply("multiply", value, value) if self.squares else value
        if self.squares:
            return k.apply("fma", value, value, earlier)
        return maths.apply(k, self.function, earlier, value)


def _plain(k: KernelBuilder, row: Sequence[Run], start: Index) -> Iterator[tuple[Index, int]]:
    return ((index, _LAST) for index in sweep(k, row, start, vector=False))


def _unrolled(k: KernelBuilder, row: Sequence[Run], start: Index) -> Iterator[tuple[Index, int]]:
    """Each vector of a row, with the number of the accumulator that takes it."""
    *outer, run = row
    lanes = k.machine.lanes
    groups = run.extent // (_ACCUMULATORS * lanes)
    for index in sweep(k, outer, start, vector=False):
        for group in k.loop(0, groups):
            for number in range(_ACCUMULATORS):
                position = (group * _ACCUMULATORS + number) * lanes + k.lane()
                yield run.place(index, position), number - _ACCUMULATORS
        for position in k.vectors(Span(groups * _ACCUMULATORS * lanes, run.extent, run.extent)):
            yield run.place(index, position), _LAST


def _row_in_scratch(fused: FusedStage, node: Node, row: Sequence[Run]) -> Placement | None:
    """A place for one row of `node`, if it is costly and a later pass reads it too."""
    stage = fused.stage
    axes = [axis for run in row for axis in run.axes]
    length = product(node.shape[axis] for axis in axes)
    if (
        node not in stage.nodes
        or node in fused.kept
        or not isinstance(node.op, ops.Elementwise)
        or functions.FUNCTIONS[node.op.function].cost < _COSTLY
        or sum(node in other.operands for other in stage.nodes) < 2
        or bounds(length)[1] > _LONGEST_KEPT_ROW
    ):
        return None
    buffer = fused.k.scratch(node.dtype, length)
    return Placement(buffer, tuple(axes), dense_strides(node.shape, axes), (0,) * node.rank)


def emit_scan(fused: FusedStage) -> None:
    k, root = fused.k, fused.stage.root
    assert isinstance(root.op, ops.Scan)
    axis, function, placement = root.op.axis, root.op.function, fused.placements[root]
    rows = merge_axes(
        root.shape,
        [other for other in placement.order if other != axis],
        lambda index: [placement.offset(index), *fused.probe(root.operands, index)],
    )
    vector = placement.order[-1] != axis and should_vectorise(k, rows)
    rounds = root.dtype == FLOAT32 and function in ("add", "multiply")
    dtype = FLOAT64 if rounds else root.dtype  # as PyTorch accumulates
    spans = split_into_tasks(k, rows, max(1, typical(root.shape[axis])) * fused.cost, vector)
    for start in sweep(k, rows, (0,) * root.rank, vector, spans):
        running = k.variable(k.immediate(functions.identity(function, dtype), dtype), vector)
        for position in k.loop(0, root.shape[axis]):
            index = replaced(start, axis, position)
            value = k.cast(fused.read(root.operands[0], index), dtype)
            k.assign(running, maths.apply(k, function, running, value))
            fused.write(index, k.cast(running, root.dtype))
