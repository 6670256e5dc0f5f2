"""Convolution and pooling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensmith.core.dtypes import extremes
from tensmith.core.symbolic import Size, ceil_divide, maximum
from tensmith.frontend.aten.layers import per_channel
from tensmith.frontend.aten.reductions import mean
from tensmith.frontend.aten.table import Builder, imports
from tensmith.frontend.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node

Ints = Sequence[int]


def _each(values: Ints | int, count: int) -> tuple[int, ...]:
    """A setting for each axis, of which ATen may give just one."""
    listed = (values,) if isinstance(values, int) else tuple(values)
    if not all(isinstance(value, int) for value in listed):
        raise Unsupported("a window must not have a dynamic size")
    return listed * count if len(listed) == 1 else listed


@imports("convolution")
def _convolution(
    g: Builder,
    x: Node,
    weights: Node,
    bias: Node | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Node:
    if transposed:
        raise Unsupported("transposed convolution is not supported")
    count = x.rank - 2
    size: Any = weights.shape[2:]
    window = ops.Window(_each(size, count), _each(stride, count), _each(dilation, count))
    padded = g.pad(x, [(margin, margin) for margin in _each(padding, count)])
    result = g.add(ops.Conv(window, groups), padded, weights)
    return result if bias is None else g.apply("add", result, per_channel(g, bias, x.rank))


def _batched(g: Builder, x: Node, count: int) -> Node:
    return g.reshape(x, (1, *x.shape)) if x.rank == count + 1 else x


def _overhangs(g: Builder, x: Node, window: ops.Window) -> list[tuple[Size, Size]]:
    """The margins that let the last window fit, which with `ceil_mode` it may not."""
    count = len(window.size)
    axes = zip(g.shape[-count:], window.stride, window.reach, x.shape[2:], strict=True)
    return [(0, maximum((n - 1) * step + reach - extent, 0)) for n, step, reach, extent in axes]


def _pool(g: Builder, function: str, x: Node, window: ops.Window, fill: Any) -> Node:
    result = g.add(ops.Pool(function, window), g.pad(x, _overhangs(g, x, window), fill))
    for axis, extent in enumerate(g.shape[-len(window.size) :], 2):
        result = g.slice(result, axis, 0, extent)
    return result


def _max_pool(
    count: int,
    g: Builder,
    x: Node,
    size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    *_: Any,
) -> list[Node]:
    window = ops.Window(_each(size, count), _each(stride or size, count), _each(dilation, count))
    lowest, _highest = extremes(x.dtype)
    padded = g.pad(_batched(g, x, count), [(n, n) for n in _each(padding, count)], lowest)
    return [g.reshape(_pool(g, "maximum", padded, window, lowest), g.shape)]


def _average_pool(
    count: int,
    g: Builder,
    x: Node,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Node:
    window = ops.Window(_each(size, count), _each(stride or size, count), (1,) * count)
    margins = [(n, n) for n in _each(padding, count)]
    x = _batched(g, x, count)
    sums = _pool(g, "add", g.pad(x, margins), window, 0)
    taps: Node | int = divisor or window.taps
    if divisor is None and (ceil_mode or (any(padding) and not counts_padding)):
        ones = g.full((1, 1, *x.shape[2:]), 1, x.dtype)
        taps = _pool(g, "add", g.pad(ones, margins, int(counts_padding)), window, 0)
    return g.reshape(g.apply("divide", sums, taps), g.shape)


for _count in (2, 3):
    imports(f"max_pool{_count}d_with_indices")(partial(_max_pool, _count))
    imports(f"avg_pool{_count}d")(partial(_average_pool, _count))


@imports(
    "adaptive_avg_pool2d", "adaptive_avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"
)
def _adaptive_average(g: Builder, x: Node, size: Ints) -> Node:
    axes = range(x.rank - len(size), x.rank)
    x = mean(g, x, [axis for axis in axes if g.shape[axis] == 1])
    for axis in axes:
        extent, wanted = x.shape[axis], g.shape[axis]
        if extent == wanted:
            continue
        if not isinstance(extent, int) or not isinstance(wanted, int):
            raise Unsupported("a dynamic size can be pooled only to 1")
        if extent % wanted == 0:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            split = g.reshape(x, (*before, wanted, extent // wanted, *after))
            x = g.reshape(mean(g, split, [axis + 1]), (*before, wanted, *after))
            continue
        ends = [
            (n * extent // wanted, ceil_divide((n + 1) * extent, wanted)) for n in range(wanted)
        ]
        x = g.concat([mean(g, g.slice(x, axis, a, b - a), [axis]) for a, b in ends], axis)
    return x
