"""The backward passes of convolution and of averaging pools, on the kernels of the forward ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensmith.core.dtypes import INT64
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
from tensmith.graph.convolution_gradients import cut_to, gradient_of_input, gradient_of_weights
from tensmith.graph.ir import Node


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
            return cut_to(
                g, g.add(ops.Conv(window, groups), padded(g, dy, padding), weights), x.shape
            )
        return gradient_of_input(g, dy, weights, window, groups, each(padding, x.rank - 2), x.shape)

    parts: Sequence[Callable[[], Node]] = (
        of_input,
        lambda: gradient_of_weights(g, padded(g, image, padding), pooled, window, groups),
        lambda: g.reshape(g.reduce("add", dy, (0, *range(2, dy.rank))), dy.shape[1:2]),
    )
    return [part() if is_wanted else None for part, is_wanted in zip(parts, wanted, strict=True)]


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
    return g.reshape(cut_to(g, add_patches(g, spread, window, padding, overhung), x.shape), g.shape)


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
