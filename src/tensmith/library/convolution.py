"""Convolution as an implicit GEMM of pixels by output channels, with no im2col."""

from collections.abc import Callable

from tensmith.core.shapes import Index, replaced, unflatten
from tensmith.core.symbolic import Size, product, typical
from tensmith.graph import ops
from tensmith.library import gemm
from tensmith.library.arithmetic import Arithmetic
from tensmith.library.fused_stage import FusedStage, Row
from tensmith.library.loops import merge_axes

_FEW_CHANNELS = 8


def emit_convolution(fused: FusedStage, row: Row | None) -> None:
    node = fused.stage.anchor
    assert node is not None and isinstance(node.op, ops.PackedConv)
    x, weights = node.operands
    window, groups, columns = node.op.window, node.op.groups, node.op.columns
    channels = weights.shape[-2]  # or the words that hold them

    spread = x.shape[1] // (groups * channels)

    def probe(index: Index) -> list[Size]:
        return fused.probe([x], replaced(index, 1, index[1] * spread))

    def source(group: Size, pixel: Index, tap: Index) -> Index:
        return (pixel[0], group * channels + tap[-1], *window.locate(pixel[1:], tap[:-1]))

    # In channels-last, a row of the window is one stretch of memory, and so one loop.
    taps = (*window.size, channels)
    origin = (0,) * (node.rank - 1)
    runs = merge_axes(taps, range(len(taps)), lambda tap: probe(source(0, origin, tap)))

    def tap_at(step: Index) -> Index:
        tap: Index = (0,) * len(taps)
        for run, position in zip(runs, step, strict=True):
            tap = run.place(tap, position)
        return tap

    pixels = (node.shape[0], *node.shape[2:])
    no_tap = (0,) * len(taps)
    lines = merge_axes(pixels, range(len(pixels)), lambda pixel: probe(source(0, pixel, no_tap)))

    def problem(group: Size, count: Size, pixel: Callable[[Size], Index]) -> gemm.Gemm:
        def weight(step: Index, column: Size) -> Index:
            return (group, column // ops.PANEL, *tap_at(step), column % ops.PANEL)

        def result(number: Size, column: Size) -> Index:
            image, *position = pixel(number)
            return (image, group * columns + column, *position)

        return gemm.Gemm(
            rows=count,
            columns=columns,
            depth=tuple(run.extent for run in runs),
            left=lambda number, step, part: fused.read_left(
                x, source(group, pixel(number), tap_at(step)), 1, part
            ),
            right=lambda step, column: fused.read(weights, weight(step, column)),
            finish=lambda number, column, value: fused.finish(result(number, column), value),
            finish_cost=fused.cost,
            epilogue_io=lambda number, column: fused.epilogue_io(result(number, column)),
            start=lambda column: fused.start(result(0, column)),
            arithmetic=Arithmetic.of(node),
            line=lines[-1].extent if len(lines) > 1 and not row else None,
            overlaps=window.taps > 1 and typical(channels) < _FEW_CHANNELS,
            panel=lambda column: fused.address(weights, weight((0,) * len(runs), column)),
        )

    if row:
        for group in fused.k.loop(0, groups):
            gemm.multiply(fused.k, problem(group, node.shape[-1], lambda i: (row.image, row.y, i)))
    else:
        gemm.multiply_in_parallel(
            fused.k,
            (groups,),
            lambda batch: problem(batch[0], product(pixels), lambda i: unflatten(i, pixels)),
        )
