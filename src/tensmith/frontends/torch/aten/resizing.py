"""Resizing, one axis after the other, with PyTorch's own choice of pixels and weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensmith.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType
from tensmith.core.symbolic import Size, typical
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph.ir import Node

# PyTorch has a second kernel for outputs whose sides add up to at most this. Between equal or
# doubled sides, that one ignores the scale factor.
_SMALL_OUTPUT = 128


@dataclass(frozen=True)
class _Axis:
    g: Builder
    number: int
    old: Size
    new: Size
    factor: float | None
    aligns_corners: bool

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
        inside = places.to(INT64).call("maximum", 0).call("minimum", self.old - 1)
        return self.g.take_along(x, self.number, inside.value)

    def mix(self, x: Node, first: Term, weights: Sequence[Term]) -> Node:
        """The weighted sum of the pixels from `first` on."""
        g, shape = self.g, (self.new, *(1,) * (x.rank - 1 - self.number))
        terms = [
            g.term(self.take(x, first + n)) * g.term(g.reshape(weight.value, shape))
            for n, weight in enumerate(weights)
        ]
        result: Node = sum(terms[1:], terms[0]).value
        return result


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
    if axis.new == axis.old and (is_small or not axis.factor):
        return x
    first, t = _split(axis, axis.centres(x.dtype).call("maximum", 0))
    return axis.mix(x, first, [1 - t, t])


def _cubic_weight(a: float, distance: Term) -> Term:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return (distance < 1).pick(near, (distance < 2).pick(far, 0))


def _cubic(axis: _Axis, x: Node, is_small: bool) -> Node:
    first, t = _split(axis, axis.centres(x.dtype))
    return axis.mix(x, first - 1, [_cubic_weight(-0.75, d) for d in (t + 1, t, 1 - t, 2 - t)])


def _filtered(
    reach: int, weigh: Callable[[Term], Term], axis: _Axis, x: Node, is_small: bool
) -> Node:
    """With antialiasing: in shrinking, the filter widens to cover every old pixel."""
    if axis.new == axis.old:
        return x
    if not isinstance(axis.old, int) or not isinstance(axis.new, int):
        raise Unsupported("antialiasing needs static sizes")
    g, step = axis.g, axis.step(x.dtype)
    widening, centre = step.call("maximum", 1), step * (axis.pixels(x.dtype) + 0.5)
    first = (centre - reach * widening + 0.5).call("floor").call("maximum", 0)
    stop = (centre + reach * widening + 0.5).call("floor").call("minimum", axis.old)
    widest = max(1, axis.old / max(1, axis.new - axis.aligns_corners), 1 / (axis.factor or 1))
    taps = g.t(g.iota(min(axis.old, 2 * math.ceil(reach * widest) + 1), 1), x.dtype)
    places = first + taps
    weights = (places < stop).pick(weigh(abs(places - centre + 0.5) / widening), 0)
    weights = weights / g.term(g.reduce("add", weights.value, [0]))
    trailing = (1,) * (x.rank - 1 - axis.number)
    spread = g.reshape(weights.value, (*weights.value.shape, *trailing))
    terms = g.apply("multiply", axis.take(x, places.call("minimum", stop - 1)), spread)
    shape = (*x.shape[: axis.number], axis.new, *x.shape[axis.number + 1 :])
    return g.reshape(g.reduce("add", terms, [axis.number]), shape)


def _resize(method: Callable[..., Node], g: Builder, x: Node, size: Any, *settings: Any) -> Node:
    count, interpolates = x.rank - 2, method not in (_nearest, _nearest_exact)
    if interpolates and x.dtype not in FLOATS:
        raise Unsupported("integers can be resized only to the nearest pixel: convert them first")
    aligns_corners: bool = interpolates and settings[0]
    factors: Sequence[Any] = settings[1:] if interpolates else settings
    if isinstance(factors[0], Sequence) or len(factors) < count:
        factors = factors[0] or [None] * count
    is_small = count == 2 and typical(sum(g.shape[2:])) <= _SMALL_OUTPUT
    for number in reversed(range(2, x.rank)):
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
    (partial(_filtered, 2, partial(_cubic_weight, -0.5)), ["_upsample_bicubic2d_aa"]),
):
    imports(*_names, *(f"{name}.vec" for name in _names))(partial(_resize, _method))
