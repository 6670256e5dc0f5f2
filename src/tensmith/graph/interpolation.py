"""Reading images between their pixels, at places that a tensor gives."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import and_, mul

import numpy as np

from tensmith.core.dtypes import INT64
from tensmith.core.symbolic import Size, product
from tensmith.core.terms import Term
from tensmith.graph import formulas, ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node

LINEAR, NEAREST, CUBIC = range(3)  # as ATen numbers them
ZEROS, BORDER, REFLECTION = range(3)


def cubic_weight(a: float, distance: Term) -> Term:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return (distance < 1).pick(near, (distance >= 2).pick(0, far))


def sample(
    g: GraphBuilder,
    images: Node,
    chosen: Sequence[Node],
    places: Sequence[Term],
    mode: int = LINEAR,
    move: Callable[[Term, Size], Term] = lambda pixel, extent: pixel,
    gain: Term | None = None,
) -> Node:
    """`images[*chosen, *places]`, for places that need not be whole. Channels come last.

    A pixel that is still outside its image after `move` counts as zero.
    """
    rank, count = places[0].value.rank, len(places)
    extents, taps = images.shape[len(chosen) : -1], (2, 1, 4)[mode]
    offset, tests, weights = g.term(g.literal(0, INT64)), [], [] if gain is None else [gain]
    for axis, (place, extent) in enumerate(zip(places, extents, strict=True)):
        first = place.call("round" if mode == NEAREST else "floor")
        steps = g.term(g.iota(taps, rank + count - 1 - axis)).to(place.dtype) - int(mode == CUBIC)
        pixel, t = move(first + steps, extent), place - first
        tests.append((pixel >= 0) & (pixel < extent))
        offset = offset * extent + tests[-1].pick(pixel, 0).to(INT64)
        if mode != NEAREST:
            linear = steps.equals(0).pick(1 - t, t)
            weights.append(cubic_weight(-0.75, abs(t - steps)) if mode == CUBIC else linear)

    def for_channels(x: Term) -> Term:
        return g.term(g.reshape(x.value, (*x.value.shape, 1)))

    table = g.reshape(images, (*images.shape[: len(chosen)], product(extents), images.shape[-1]))
    values = g.term(g.take(table, [*chosen, offset.value]))
    values = for_channels(reduce(and_, tests)).pick(values, 0)
    values = values * for_channels(reduce(mul, weights)) if weights else values
    total = g.reduce("add", values.value, range(count))
    return g.reshape(total, total.shape[count:])


def _inside(g: GraphBuilder, padding: int, aligns_corners: bool, place: Term, extent: Size) -> Term:
    if padding == ZEROS:
        return place
    last = g.term(g.literal(extent - 1, place.dtype))
    if padding == REFLECTION:
        margin = 0 if aligns_corners else 0.5
        period, distance = 2 * (last + 2 * margin), abs(place + margin)
        rest = distance - (distance / period).call("floor") * period
        place = rest.call("at_most", period - rest) - margin
    # A NaN, which a period of 0 gives too, goes to the first pixel, but in a volume to the last.
    place = place.call("at_least", 0).call("at_most", last)
    return place.equals(place).pick(place, last if place.value.rank == 4 else 0)


def grid_sample(
    g: GraphBuilder, x: Node, grid: Node, mode: int, padding: int, aligns_corners: bool
) -> Node:
    move, last = partial(_inside, g, padding, aligns_corners), grid.rank - 1
    places: list[Term] = []
    for number, extent in enumerate(reversed(x.shape[2:])):
        share = g.term(g.reshape(g.slice(grid, last, number, 1), grid.shape[:-1])) + 1
        half = g.term(g.literal(extent - aligns_corners, grid.dtype)) / 2
        place = share * half if aligns_corners else share.call("fma", half, -0.5)
        place = (abs(place) < math.inf).pick(place, -2) if (last, padding) == (4, ZEROS) else place
        places.insert(0, place if mode == CUBIC else move(place, extent))
    arguments = g, g.move_axis(x, 1, -1), [g.iota(x.shape[0], last - 1)], places, mode
    return g.move_axis(sample(*arguments, move) if mode == CUBIC else sample(*arguments), -1, 1)


def roi_align(
    g: GraphBuilder,
    x: Node,
    images: Node,
    boxes: Node,
    scale: float,
    bins: tuple[int, int],
    samples: int,
    is_aligned: bool,
) -> Node:
    """The mean of each bin of each box, which is a row of `x1, y1, x2, y2` in one of the images.

    Unless `samples` is positive, a bin has one along each side for each pixel that it covers.
    """
    first, last = (g.term(g.slice(boxes, 1, n, 2, -1)) * scale - 0.5 * is_aligned for n in (1, 3))
    sides = last - first if is_aligned else (last - first).call("at_least", 1)
    sides = sides / g.term(g.constant(np.array(bins, x.dtype)))
    fixed = g.full(sides.value.shape, samples, x.dtype)
    counts = fixed if samples > 0 else formulas.ceil(sides).value
    sums = g.add(
        ops.RoiAlign(bins), g.move_axis(x, 1, -1), images, first.value, sides.value, counts
    )
    total = g.term(g.reshape(g.reduce("multiply", counts, [1]), (boxes.shape[0], 1, 1, 1)))
    return g.move_axis((g.term(sums) / (total > 1).pick(total, 1)).value, -1, 1)
