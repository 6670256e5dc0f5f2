"""Resizing, one axis after the other, and sampling on a grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from tensmith.core.dtypes import FLOAT32, FLOATS, INT64
from tensmith.core.symbolic import Size, ceil_divide, maximum
from tensmith.core.terms import Term
from tensmith.frontends.onnx.builder import ASSUMED, Builder
from tensmith.frontends.onnx.operators.table import axis_in, choose, imports
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph import formulas, interpolation
from tensmith.graph.ir import Node

_TIE = 1e-6  # As in ONNX Runtime, a place so near the middle of two pixels counts as on it.
_ROUNDINGS: dict[str, Callable[[Term], Term]] = {
    "floor": lambda x: x.call("floor"),
    "ceil": formulas.ceil,
    "round_prefer_floor": lambda x: x.call("floor") + (_past_half(x) > _TIE).to(x.dtype),
    "round_prefer_ceil": lambda x: x.call("floor") + (_past_half(x) >= -_TIE).to(x.dtype),
}


def _past_half(x: Term) -> Term:
    return x - x.call("floor") - 0.5


@dataclass(frozen=True)
class _Axis:
    g: Builder
    number: int
    old: Size
    new: Size
    factor: float | None = None  # if the file gives one

    def real(self, n: Size | float) -> Term:
        return self.g.term(self.g.literal(n, FLOAT32))

    @property
    def scale(self) -> Term:
        return self.real(self.factor) if self.factor else self.real(self.new) / self.old

    def places(self, mode: str, region: Sequence[Term]) -> Term:
        """Where each new pixel lies among the old. It is in float32, as in ONNX Runtime."""
        x, scale = self.g.term(self.g.iota(self.new)).to(FLOAT32), self.scale
        centred, is_lone = (x + 0.5) / scale - 0.5, self.real(self.new).equals(1)
        ways = {
            "half_pixel": centred,
            "pytorch_half_pixel": is_lone.pick(0, centred),
            "half_pixel_symmetric": centred + (self.old - self.new / scale) / 2,
            "align_corners": is_lone.pick(0, x * (self.old - 1) / (self.new - 1)),
            "asymmetric": x / scale,
            "tf_half_pixel_for_nn": (x + 0.5) / scale,
        }
        if region:
            start, span = region[0] * (self.old - 1), region[1] - region[0]
            steps = is_lone.pick(
                span * (self.old - 1) / 2, x * span * (self.old - 1) / (self.new - 1)
            )
            ways["tf_crop_and_resize"] = start + steps
        found: Term = choose("coordinate_transformation_mode", mode, ways)
        return found

    def take(self, x: Node, pixels: Term) -> Term:
        inside = pixels.to(INT64).call("maximum", 0).call("minimum", self.old - 1)
        return self.g.term(self.g.take_along(x, self.number, inside.value))

    def spread(self, values: Term, x: Node) -> Term:
        return values.like(
            self.g.reshape(values.value, (*values.value.shape, *(1,) * (x.rank - 1 - self.number)))
        )

    def mix(
        self, x: Node, places: Term, reach: int, weigh: Callable[[Term], Term], excludes: int
    ) -> Node:
        first = places.call("floor")
        pixels = [first + n for n in range(1 - reach, 1 + reach)]
        weights = [weigh(abs(pixel - places)) for pixel in pixels]
        if excludes:
            weights = [
                ((n >= 0) & (n < self.old)).pick(w, 0) for n, w in zip(pixels, weights, strict=True)
            ]
            weights = [w / sum(weights[1:], weights[0]) for w in weights]
        terms = [
            self.take(x, n) * self.spread(w.to(x.dtype), x)
            for n, w in zip(pixels, weights, strict=True)
        ]
        result: Node = sum(terms[1:], terms[0]).value
        return result

    def filter(
        self, x: Node, places: Term, reach: int, weigh: Callable[[Term], Term], excludes: int
    ) -> Node:
        """With antialiasing: in shrinking, the filter widens to cover every old pixel."""
        g = self.g
        radius = maximum(ceil_divide(reach * self.old, maximum(self.new - 1, 1)), reach) + 1
        pixels = places.call("floor") + (g.term(g.iota(2 * radius, 1)) + (1 - radius)).to(FLOAT32)
        weights = weigh(abs(pixels - places) * self.scale.call("minimum", 1))
        weights = ((pixels >= 0) & (pixels < self.old)).pick(weights, 0) if excludes else weights
        weights = (weights / g.term(g.reduce("add", weights.value, [0]))).to(x.dtype)
        sums = g.reduce(
            "add", (self.take(x, pixels) * self.spread(weights, x)).value, [self.number]
        )
        return g.reshape(sums, (*x.shape[: self.number], *sums.shape[self.number + 1 :]))


def _scaled(g: Builder, extent: Size, factor: float) -> Size:
    if not 0 < factor < 1 << 31:
        raise Unsupported(f"it cannot scale by {factor}")
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(factor))
    ratio = Fraction(factor).limit_denominator(1 << 12)
    size = extent * ratio.numerator // ratio.denominator
    if ratio != factor:
        exact = (g.term(g.literal(extent, FLOAT32)) * factor).to(INT64)
        g.insist(exact.equals(size).value, f"it {ASSUMED}")
    return size


def _axes(
    g: Builder, x: Node, numbers: Sequence[int], scales: Any, sizes: Node | None, policy: str
) -> list[_Axis]:
    olds = [x.shape[axis] for axis in numbers]
    if sizes is None or sizes.shape == (0,):
        factors = g.value(scales).tolist() if isinstance(scales, Node) else scales
        return [
            _Axis(g, a, n, _scaled(g, n, f), f)
            for a, n, f in zip(numbers, olds, factors, strict=True)
        ]
    pairs = list(zip(olds, g.sizes(sizes), strict=True))
    if not (
        pick := choose("policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max})
    ):
        return [_Axis(g, axis, *pair) for axis, pair in zip(numbers, pairs, strict=True)]
    factor = pick(int(new) / int(old) for old, new in pairs)
    return [
        _Axis(g, a, n, int(factor * int(n) + 0.5), factor)
        for a, n in zip(numbers, olds, strict=True)
    ]


@imports("Resize", "Upsample")
def _resize(g: Builder, x: Node, *operands: Any, mode: str, **settings: Any) -> Node:
    if g.opset >= 11:
        return _resize_fully(g, x, *operands, mode=mode, **settings)
    settings |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": None}
    return _resize_fully(g, x, None, *operands, mode=mode, **settings)


def _resize_fully(
    g: Builder,
    x: Node,
    roi: Node | None = None,
    scales: Node | Sequence[float] | None = None,
    sizes: Node | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str | None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Node:
    numbers = [axis_in(x.rank, axis) for axis in axes or range(x.rank)]
    filters = {
        "nearest": None,
        "linear": (1, lambda distance: (1 - distance).call("maximum", 0)),
        "cubic": (2, partial(interpolation.cubic_weight, cubic_coeff_a)),
    }
    kind, crops = (
        choose("mode", mode, filters),
        coordinate_transformation_mode == "tf_crop_and_resize",
    )
    if kind and x.dtype not in FLOATS:
        raise Unsupported("integers are resized only with mode='nearest'")
    each = _axes(g, x, numbers, scales, sizes, keep_aspect_ratio_policy)
    outside = []
    for n, axis in reversed(list(enumerate(each))):
        if axis.new == axis.old and axis.factor in (None, 1) and not crops:
            continue
        ends = (g.slice(roi, 0, n + k * len(each), 1) for k in (0, 1) if crops and roi)
        places = axis.places(
            coordinate_transformation_mode, [g.term(g.number(y, FLOAT32)) for y in ends]
        )
        if crops:
            outside.append(axis.spread((places < 0) | (places > axis.old - 1), x))
        if kind:
            reach, weigh = kind
            x = (axis.filter if antialias else axis.mix)(x, places, reach, weigh, exclude_outside)
        else:  # Until opset 11, shrinking rounded up.
            rounding = nearest_mode or ("ceil" if (axis.factor or 1) < 1 else "floor")
            x = axis.take(x, choose("nearest_mode", rounding, _ROUNDINGS)(places)).value
    for is_outside in outside:
        x = is_outside.pick(extrapolation_value, g.term(x)).value
    return x


@imports("GridSample")
def _grid_sample(
    g: Builder, x: Node, grid: Node, mode: str, padding_mode: str, align_corners: int
) -> Node:
    modes = {
        "linear": interpolation.LINEAR,
        "nearest": interpolation.NEAREST,
        "cubic": interpolation.CUBIC,
    }
    paddings = {
        "zeros": interpolation.ZEROS,
        "border": interpolation.BORDER,
        "reflection": interpolation.REFLECTION,
    }
    if x.dtype not in FLOATS:
        raise Unsupported("only floats are sampled")
    grid = g.fitted(g.cast(grid, x.dtype), (x.shape[0], *grid.shape[1 : x.rank - 1], x.rank - 2))
    settings = (
        choose("mode", mode.removeprefix("bi"), modes),
        choose("padding", padding_mode, paddings),
    )
    return interpolation.grid_sample(g, x, grid, *settings, bool(align_corners))
