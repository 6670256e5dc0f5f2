"""Transposed convolution as an ordinary one, by its polyphase decomposition.

With a stride of `s`, the results at `s*i + r` are a convolution with the taps `r, r + s, ...`. So
each phase `r` is a further set of output channels. With channels last, to interleave them is free.
"""

import itertools
from collections.abc import Sequence

from tensmith.core.symbolic import Size, ceil_divide, maximum, product
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node


def transposed_convolution(
    g: GraphBuilder,
    x: Node,
    weights: Node,
    bias: Node | None,
    window: ops.Window,
    groups: int,
    starts: Sequence[int],
    sides: Sequence[Size],
) -> Node:
    """`weights` are `[C, O / groups, ...]`. It gives a part of the whole result, from `starts`."""
    count, strides = len(sides), window.stride
    taps = [-(-reach // step) for reach, step in zip(window.reach, strides, strict=True)]
    for axis, (start, side, step, n) in enumerate(
        zip(starts, sides, strides, taps, strict=True), 2
    ):
        first, stop = start // step - (n - 1), ceil_divide(start + side, step)
        margins = maximum(-first, 0), maximum(stop - x.shape[axis], 0)
        whole = g.pad(x, [margins, *[(0, 0)] * (x.rank - 1 - axis)])
        x = g.slice(whole, axis, max(first, 0), stop - first)
    plain = ops.Window(tuple(taps), (1,) * count, (1,) * count)
    sums = g.add(ops.Conv(plain, groups), x, _by_phase(g, weights, window, groups, taps))
    batch, outputs, pixels = x.shape[0], weights.shape[1], sums.shape[2:]
    if bias:
        spread = g.broadcast(
            g.reshape(bias, (groups, *(1,) * count, outputs)), (groups, *strides, outputs)
        )
        sums = g.apply("add", sums, g.reshape(spread, (sums.shape[1], *(1,) * count)))
    split = g.reshape(sums, (batch, groups, *strides, outputs, *pixels))
    pairs = ((3 + count + axis, 2 + axis) for axis in range(count))
    ordered = g.permute(split, (0, *itertools.chain(*pairs), 1, 2 + count))
    joined = (n * step for n, step in zip(pixels, strides, strict=True))
    result = g.move_axis(g.reshape(ordered, (batch, *joined, groups * outputs)), -1, 1)
    for axis, (start, side, step) in enumerate(zip(starts, sides, strides, strict=True), 2):
        result = g.slice(result, axis, start % step, side)
    return result


def _by_phase(
    g: GraphBuilder, weights: Node, window: ops.Window, groups: int, taps: Sequence[int]
) -> Node:
    """As `[groups * phases * O / groups, C / groups, *taps]`, with zeros for missing taps."""
    (channels, outputs), count = weights.shape[:2], len(taps)
    for axis, (gap, step, n) in enumerate(
        zip(window.dilation, window.stride, taps, strict=True), 2
    ):
        last = g.move_axis(weights, axis, -1)
        spaced = g.pad(g.reshape(last, (*last.shape, 1)), [(0, gap - 1)])
        row = g.reshape(spaced, (*last.shape[:-1], last.shape[-1] * gap))
        row = g.pad(row, [(0, maximum(n * step - row.shape[-1], 0))])
        weights = g.move_axis(g.slice(row, row.rank - 1, 0, n * step), -1, axis)
    digits = itertools.chain(*zip(taps, window.stride, strict=True))
    split = g.reshape(weights, (groups, channels // groups, outputs, *digits))
    for axis, n in enumerate(taps):
        split = g.slice(split, 3 + 2 * axis, n - 1, n, -1)
    ordered = g.permute(split, (0, *range(4, 3 + 2 * count, 2), 2, 1, *range(3, 3 + 2 * count, 2)))
    return g.reshape(ordered, (product(ordered.shape[: 2 + count]), channels // groups, *taps))
