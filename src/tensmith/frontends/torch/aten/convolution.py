"""Convolution, its transpose, and the cutting of images into patches."""

from collections.abc import Sequence
from typing import Any

from tensmith.core.shapes import Shape
from tensmith.core.symbolic import product
from tensmith.frontends.torch.aten.indexing import scatter
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.formulas import patches, per_channel
from tensmith.graph.ir import Node
from tensmith.graph.transposed import transposed_convolution

Ints = Sequence[int]


def each(values: Ints | int, count: int) -> tuple[int, ...]:
    """A setting for each axis, of which ATen may give just one."""
    listed = (values,) if isinstance(values, int) else tuple(values)
    if not all(isinstance(value, int) for value in listed):
        raise Unsupported("a window must not have a dynamic size")
    return listed * count if len(listed) == 1 else listed


def window_of(count: int, size: Any, stride: Ints | int, dilation: Ints | int) -> ops.Window:
    return ops.Window(each(size, count), each(stride or size, count), each(dilation, count))


def batched(g: Builder, x: Node, rank: int) -> Node:
    return g.reshape(x, (1, *x.shape)) if x.rank < rank else x


def padded(g: Builder, x: Node, padding: Ints, fill: Any = 0) -> Node:
    return g.pad(x, [(margin, margin) for margin in each(padding, x.rank - 2)], fill)


def add_patches(g: Builder, parts: Node, window: ops.Window, padding: Ints, shape: Shape) -> Node:
    """Adds `[*positions, *taps, N, C]` up where they overlap, into a tensor of `[N, C, ...]`."""
    count = len(window.size)
    margins, places = each(padding, count), []
    for axis, (stride, gap) in enumerate(zip(window.stride, window.dilation, strict=True)):
        position, tap = (
            g.term(g.iota(parts.shape[a], 2 * count - 1 - a)) for a in (axis, count + axis)
        )
        places.append((position * stride + tap * gap).value)
    whole = [extent + 2 * margin for extent, margin in zip(shape[2:], margins, strict=True)]
    sums = scatter(g, "add", g.full((*whole, *shape[:2]), 0, parts.dtype), parts, places)
    for axis, margin in enumerate(margins):
        sums = g.slice(sums, axis, margin, shape[2 + axis])
    return g.permute(sums, (count, count + 1, *range(count)))


@imports("convolution", "_convolution")
def _convolution(g: Builder, x: Node, weights: Node, bias: Node | None, *settings: Any) -> Node:
    stride, padding, dilation, transposed, _, groups, *_ = settings
    window = window_of(x.rank - 2, weights.shape[2:], stride, dilation)
    if transposed and groups == 1 and _has_whole_phases(window) and 0 not in g.shape:
        starts = each(padding, x.rank - 2)
        return transposed_convolution(g, x, weights, bias, window, 1, starts, g.shape[2:])
    if transposed:
        result = add_patches(g, _spread(g, x, weights, groups), window, padding, g.shape)
    else:
        result = g.add(ops.Conv(window, groups), padded(g, x, padding), weights)
    return result if bias is None else g.apply("add", result, per_channel(g, bias, x.rank))


def _has_whole_phases(window: ops.Window) -> bool:
    """Else a phase would have zeros among its taps, which cost time and make NaN of infinity."""
    steps = zip(window.size, window.stride, strict=True)
    return window.reach == window.size and all(taps % step == 0 for taps, step in steps)


def _spread(g: Builder, x: Node, weights: Node, groups: int) -> Node:
    """What each pixel gives to each tap of a transposed convolution: `[*pixels, *taps, N, O]`."""
    (batch, channels, *pixels), (_, outputs, *taps) = x.shape, weights.shape
    count, inputs = len(pixels), channels // groups
    rows = g.reshape(
        g.permute(x, (0, *range(2, x.rank), 1)), (batch * product(pixels), groups, inputs)
    )
    matrices = g.reshape(g.move_axis(weights, 1, -1), (groups, inputs, product(taps) * outputs))
    factors = g.permute(rows, (1, 0, 2)), matrices
    products = g.add(ops.MatMul(), *(g.reshape(y, y.shape[groups == 1 :]) for y in factors))
    split = g.reshape(products, (groups, batch, *pixels, *taps, outputs))
    ordered = g.permute(split, (*range(2, 2 + 2 * count), 1, 0, 2 + 2 * count))
    return g.reshape(ordered, (*pixels, *taps, batch, groups * outputs))


@imports("im2col")
def _unfold(g: Builder, x: Node, size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Node:
    image = padded(g, batched(g, x, 4), padding)
    return g.reshape(patches(g, image, window_of(2, size, stride, dilation)), g.shape)


@imports("col2im")
def _fold(
    g: Builder, x: Node, sides: Any, size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Node:
    window, shape = window_of(2, size, stride, dilation), (1, *g.shape)[-4:]
    whole = [n + 2 * margin for n, margin in zip(shape[2:], each(padding, 2), strict=True)]
    parts = g.reshape(x, (*shape[:2], *window.size, *window.positions((*shape[:2], *whole))))
    places = [g.positions(parts, axis) for axis in range(2)]
    for axis, extent in enumerate(whole):  # Patches lie channel by channel, and so do the sums.
        steps = [n * (a == axis) for x in (window.dilation, window.stride) for a, n in enumerate(x)]
        places.append(g.add(ops.Strided(parts.shape[2:], tuple(steps)), g.iota(extent)))
    sums = scatter(g, "add", g.full((*shape[:2], *whole), 0, x.dtype), parts, places)
    for axis, margin in enumerate(each(padding, 2), 2):
        sums = g.slice(sums, axis, margin, shape[axis])
    return g.reshape(sums, g.shape)
