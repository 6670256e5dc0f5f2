"""Fractional max pooling (Graham, 2014): a uniform number per axis shifts a plane's windows."""

from collections.abc import Sequence

from tensmith.core.dtypes import INT64
from tensmith.core.symbolic import Size, maximum, product
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.graph.ir import Node


def _starts(g: Builder, shift: Node, room: Size, count: Size) -> Term:
    """`[planes, count]`. Eager computes them in the input's type, and its roundings matter."""
    own, position = g.stepwise(shift), g.term(g.iota(count))
    step = g.stepwise(g.narrowed(room)) / g.stepwise(g.narrowed(maximum(count - 1, 1)))
    moved = (own + g.stepwise(g.narrowed(position.value))) * step
    start = g.term(moved.to(INT64).value) - (own * step).to(INT64)
    return (position < count - 1).pick(start, room)


@imports("fractional_max_pool2d", "fractional_max_pool3d")
def _pool(g: Builder, x: Node, window: Sequence[int], _: object, samples: Node) -> list[Node]:
    count = samples.shape[-1]
    assert isinstance(count, int)
    planes, sides = product(x.shape[:-count]), g.shape[-count:]
    batch = x.shape[0] if x.rank > count + 1 else 1
    shifts = g.reshape(g.slice(samples, 0, 0, batch), (planes, count))
    place = g.t(0, INT64)  # in its plane, with an axis of windows and one of taps for each side
    for axis, (extent, side) in enumerate(zip(x.shape[-count:], sides, strict=True)):
        taps, later = window[axis % len(window)], 2 * (count - 1 - axis)
        shift = g.slice(shifts, 1, 1 - axis if count == 2 else axis, 1)
        starts = _starts(g, shift, extent - taps, side).value
        spread = g.reshape(starts, (planes, *(1, 1) * axis, side, *(1,) * (later + 1)))
        place = place * extent + g.term(spread) + g.term(g.iota(taps, later))
    area, axes = product(x.shape[-count:]), range(2, 2 * count + 1, 2)
    value = g.term(g.take(g.reshape(x, (planes, area)), [g.iota(planes, 2 * count), place.value]))
    best = g.reduce("maximum", value.value, axes)
    # The last place with a NaN wins, and else the first with the peak.
    rank = value.differs(value).pick(place, value.equals(g.term(best)).pick(~place, -1 - area))
    winner = g.term(g.reduce("maximum", rank.value, axes))
    return [g.reshape(y, g.shape) for y in (best, (winner < 0).pick(~winner, winner).value)]
