"""Depthwise convolution, with channels in the lanes.

A tile is one vector of channels at several neighbouring pixels. Each input is loaded once for a
row of the window, and goes into every pixel that sees it. Bytes go four rows at a time, as a word.
"""

import operator
from collections import defaultdict

import numpy as np

from tensmith.core.shapes import Index
from tensmith.core.symbolic import Size, ceil_divide, product, typical
from tensmith.graph import ops
from tensmith.kernel.builder import Span
from tensmith.kernel.ir import Register
from tensmith.library import maths
from tensmith.library.arithmetic import Arithmetic
from tensmith.library.fused_stage import FusedStage, Row

_PIXELS = 8  # accumulators: enough to keep two multiply-add units busy
_PIXELS_OF_WORDS = 14  # Joining a word costs more than using it, and a longer tile shares more.
_MAX_UNROLLED_TAPS = 9
_TASK_CHANNELS = 64


def emit_depthwise(fused: FusedStage, row: Row | None) -> None:
    k, node = fused.k, fused.stage.anchor
    assert node is not None
    images, depth, *lines, width = node.shape
    channels = Span.whole(depth)
    if row:
        image, *line = row.image, row.y
    elif typical(depth) > max(_TASK_CHANNELS, typical(product(node.shape[2:]))):
        # A small image has too few rows to share out evenly.
        image, *line, part = k.tasks(images, *lines, ceil_divide(depth, _TASK_CHANNELS))
        channels = Span.part(depth, _TASK_CHANNELS, part)
    else:
        image, *line = k.tasks(images, *lines)
    is_long = Arithmetic.of(node).narrow and k.machine.registers >= 2 * _PIXELS_OF_WORDS
    pixels = _PIXELS // 2 if k.machine.is_scalar else _PIXELS
    # Tiles of nearly equal length, so that the last one is not left with a pixel or two.
    tiles = -(-typical(width) // (_PIXELS_OF_WORDS if is_long else pixels))
    length = -(-width // tiles) if isinstance(width, int) else pixels
    for first, count in k.strips(Span.whole(width), length):
        # A dynamic remainder goes pixel by pixel.
        for start in [first] if isinstance(count, int) else k.loop(first, width):
            for channel in k.vectors(channels):
                _tile(fused, (image, channel, *line), start, count if isinstance(count, int) else 1)


def _tile(fused: FusedStage, line: Index, first: Size, count: int) -> None:
    k, node = fused.k, fused.stage.anchor
    assert node is not None and isinstance(node.op, ops.DepthwiseConv)
    x, weights = node.operands
    window = node.op.window
    image, channel, *position = line
    arithmetic, steps = Arithmetic.of(node), node.op.narrow.steps if node.op.narrow else 1

    def read(outer: Index, pixel: Size, tap: int) -> Register:
        def at(taps: Index) -> Index:
            return (image, channel, *window.locate((*position, pixel), (*taps, tap)))

        if steps == 1:
            return fused.read_as(node.dtype, x, at(outer))
        rows = range(window.size[0])[operator.index(outer[0]) * steps :][:steps]
        return k.once(
            (fused, at(outer)), lambda: maths.to_word(k, [fused.read(x, at((n,))) for n in rows])
        )

    *outer_size, width = map(operator.index, weights.shape[1:-1])
    sums = [k.variable(fused.start((*line, first)), vector=True) for _ in range(count)]
    unrolled = steps > 1 or window.taps <= _MAX_UNROLLED_TAPS
    for outer in np.ndindex(*outer_size) if unrolled else k.nest(outer_size):
        readers: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for pixel, tap in np.ndindex(count, width):
            readers[pixel * window.stride[-1] + tap * window.dilation[-1]].append((pixel, tap))
        for _, pairs in sorted(readers.items()):
            for pixel, tap in pairs:
                value = read(outer, first + pixel, tap)
                weight = fused.read(
                    weights, (channel // ops.PANEL, *outer, tap, channel % ops.PANEL)
                )
                k.assign(sums[pixel], arithmetic.add(k, value, weight, sums[pixel]))
    for pixel, total in enumerate(sums):
        fused.finish((*line, first + pixel), total)
