"""Convolution and pooling."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensmith.core.dtypes import INT64, extremes
from tensmith.core.functions import identity
from tensmith.core.shapes import dense_strides
from tensmith.core.symbolic import Size, ceil_divide, maximum, minimum, product
from tensmith.core.terms import Term
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.indexing import scatter
from tensmith.frontends.onnx.operators.shapes import unsqueeze
from tensmith.frontends.onnx.operators.table import choose, imports
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph import formulas, ops
from tensmith.graph.formulas import per_channel
from tensmith.graph.ir import Node
from tensmith.graph.transposed import transposed_convolution

Ints = Sequence[int]
Margins = Sequence[tuple[Size, Size]]

_LARGEST = 1 << 24  # of a window's settings


@dataclass(frozen=True)
class Sliding:
    """The attributes that all of these operators share."""

    kernel_shape: Ints = ()
    strides: Ints = ()
    dilations: Ints = ()
    pads: Ints = ()
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0

    def window(self, weights: Node | None = None) -> ops.Window:
        size = tuple(map(operator.index, weights.shape[2:] if weights else self.kernel_shape))
        settings = size, *(tuple(x or (1,) * len(size)) for x in (self.strides, self.dilations))
        is_sound = all(
            len(x) == len(size) > 0 and 0 < min(x) <= max(x) < _LARGEST for x in settings
        )
        if (
            not is_sound
            or tuple(self.kernel_shape or size) != size
            or min(self.pads, default=0) < 0
        ):
            raise Unsupported("its window, strides, dilations and pads do not fit each other")
        return ops.Window(*settings)

    def given(self, count: int) -> list[tuple[int, int]]:
        pads = self.pads if self.pads and self.auto_pad != "VALID" else [0] * 2 * count
        return list(zip(pads[:count], pads[count:], strict=True))

    def halves(self, total: Size) -> tuple[Size, Size]:
        half = total // 2
        return (half, total - half) if self.auto_pad == "SAME_UPPER" else (total - half, half)

    @property
    def is_same(self) -> bool:
        kinds = {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
        return bool(choose("auto_pad", self.auto_pad, kinds))

    def margins(self, window: ops.Window, sides: Sequence[Size]) -> Margins:
        if not self.is_same:
            return self.given(len(sides))
        axes = zip(sides, window.reach, window.stride, strict=True)
        return [
            self.halves(maximum((ceil_divide(n, s) - 1) * s + reach - n, 0)) for n, reach, s in axes
        ]

    def overhanging(self, window: ops.Window, sides: Sequence[Size]) -> Margins:
        """With `ceil_mode`, a last window may overhang, if it starts before the margin.

        That holds for `VALID` too, as in ONNX Runtime.
        """
        margins = list(self.margins(window, sides))
        if self.ceil_mode and not self.is_same:
            for axis, (n, reach, step) in enumerate(
                zip(sides, window.reach, window.stride, strict=True)
            ):
                low, high = margins[axis]
                last = minimum(ceil_divide(low + n + high - reach, step), (low + n - 1) // step)
                margins[axis] = low, maximum(last * step + reach - low - n, 0)
        return margins


@imports("Conv")
def convolution(
    g: Builder, x: Node, weights: Node, bias: Node | None = None, group: int = 1, **settings: Any
) -> Node:
    sliding = Sliding(**settings)
    window = sliding.window(weights)
    x = g.fitted(x, (x.shape[0], weights.shape[1] * group, *x.shape[2:]))
    sums = g.add(ops.Conv(window, group), g.pad(x, sliding.margins(window, x.shape[2:])), weights)
    return (
        g.apply("add", sums, per_channel(g, g.fitted(bias, weights.shape[:1]), x.rank))
        if bias
        else sums
    )


@imports("ConvTranspose")
def _transposed(
    g: Builder,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **settings: Any,
) -> Node:
    sliding, count = Sliding(**settings), x.rank - 2
    window, starts, sides = sliding.window(weights), [], []
    for axis, (low, high) in enumerate(sliding.given(count)):
        extent, step = x.shape[2 + axis], window.stride[axis]
        whole = (extent - 1) * step + window.reach[axis] + (output_padding or [0] * count)[axis]
        side = whole - low - high
        if output_shape or sliding.is_same:
            side = output_shape[axis - count] if output_shape else minimum(extent * step, whole)
            low = operator.index(sliding.halves(maximum(whole - side, 0))[0])
        starts.append(low)
        sides.append(side)
    x = g.fitted(x, (x.shape[0], weights.shape[0], *x.shape[2:]))
    return transposed_convolution(g, x, weights, bias, window, group, starts, sides)


def _pooled(g: Builder, function: str, x: Node, sliding: Sliding) -> Node:
    window = sliding.window()
    padded = g.pad(x, sliding.overhanging(window, x.shape[2:]), identity(function, x.dtype))
    return g.add(ops.Pool(function, window), padded)


@imports("MaxPool")
def _max_pool(g: Builder, x: Node, storage_order: int = 0, **settings: Any) -> tuple[Node, ...]:
    sliding = Sliding(**settings)
    best = _pooled(g, "maximum", x, sliding)
    if not any(g.wanted[1:]):
        return (best,)
    window, axes = sliding.window(), range(2, x.rank)
    steps = dense_strides(x.shape, [0, 1, *(axes[::-1] if storage_order else axes)])
    numbers = g.add(ops.Strided(x.shape, steps), g.iota(x.type.size))
    margins = sliding.overhanging(window, x.shape[2:])
    by_tap = (*best.shape[:2], window.taps, *best.shape[2:])
    values, places = (
        g.term(g.reshape(formulas.patches(g, g.pad(y, margins, fill), window), by_tap))
        for y, fill in ((x, extremes(x.dtype)[0]), (numbers, -1))
    )
    peak = g.term(unsqueeze(g, best, [2]))
    is_best = ((values.equals(peak) | values.differs(values)) & (places >= 0)).to(INT64).value
    first = g.term(formulas.extreme(g, "maximum", is_best, 2)[1])
    chosen = g.term(g.positions(is_best, 2)).equals(first).pick(places, 0).value
    return best, g.reshape(g.reduce("add", chosen, [2]), best.shape)


@imports("AveragePool")
def _average_pool(g: Builder, x: Node, count_include_pad: int = 0, **settings: Any) -> Node:
    sliding = Sliding(**settings)
    window, sums, sides = sliding.window(), _pooled(g, "add", x, sliding), x.shape[2:]
    if sliding.ceil_mode and count_include_pad and max(window.dilation) > 1:
        raise Unsupported(
            "ONNX and ONNX Runtime disagree on dilations with ceil_mode and count_include_pad"
        )
    taps: Term = g.term(g.literal(1, x.dtype))
    for axis, (low, high) in enumerate(sliding.margins(window, sides)):
        if not sliding.ceil_mode and (count_include_pad or (low, high) == (0, 0)):
            taps *= window.size[axis]
            continue
        start = g.term(g.iota(sums.shape[2 + axis], 1)) * window.stride[axis] - low
        place = start + g.term(g.iota(window.size[axis])) * window.dilation[axis]
        counts = (
            (place < sides[axis] + high)
            if count_include_pad
            else (place >= 0) & (place < sides[axis])
        )
        along = g.reduce("add", counts.to(x.dtype).value, [1])
        taps *= g.term(g.reshape(along, (along.shape[0], *(1,) * (len(sides) - 1 - axis))))
    return g.apply("divide", sums, taps.value)


def _raised(g: Builder, x: Term, exponent: float) -> Any:
    plain = formulas.plain_power(x, exponent)
    return (
        formulas.power(x, g.term(g.literal(exponent, x.dtype))) if plain is None else plain
    ).value


@imports("LpPool")
def _norm_pool(g: Builder, x: Node, p: int, **settings: Any) -> Any:
    return _raised(
        g, g.term(_pooled(g, "add", _raised(g, abs(g.term(x)), p), Sliding(**settings))), 1 / p
    )


@imports("GlobalLpPool")
def _global_norm(g: Builder, x: Node, p: int) -> Any:
    return _raised(
        g, g.term(g.reduce("add", _raised(g, abs(g.term(x)), p), range(2, x.rank))), 1 / p
    )


imports("GlobalAveragePool")(lambda g, x: formulas.mean(g, x, range(2, x.rank)))
imports("GlobalMaxPool")(lambda g, x: g.reduce("maximum", x, range(2, x.rank)))


@imports("MaxUnpool")
def _unpool(g: Builder, x: Node, index: Node, shape: Node | None = None, **settings: Any) -> Node:
    sliding = Sliding(**settings)
    window = sliding.window()
    axes = zip(x.shape[2:], window.stride, window.size, sliding.given(x.rank - 2), strict=True)
    whole = (
        g.sizes(shape)
        if shape
        else [*x.shape[:2], *((n - 1) * s + k - sum(m) for n, s, k, m in axes)]
    )
    return g.reshape(scatter(g, g.full([product(whole)], 0, x.dtype), x, [index]), whole)


@imports("Col2Im")
def _fold(g: Builder, x: Node, image: Node, block: Node, **settings: Any) -> Node:
    sliding, sides = Sliding(g.ints(block), **settings), g.sizes(image)
    window, count = sliding.window(), len(sides)
    margins = sliding.given(count)
    shape = (
        x.shape[0],
        x.shape[1] // window.taps,
        *(n + sum(m) for n, m in zip(sides, margins, strict=True)),
    )
    parts = g.reshape(x, (*shape[:2], *window.size, *window.positions(shape)))
    places = [g.positions(parts, axis) for axis in range(2)]
    for axis, (step, gap) in enumerate(zip(window.stride, window.dilation, strict=True), 2):
        tap, position = (g.term(g.positions(parts, a)) for a in (axis, axis + count))
        places.append((position * step + tap * gap).value)
    sums = scatter(g, g.full(shape, 0, x.dtype), parts, places, "add")
    for axis, (low, _), side in zip(itertools.count(2), margins, sides):
        sums = g.slice(sums, axis, low, side)
    return sums
