"""Resizing, one axis after the other, with PyTorch's own choice of pixels and weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from tensmith.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, UINT8, DType
from tensmith.core.symbolic import Size, ceil_divide, maximum, minimum, typical
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph.interpolation import cubic_weight, grid_sample
from tensmith.graph.ir import Node

# PyTorch has a second kernel for outputs whose sides add up to at most this. Between equal or
# doubled sides, that one ignores the scale factor.
_SMALL_OUTPUT = 128
_MOST_FRACTION_BITS = 22  # of the weights of bytes


@dataclass(frozen=True)
class _Axis:
    g: Builder
    number: int
    old: Size
    new: Size
    factor: float | None
    aligns_corners: bool

    @property
    def is_kept(self) -> Term:
        """Whether the size stays, at which eager's filters skip the axis whatever the factor."""
        return self.g.t(self.new - self.old, INT64).equals(0)

    def step(self, dtype: DType) -> Term:
        """The distance between two new pixels, in old ones."""
        g = self.g
        if self.aligns_corners:
            old, new = g.t(self.old - 1, dtype), g.t(self.new - 1, dtype)
            return old / new.call("maximum", 1) * new.call("minimum", 1)
        if self.factor and self.factor > 0:
            return g.t(1 / self.factor, dtype)
        return g.t(self.old, dtype) / g.t(self.new, dtype)

    def pixels(self, dtype: DType) -> Term:
        return self.g.t(self.g.iota(self.new), dtype)

    def centres(self, dtype: DType) -> Term:
        """Where each new pixel lies among the old."""
        if self.aligns_corners:
            return self.step(dtype) * self.pixels(dtype)
        return self.step(dtype).call("fma", self.pixels(dtype) + 0.5, -0.5)

    def take(self, x: Node, places: Term) -> Node:
        return self.g.take_along(x, self.number, self._inside(places).value)

    def mix(self, x: Node, first: Term, weights: Sequence[Term]) -> Node:
        """The weighted sum of the pixels from `first` on."""
        if x.dtype == UINT8:
            return self._mix_bytes(x, first, weights)
        g, shape = self.g, (self.new, *(1,) * (x.rank - 1 - self.number))
        terms = [
            g.term(self.take(x, first + n)) * g.term(g.reshape(weight.value, shape))
            for n, weight in enumerate(weights)
        ]
        result: Node = sum(terms[1:], terms[0]).value
        return result

    def windows(self, x: Node, places: Term) -> Node:
        """The pixels at `[taps, new]`, with the other axes after those."""
        return self.g.take(self.g.move_axis(x, self.number, 0), [self._inside(places).value])

    def spread(self, taps: Term, x: Node) -> Term:
        """`[taps, new]`, shaped to broadcast to the windows."""
        return taps.like(self.g.reshape(taps.value, (*taps.value.shape, *(1,) * (x.rank - 1))))

    def total(self, terms: Term, finish: Callable[[Term], Term] = lambda sums: sums) -> Node:
        sums = finish(terms.like(self.g.reduce("add", terms.value, [0]))).value
        return self.g.move_axis(self.g.reshape(sums, sums.shape[1:]), 0, self.number)

    def sum_bytes(self, x: Node, places: Term, weights: Term, peaks: Term) -> Node:
        """In eager's fixed point, which has as many bits as let all of `peaks` fit an int16."""
        g = self.g
        peak = g.term(g.reshape(g.reduce("maximum", peaks.value, [0, 1]), ()))
        powers = (g.t(2, INT64) << g.term(g.iota(_MOST_FRACTION_BITS))).to(FLOAT64)
        fits = (peak * powers + 0.5 < 1 << 15).to(INT32)
        bits = g.term(g.reshape(g.reduce("add", fits.value, [0]), ()))
        unit = g.t(1, INT32) << bits
        scaled = weights * unit.to(FLOAT64)
        fixed = (scaled < 0).pick(scaled - 0.5, scaled + 0.5).to(INT32)

        def narrowed(sums: Term) -> Term:
            whole = sums + (unit >> 1) >> bits
            return whole.call("maximum", 0).call("minimum", 255).to(UINT8)

        return self.total(g.t(self.windows(x, places), INT32) * self.spread(fixed, x), narrowed)

    def _mix_bytes(self, x: Node, first: Term, weights: Sequence[Term]) -> Node:
        """Weights that fall on one pixel, at an edge, are added up before they are rounded."""
        g, own = self.g, self.pixels(FLOAT64)
        places = [self._inside(self.is_kept.pick(own, first + n)) for n in range(len(weights))]
        running, final = [weights[0]], []
        for weight, (before, place) in zip(weights[1:], pairwise(places), strict=True):
            final.append(place.equals(before).pick(0, running[-1]))
            running.append(place.equals(before).pick(running[-1] + weight, weight))

        def stacked(rows: Sequence[Term]) -> Term:
            return g.term(g.concat([g.reshape(row.value, (1, self.new)) for row in rows], 0))

        return self.sum_bytes(x, *map(stacked, (places, [*final, running[-1]], running)))

    def _inside(self, places: Term) -> Term:
        return places.to(INT64).call("maximum", 0).call("minimum", self.old - 1)


