"""Pooling over fixed and adaptive windows."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensmith.core.dtypes import BOOL, FLOATS, INT64, extremes
from tensmith.core.functions import identity
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import (
    Expr,
    Size,
    bounds,
    ceil_divide,
    maximum,
    minimum,
    product,
    typical,
)
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.convolution import Ints, batched, each, padded, window_of
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.formulas import mean
from tensmith.graph.ir import Node

_WIDE = 32  # elements along an axis, from which a window is not walked where it overhangs


def _pool(g: Builder, function: str, x: Node, window: ops.Window, padding: Ints) -> Node:
    """With `ceil_mode` the last window may overhang, so it gets a margin."""
    fill, sides = identity(function, x.dtype), g.shape[-len(window.size) :]
    extents = zip(x.shape[2:], window.reach, strict=True)
    if any(isinstance(n, Expr) and _overhangs(n, reach) for n, reach in extents):
        # `trim_windows` needs to know the sizes. This serves any.
        return _axis_by_axis(g, function, x, _places(g, x, window, padding))
    x = padded(g, x, padding, fill)
    axes = zip(sides, window.stride, window.reach, x.shape[2:], strict=True)
    margins = [(0, maximum((n - 1) * step + reach - extent, 0)) for n, step, reach, extent in axes]
    result = g.add(ops.Pool(function, window), g.pad(x, margins, fill))
    for axis, extent in enumerate(sides, 2):
        result = g.slice(result, axis, 0, extent)
    return result


def _axis_by_axis(g: Builder, function: str, x: Node, places: Sequence[Term]) -> Node:
    """Reduces the windows that `[positions, taps]` for each of the last axes describe."""
    for axis, place in enumerate(places, x.rank - len(places)):
        extent, trailing = x.shape[axis], (1,) * (x.rank - 1 - axis)
        under = g.take_along(x, axis, place.call("maximum", 0).call("minimum", extent - 1).value)
        spread = g.term(g.reshape(place.value, (*place.value.shape, *trailing)))
        taps = ((spread >= 0) & (spread < extent)).pick(g.term(under), identity(function, x.dtype))
        x = g.reduce(function, taps.value, [axis + 1])
        x = g.reshape(x, (*x.shape[: axis + 1], *x.shape[axis + 2 :]))
    return x


def _overhangs(extent: Size, reach: int) -> bool:
    """Whether most of a window may lie outside an axis, and that matters."""
    return 2 * (bounds(extent)[0] if reach >= _WIDE else typical(extent)) < reach


def _starts(g: Builder, window: ops.Window, padding: Ints, pooled: Shape) -> list[Term]:
    """For each axis, where the window starts at each position: `[positions, 1]`."""
    count = len(window.size)
    axes = zip(pooled[-count:], window.stride, each(padding, count), strict=True)
    return [g.t(g.iota(side, 1), INT64) * step - margin for side, step, margin in axes]


def _places(g: Builder, x: Node, window: ops.Window, padding: Ints) -> list[Term]:
    """For each axis `[positions, taps]`, with no more taps than can lie inside `x`."""
    places = []
    for n, start in enumerate(_starts(g, window, padding, g.shape)):
        extent, taps, gap = x.shape[2 + n], window.size[n], window.dilation[n]
        if not _overhangs(extent, window.reach[n]):
            places.append(start + g.t(g.iota(taps), INT64) * gap)
            continue
        skipped = (gap - 1 - start).call("maximum", 0).call("quotient", gap)
        tap = skipped + g.t(g.iota(minimum(taps, ceil_divide(extent, gap))), INT64)
        places.append((tap < taps).pick(start + tap * gap, -1))
    return places


def _max_pool(count: int, g: Builder, x: Node, size: Ints, *settings: Any) -> list[Node]:
    stride, padding, dilation, _ = settings
    window, x = window_of(count, size, stride, dilation), batched(g, x, count + 2)
    if 1 in g.wanted:
        return _peaks(g, x, _places(g, x, window, padding))
    return [g.reshape(_pool(g, "maximum", x, window, padding), g.shape)]


def _windows(g: Builder, x: Node, places: Sequence[Term]) -> tuple[Node, Term, Term]:
    """Given `[positions, taps]` for each of the last axes, what lies there, as two axes for each.

    Also whether each place is inside `x`, and its number in its channel.
    """
    count = len(places)
    inside, number = g.term(g.full((), True, BOOL)), g.t(0, INT64)
    for n, place in enumerate(places):
        axis = x.rank - count + n
        extent = x.shape[axis]
        x = g.take_along(x, axis, place.call("maximum", 0).call("minimum", extent - 1).value)
        spread = g.term(g.reshape(place.value, (*place.value.shape, *(1, 1) * (count - 1 - n))))
        inside, number = inside & (spread >= 0) & (spread < extent), number * extent + spread
    return x, inside, number


def _tap_axes(x: Node, count: int) -> range:
    return range(x.rank - 2 * count + 1, x.rank, 2)


def _peaks(g: Builder, x: Node, places: Sequence[Term]) -> list[Node]:
    """The highest in each window, and the first place that has it, or the last with a NaN."""
    under, inside, number = _windows(g, x, places)
    axes = _tap_axes(under, len(places))
    value = inside.pick(g.term(under), extremes(x.dtype)[0])
    best = g.term(g.reduce("maximum", value.value, axes))
    first = (inside & value.equals(best)).pick(number, extremes(INT64)[1])
    last = value.differs(value).pick(number, -1)
    first, last = (
        g.term(g.reduce(f, y.value, axes)) for f, y in (("minimum", first), ("maximum", last))
    )
    return [g.reshape(y.value, g.shape) for y in (best, (last < 0).pick(first, last))]


def _average_pool(count: int, g: Builder, x: Node, size: Ints, *settings: Any) -> Node:
    stride, padding, ceil_mode, counts_padding, divisor = settings
    window, x = window_of(count, size, stride, 1), batched(g, x, count + 2)
    sums = _pool(g, "add", x, window, padding)
    taps = divisor or counted_taps(g, x, g.shape, window, padding, ceil_mode, counts_padding)
    return g.reshape(g.apply("divide" if x.dtype in FLOATS else "quotient", sums, taps), g.shape)


def counted_taps(
    g: Builder, x: Node, pooled: Shape, window: ops.Window, padding: Ints, *settings: bool
) -> Node | int:
    """What an average divides by, at each position."""
    (ceil_mode, counts_padding), count = settings, len(window.size)
    if not (ceil_mode or (any(padding) and not counts_padding)):
        return window.taps
    counted = g.t(1, INT64)
    for n, start in enumerate(_starts(g, window, padding, pooled)):
        margin = each(padding, count)[n] * counts_padding
        stop = (start + window.size[n]).call("minimum", x.shape[2 + n] + margin)
        along = (stop - start.call("maximum", -margin)).value
        counted *= g.term(g.reshape(along, (along.shape[0], *(1,) * (count - 1 - n))))
    taps: Node = counted.to(x.dtype).value
    return taps


def _adaptive_places(g: Builder, extent: Size, wanted: Size) -> Term:
    """`[positions, taps]`, with -1 for the taps that a shorter window lacks."""
    if not isinstance(wanted, int):
        raise Unsupported("the size to pool to must not be dynamic")
    position, divisor = g.t(g.iota(wanted, 1), INT64), max(wanted, 1)
    first = (position * extent).call("quotient", divisor)
    stop = ((position + 1) * extent + (wanted - 1)).call("quotient", divisor)
    places = first + g.t(g.iota((extent + 2 * divisor - 2) // divisor), INT64)
    return (places < stop).pick(places, -1)


@imports("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max(g: Builder, x: Node, size: Ints) -> list[Node]:
    count = len(size)
    if 1 not in g.wanted and product(size) == 1:
        return [g.reduce("maximum", x, range(x.rank - count, x.rank))]
    places = [_adaptive_places(g, x.shape[a], g.shape[a]) for a in range(-count, 0)]
    return _peaks(g, x, places) if 1 in g.wanted else [_axis_by_axis(g, "maximum", x, places)]


@imports(
    "adaptive_avg_pool2d", "adaptive_avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"
)
def _adaptive_average(g: Builder, x: Node, size: Ints) -> Node:
    axes = range(x.rank - len(size), x.rank)
    x = mean(g, x, [axis for axis in axes if g.shape[axis] == 1])
    if x.shape == g.shape:
        return x
    sides = [(x.shape[axis], g.shape[axis]) for axis in axes]
    if all(
        isinstance(old, int) and isinstance(new, int) and old >= new > 0 == old % new
        for old, new in sides
    ):
        window = [operator.index(old // new) for old, new in sides]
        return _average_pool(len(size), g, x, window, window, (0,), False, True, None)
    places = [_adaptive_places(g, *pair) for pair in sides]
    ones = g.full(x.shape[-len(size) :], 1, x.dtype)
    return g.apply("divide", *(_axis_by_axis(g, "add", y, places) for y in (x, ones)))


for _count in (2, 3):
    imports(f"max_pool{_count}d_with_indices")(partial(_max_pool, _count))
    imports(f"avg_pool{_count}d")(partial(_average_pool, _count))
