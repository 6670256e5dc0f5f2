"""Kernels that run along rows: reductions, what is fused around them, and scans.

Layer norm and softmax have no kernel of their own. They are stages with two passes over a row that
reduce it, and a last pass that writes it. Reductions that do not need each other share a pass.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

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
_TALL = 64  # elements of a column, from which several are reduced side by side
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
    is_tall = innermost not in frame.axes and length >= _TALL and fused.cost <= _COSTLY
    block = _columns_at_once(k, rows, across_rows) if is_tall else 1
    spans = split_into_tasks(k, rows, length * (fused.cost + len(reduced)), across_rows, block)
    if block == 1:
        for start in sweep(k, rows, (0,) * root.rank, across_rows, spans):
            _emit_rows({start: fused}, row, along_row)
        return
    width = k.machine.lanes if across_rows else 1
    for outer in sweep(k, rows[:-1], (0,) * root.rank, False, spans[:-1]):
        for first, count in k.strips(spans[-1], block * width):
            if isinstance(count, int):
                lane = {n: k.lane(n) if across_rows else 0 for n in (width, count % width) if n}
                firsts = (first + n + lane[min(width, count - n)] for n in range(0, count, width))
                starts = (rows[-1].place(outer, position) for position in firsts)
                _emit_rows({x: FusedStage(k, stage, fused.placements) for x in starts}, row, False)
                continue
            rest = Span(first, first + count, spans[-1].extent)
            for start in sweep(k, rows[-1:], outer, across_rows, [rest]):
                _emit_rows({start: fused}, row, False)


def _columns_at_once(k: KernelBuilder, rows: Sequence[Run], vector: bool) -> int:
    """A walk down one column waits for each addition, and uses little of each page."""
    if not rows or k.machine.is_scalar:
        return 1
    columns = -(-typical(rows[-1].extent) // (k.machine.lanes if vector else 1))
    others = typical(product(run.extent for run in rows[:-1]))
    for_each_thread = columns * others // k.machine.threads if vector else columns
    return max(1, min(k.machine.registers // 4, columns, for_each_thread))


def emit_row_group(members: Sequence[FusedStage]) -> None:
    """Emits several stages as one kernel, which runs each on the few rows of a task."""
    k, rows = members[0].k, members[0].stage.root.shape[:-1]
    lengths = [(fused.stage.frame or fused.stage.root).shape[-1] for fused in members]
    count, size = product(rows), max(1, _GROUP_ELEMENTS // max(map(typical, lengths)))
    span = Span.part(count, size, *k.tasks(ceil_divide(count, size)))
    for fused, length in zip(members, lengths, strict=True):
        row = [Run((len(rows),), (length,))] * (length != 1)
        for number in k.loop(span.start, span.stop):
            _emit_rows({(*unflatten(number, rows), 0): fused}, row, along_row=bool(row))


def _emit_rows(rows: Mapping[Index, FusedStage], row: Sequence[Run], along_row: bool) -> None:
    """The rows that start at these places, side by side. Each keeps its values in its own stage."""
    (start, first), *_ = rows.items()
    k, stage = first.k, first.stage
    first.kept.clear()
    for nodes in _by_pass(stage):
        if reductions := [node for node in nodes if isinstance(node.op, ops.Reduce)]:
            _reduce(rows, reductions, row, along_row)
        for node, (own, fused) in itertools.product(nodes, rows.items()):
            fused.read(node, own)  # once, outside the passes that use it
    for x, (own, fused) in itertools.product(_same_along(first, row), rows.items()):
        fused.read(x, broadcast_index(own, x.shape))  # or each store would force a new load
    is_full = stage.frame is None or stage.root.shape == stage.frame.shape
    if is_full and along_row and isinstance(stage.root.op, ops.Quantize):
        for index, _ in _unrolled(k, row, start):  # Several vectors share their narrowing.
            first.write(index)
    else:
        for index in sweep(k, row if is_full else [], start, along_row):
            for own, fused in rows.items():
                fused.write(_beside(index, own, row))


def _beside(index: Index, start: Index, row: Sequence[Run]) -> Index:
    """The same place in the row from `start`."""
    axes = {axis for run in row for axis in run.axes}
    return tuple(i if axis in axes else start[axis] for axis, i in enumerate(index))


def _by_pass(stage: Stage) -> list[list[Node]]:
    """The values of a row, grouped by how many passes over it they take."""
    passes: dict[Node, int] = {}
    for node in stage.nodes:
        earlier = max((passes.get(x, 0) for x in node.operands), default=0)
        passes[node] = earlier + isinstance(node.op, ops.Reduce)
    ordered = sorted(stage.per_row, key=passes.__getitem__)
    return [list(group) for _, group in itertools.groupby(ordered, passes.__getitem__)]


def _same_along(fused: FusedStage, row: Sequence[Run]) -> Iterator[Node]:
    """Stored operands of the root that have one value for a row, as its scale has."""
    root = fused.stage.root
    for x in root.operands if isinstance(root.op, ops.POINTWISE) else ():
        extents = (1,) * (root.rank - x.rank) + x.shape
        if x in fused.placements and all(extents[axis] == 1 for run in row for axis in run.axes):
            yield x


def _reduce(
    rows: Mapping[Index, FusedStage], nodes: Sequence[Node], row: Sequence[Run], along_row: bool
) -> None:
    """One pass over the rows, which leaves the results of these reductions in each `given`."""
    (start, first), *_ = rows.items()
    k, length = first.k, product(run.extent for run in row)
    vector = along_row or ir.lane_of(*start) is not None
    accumulators = {
        (own, node): _Accumulator(fused, node, length, along_row, vector)
        for own, fused in rows.items()
        for node in nodes
    }
    operands = dict.fromkeys(node.operands[0] for node in nodes) if along_row else ()
    kept = {x: place for x in operands if (place := _row_in_scratch(first, x, row))}
    widens = first.cost <= _COSTLY and any(x.is_long for x in accumulators.values())

    for index, number in _unrolled(k, row, start) if along_row else _plain(k, row, start, widens):
        for x, place in kept.items():
            k.store(place.buffer, place.offset(index), first.read(x, index))
        for (own, _), accumulator in accumulators.items():
            accumulator.add(number, _beside(index, own, row))

    first.kept |= kept
    for (own, node), accumulator in accumulators.items():
        rows[own].given[node] = k.cast(accumulator.result(), node.dtype)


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
            part = self.parts[number % len(self.parts)]
            k.assign(part, self._joined(part, value))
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


def _plain(
    k: KernelBuilder, row: Sequence[Run], start: Index, in_groups: bool
) -> Iterator[tuple[Index, int]]:
    """Each element of a row. Those of a group share one widening of their sum."""
    if not in_groups:
        yield from ((index, _LAST) for index in sweep(k, row, start, vector=False))
        return
    *outer, run = row
    groups = run.extent // _ACCUMULATORS
    for index in sweep(k, outer, start, vector=False):
        for group in k.loop(0, groups):
            for number in range(_ACCUMULATORS):
                yield run.place(index, group * _ACCUMULATORS + number), number - _ACCUMULATORS
        for position in k.loop(groups * _ACCUMULATORS, run.extent):
            yield run.place(index, position), _LAST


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