def _real(x: Node) -> DType:
    """The type in which eager computes places and weights."""
    return FLOAT64 if x.dtype == UINT8 else x.dtype


def _nearest(axis: _Axis, x: Node, is_small: bool) -> Node:
    if is_small and axis.new in (axis.old, 2 * axis.old):
        return axis.take(x, axis.pixels(INT64) >> int(axis.new != axis.old))
    return axis.take(x, axis.pixels(FLOAT32) * axis.step(FLOAT32))


def _nearest_exact(axis: _Axis, x: Node, is_small: bool) -> Node:
    middle = (axis.pixels(FLOAT64) + 0.5) * axis.step(FLOAT32).to(FLOAT64)
    return axis.take(x, middle.to(FLOAT32))


def _split(axis: _Axis, centres: Term) -> tuple[Term, Term]:
    first = centres.call("floor").call("minimum", axis.old - 1)
    return first, (centres - first).call("maximum", 0).call("minimum", 1)


def _linear(axis: _Axis, x: Node, is_small: bool) -> Node:
    if axis.new == axis.old and (is_small or not axis.factor or x.dtype == UINT8):
        return x
    first, t = _split(axis, axis.centres(_real(x)).call("maximum", 0))
    return axis.mix(x, first, [1 - t, t])


def _lanczos_weight(distance: Term) -> Term:
    angle = math.pi * distance
    weight = angle.call("sin") / angle * ((angle / 3).call("sin") / (angle / 3))
    return distance.equals(0).pick(1, (distance < 3).pick(weight, 0))


def _cubic(axis: _Axis, x: Node, is_small: bool) -> Node:
    first, t = _split(axis, axis.centres(_real(x)))
    return axis.mix(x, first - 1, [cubic_weight(-0.75, d) for d in (t + 1, t, 1 - t, 2 - t)])


def _filtered(
    reach: int, weigh: Callable[[Term], Term], axis: _Axis, x: Node, is_small: bool
) -> Node:
    """With antialiasing: in shrinking, the filter widens to cover every old pixel."""
    if axis.new == axis.old:
        return x
    g, dtype = axis.g, _real(x)
    step = axis.is_kept.pick(1, axis.step(dtype))
    widening, centre = step.call("maximum", 1), step * (axis.pixels(dtype) + 0.5)
    support = axis.is_kept.pick(0.5, reach * widening)
    first = (centre - support + 0.5).call("floor").call("maximum", 0)
    stop = (centre + support + 0.5).call("floor").call("minimum", axis.old)
    width = ceil_divide(2 * reach * axis.old, maximum(1, axis.new - axis.aligns_corners))
    width = math.ceil(2 * reach / axis.factor) if axis.factor and not axis.aligns_corners else width
    places = first + g.t(g.iota(minimum(axis.old, maximum(width, 2 * reach) + 1), 1), dtype)
    weights = (places < stop).pick(weigh(abs(places - centre + 0.5) * (1 / widening)), 0)
    total = g.term(g.reduce("add", weights.value, [0]))
    weights = weights / total.equals(0).pick(1, total)
    if x.dtype == UINT8:
        return axis.sum_bytes(x, places, weights, weights)
    # A tap past the window must not turn an infinity into NaN.
    terms = g.term(axis.windows(x, places)) * axis.spread(weights, x)
    return axis.total(axis.spread(places < stop, x).pick(terms, 0))


def _resize(method: Callable[..., Node], g: Builder, x: Node, size: Any, *settings: Any) -> Node:
    count, interpolates = x.rank - 2, method not in (_nearest, _nearest_exact)
    if interpolates and x.dtype not in FLOATS and (x.dtype != UINT8 or count != 2):
        raise Unsupported("of integers, only images of uint8 are interpolated: convert them first")
    aligns_corners: bool = interpolates and settings[0]
    factors: Sequence[Any] = settings[1:] if interpolates else settings
    if isinstance(factors[0], Sequence) or len(factors) < count:
        factors = factors[0] or [None] * count
    is_small = count == 2 and typical(sum(g.shape[2:])) <= _SMALL_OUTPUT
    # Bytes are rounded after each axis, so they keep eager's order. A wide filter is cheaper down
    # the columns, and so takes those while the image is large.
    is_filtered = getattr(method, "func", None) is _filtered and x.dtype != UINT8
    for number in range(2, x.rank)[:: 1 if is_filtered else -1]:
        axis = _Axis(
            g, number, x.shape[number], g.shape[number], factors[number - 2], aligns_corners
        )
        x = method(axis, x, is_small)
    return x


for _method, _names in (
    (_nearest, [f"upsample_nearest{n}d" for n in (1, 2, 3)]),
    (_nearest_exact, [f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)]),
    (_linear, ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]),
    (_cubic, ["upsample_bicubic2d"]),
    (partial(_filtered, 1, lambda d: (1 - d).call("maximum", 0)), ["_upsample_bilinear2d_aa"]),
    (partial(_filtered, 2, partial(cubic_weight, -0.5)), ["_upsample_bicubic2d_aa"]),
    (partial(_filtered, 3, _lanczos_weight), ["_upsample_lanczos2d_aa"]),
):
    imports(*_names, *(f"{name}.vec" for name in _names))(partial(_resize, _method))
imports("grid_sampler_2d", "grid_sampler_3d")(grid_sample)
