"""The backward passes of convolution and of averaging pools, on the kernels of the forward ones."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensmith.core.dtypes import INT64
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Size, maximum, product
from tensmith.frontends.torch.aten.convolution import (
    Ints,
    add_patches,
    batched,
    each,
    padded,
    window_of,
)
from tensmith.frontends.torch.aten.pooling import counted_taps
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.graph import ops
from tensmith.graph.formulas import patches
from tensmith.graph.ir import Node
from tensmith.graph.transposed import transposed_convolution


@imports("convolution_backward")
def _convolution(
    g: Builder, dy: Node, x: Node, weights: Node, _: Any, *settings: Any
) -> list[Node | None]:
    stride, padding, dilation, is_transposed, _, groups, wanted = settings
    window = window_of(x.rank - 2, weights.shape[2:], stride, dilation)
    # A transposed convolution is the backward pass of a plain one, so the two change places.
    image, pooled = (dy, x) if is_transposed else (x, dy)

    def of_input() -> Node:
        if is_transposed:
            return _cut(
                g, g.add(ops.Conv(window, groups), padded(g, dy, padding), weights), x.shape
            )
        return _of_input(g, dy, weights, window, groups, each(padding, x.rank - 2), x.shape)

    parts: Sequence[Callable[[], Node]] = (
        of_input,
        lambda: _of_weights(g, padded(g, image, padding), pooled, window, groups),
        lambda: g.reshape(g.reduce("add", dy, (0, *range(2, dy.rank))), dy.shape[1:2]),
    )
    return [part() if is_wanted else None for part, is_wanted in zip(parts, wanted, strict=True)]


def _cut(g: Builder, x: Node, shape: Sequence[Size]) -> Node:
    for axis, extent in enumerate(shape[2:], 2):
        x = g.slice(x, axis, 0, extent)
    return x


def _of_input(
    g: Builder,
    dy: Node,
    weights: Node,
    window: ops.Window,
    groups: int,
    padding: Ints,
    shape: Shape,
) -> Node:
    """With a stride, each phase of the result is a convolution with just its own taps."""
    if any(gap > 1 < step for gap, step in zip(window.dilation, window.stride, strict=True)):
        return transposed_convolution(g, dy, weights, None, window, groups, padding, shape[2:])
    outputs, inputs, *taps = weights.shape
    split = g.reshape(weights, (groups, outputs // groups, inputs, *taps))
    turned = g.reshape(g.move_axis(split, 2, 1), (groups * inputs, outputs // groups, *taps))

    def phase(rests: Sequence[int]) -> Node:
        """Its pixels are `rest + step * n`, up to a whole number of steps."""
        part, counts = (
            turned,
            [-(-n // step) for n, step in zip(shape[2:], window.stride, strict=True)],
        )
        margins, sizes = [], []
        for n, (rest, step, gap) in enumerate(
            zip(rests, window.stride, window.dilation, strict=True)
        ):
            ahead, first = divmod(rest + padding[n], step)
            if not (own := range(first, window.size[n], step)):
                return g.full((*shape[:2], *counts), 0, dy.dtype)
            part = g.slice(part, 2 + n, own[-1], len(own), -step)
            margins.append(((len(own) - 1) * gap - ahead, counts[n] + ahead - dy.shape[2 + n]))
            sizes.append(len(own))
        source = g.pad(dy, [(max(low, 0), maximum(high, 0)) for low, high in margins])
        plain = ops.Window(tuple(sizes), (1,) * len(sizes), window.dilation)
        for n, (low, _) in enumerate(margins):
            source = g.slice(source, 2 + n, max(-low, 0), counts[n] + plain.reach[n] - 1)
        return g.add(ops.Conv(plain, groups), source, part)

    def woven(rests: tuple[int, ...]) -> Node:
        """The phases that begin so, interleaved along the later axes, and with channels last."""
        if len(rests) == len(window.stride):
            return g.move_axis(phase(rests), 1, -1)
        axis, parts = len(rests) + 1, [woven((*rests, n)) for n in range(window.stride[len(rests)])]
        before, after = parts[0].shape[: axis + 1], parts[0].shape[axis + 1 :]
        joined = g.concat([g.reshape(x, (*before, 1, *after)) for x in parts], axis + 1)
        return g.reshape(joined, (*before[:-1], before[-1] * len(parts), *after))

    return _cut(g, g.move_axis(woven(()), -1, 1), shape)


def _of_weights(g: Builder, x: Node, dy: Node, window: ops.Window, groups: int) -> Node:
    """A product over all pixels, with the patches of `x`, which stay a view."""
    channels, (batch, outputs, *pixels), count = x.shape[1], dy.shape, x.rank - 2
    if outputs == channels == groups > 1:
        return _tap_by_tap(g, x, dy, window)
    inputs, rows, under = channels // groups, product((batch, *pixels)), patches(g, x, window)
    for axis, extent in enumerate(pixels, 2 + count):
        under = g.slice(under, axis, 0, extent)
    split = g.reshape(under, (batch, groups, inputs, *under.shape[2:]))
    under = g.permute(split, (1, 0, *range(3 + count, split.rank), *range(3, 3 + count), 2))
    left = g.permute(
        g.reshape(g.move_axis(dy, 1, -1), (rows, groups, outputs // groups)), (1, 2, 0)
    )
    sums = g.add(ops.MatMul(), left, g.reshape(under, (groups, rows, window.taps * inputs)))
    return g.move_axis(g.reshape(sums, (outputs, *window.size, inputs)), -1, 1)


def _tap_by_tap(g: Builder, x: Node, dy: Node, window: ops.Window) -> Node:
    """For groups of one channel, whose products would fill no vector."""
    sums = []
    for tap in itertools.product(*map(range, window.size)):
        under = x
        for n, start in enumerate(window.locate((0,) * len(tap), tap)):
            under = g.slice(under, 2 + n, start, dy.shape[2 + n], window.stride[n])
        total = g.reduce("add", g.apply("multiply", under, dy), (0, *range(2, dy.rank)))
        sums.append(g.reshape(total, (dy.shape[1], 1)))
    return g.reshape(g.concat(sums, 1), (dy.shape[1], 1, *window.size))


def _average_pool(count: int, g: Builder, dy: Node, x: Node, size: Ints, *settings: Any) -> Node:
    stride, padding, ceil_mode, counts_padding, divisor = settings
    window, dy, x = window_of(count, size, stride, 1), *(batched(g, y, count + 2) for y in (dy, x))
    taps = divisor or counted_taps(g, x, dy.shape, window, padding, ceil_mode, counts_padding)
    shares, pixels = g.permute(g.apply("divide", dy, taps), (*range(2, x.rank), 0, 1)), dy.shape[2:]
    spread = g.broadcast(
        g.reshape(shares, (*pixels, *(1,) * count, *x.shape[:2])),
        (*pixels, *window.size, *x.shape[:2]),
    )
    overhung = (
        *x.shape[:2],
        *(n + step * ceil_mode for n, step in zip(x.shape[2:], window.stride, strict=True)),
    )
    return g.reshape(_cut(g, add_patches(g, spread, window, padding, overhung), x.shape), g.shape)


@imports("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _adaptive_average(g: Builder, dy: Node, x: Node) -> Node:
    """Along each axis, a product with the share that each position has of each element."""
    for axis in (n for n in range(x.rank) if dy.shape[n] != x.shape[n]):
        count, extent = dy.shape[axis], x.shape[axis]
        position, element = g.t(g.iota(count, 1), INT64), g.t(g.iota(extent), INT64)
        first = (position * extent).call("quotient", count)
        stop = ((position + 1) * extent + (count - 1)).call("quotient", count)
        shares = ((element >= first) & (element < stop)).to(x.dtype) / (stop - first).to(x.dtype)
        dy = g.move_axis(g.add(ops.MatMul(), g.move_axis(dy, axis, -1), shares.value), -1, axis)
    return dy


for _count in (2, 3):
    imports(f"avg_pool{_count}d_backward")(partial(_average_pool, _count))
