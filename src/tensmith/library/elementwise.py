"""Elementwise kernels: fused functions, pooling, padding and concatenation."""

from collections.abc import Collection
from functools import partial

from tensmith.core.dtypes import BYTES, INT32
from tensmith.core.shapes import Index, Shape, replaced
from tensmith.core.symbolic import Size, minimum, typical
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.kernel.ir import Register
from tensmith.library.fused_stage import FusedStage, Row
from tensmith.library.loops import (
    interleaved,
    merge_axes,
    should_vectorise,
    split_into_tasks,
    sweep,
)
from tensmith.library.transposing import emit_transposing, run_that_is_read
from tensmith.schedule.chains import ROW_AXIS
from tensmith.schedule.layout import Order, channels_last

_LONGEST_UNROLLED = 40  # instructions for an element, which a transposing kernel repeats per lane
_LONG_BORDER = 1024  # bytes in a row, which are worth a task


def emit_map(fused: FusedStage, row: Row | None) -> None:
    root = fused.stage.root
    emit_box(fused, root, (0,) * root.rank, root.shape, row, parallel=row is None)


def emit_border(fused: FusedStage, row: Row | None) -> None:
    """Fills the margins of a `Pad`: those of each axis, along the interior of the axes before."""
    pad = fused.stage.root
    assert isinstance(pad.op, ops.Pad)
    interior, fill = pad.operands
    if row is None and _has_long_rows_of_border(pad, fused.placements[pad].order):
        # Each thread fills the rows that it will read. A line that changes cores is slow.
        row = Row(*fused.k.tasks(pad.shape[0], pad.shape[ROW_AXIS]))
    corner: Index = (0,) * pad.rank
    shape = pad.shape
    for axis, (low, high) in enumerate(pad.op.margins):
        for start, extent in ((0, low), (low + interior.shape[axis], high)):
            box = replaced(corner, axis, start), replaced(shape, axis, extent)
            emit_box(fused, fill, *box, row, parallel=False)
        corner, shape = replaced(corner, axis, low), replaced(shape, axis, interior.shape[axis])


def _has_long_rows_of_border(pad: Node, order: Order) -> bool:
    interior = pad.operands[0]
    is_image = pad.rank == 4 and order == channels_last(pad)
    if not is_image or pad.shape[:ROW_AXIS] != interior.shape[:ROW_AXIS]:
        return False
    border = typical(pad.type.size - interior.type.size) * pad.dtype.itemsize
    return border >= _LONG_BORDER * typical(pad.shape[0] * pad.shape[ROW_AXIS])


def emit_box(
    fused: FusedStage, source: Node, corner: Index, shape: Shape, row: Row | None, parallel: bool
) -> None:
    """Writes `source`, which has this shape or is a scalar, into the root from `corner` on."""
    k, placement = fused.k, fused.placements[fused.stage.root]
    if 0 in shape:
        return

    def shift(index: Index) -> Index:
        return tuple(i + start for i, start in zip(index, corner, strict=True))

    def write(index: Index, value: Register) -> None:
        fused.write(shift(index), k.cast(value, source.dtype))

    start: Index = (0,) * len(shape)
    pinned: Collection[int] = ()
    inside: Size = 1
    if row:
        y = row.y - corner[ROW_AXIS]
        start, pinned = replaced(replaced(start, 0, row.image), ROW_AXIS, y), (0, ROW_AXIS)
        inside = minimum(y + 1, shape[ROW_AXIS] - y)
    runs = merge_axes(
        shape,
        [axis for axis in placement.order if axis not in pinned],
        lambda index: [placement.offset(shift(index)), *fused.probe([source], index)],
    )
    vector, anchor = should_vectorise(k, runs), fused.stage.anchor
    if vector and not anchor and source.rank:
        vector = not fused.is_better_as_scalars(source, runs[-1].place(start, k.lane()))
    # Bytes are shuffled as int32s. A kernel that quantises has its own way to store them.
    quantises = any(isinstance(x.op, ops.Quantize) for x in fused.stage.nodes)
    carrier = INT32 if source.dtype in BYTES and not quantises else source.dtype
    may_transpose = parallel and not anchor and carrier.itemsize == 4
    if (
        may_transpose
        and fused.cost <= _LONGEST_UNROLLED
        and (run := run_that_is_read(k, runs, len(shape), partial(fused.probe, [source])))
    ):
        read = partial(fused.read_as, carrier, source)
        emit_transposing(k, runs, run, start, fused.cost, read, write)
        return
    taps = anchor.op.window.taps if anchor and isinstance(anchor.op, ops.Pool) else 0
    spans = split_into_tasks(k, runs, fused.cost + taps, vector) if parallel else None
    for _ in k.when(inside):
        for index in sweep(k, runs, start, vector, spans):
            write(index, fused.read(source, index if source.rank else ()))


def emit_interleave(fused: FusedStage) -> None:
    k, root = fused.k, fused.stage.root
    placement, shape = fused.placements[root], root.operands[0].shape
    runs = merge_axes(
        shape, placement.order, lambda at: [placement.offset(at), *fused.probe(root.operands, at)]
    )
    vector, start = should_vectorise(k, runs), (0,) * root.rank
    spans = split_into_tasks(k, runs, fused.cost, vector)
    if not vector:
        for index in sweep(k, runs, start, vector, spans):
            for number, value in enumerate([fused.read(x, index) for x in root.operands]):
                fused.write((*index[:-1], number), value)
        return
    for outer in sweep(k, runs[:-1], start, False, spans[:-1]):
        for first, count in k.strips(spans[-1], k.machine.lanes):
            index = runs[-1].place(outer, first + k.lane(count))
            parts = [fused.read(x, index) for x in root.operands]
            for step, part, value in interleaved(k, parts, count):
                fused.write((*runs[-1].place(outer, first + step)[:-1], part), value)
