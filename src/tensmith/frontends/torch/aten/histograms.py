"""Histograms, and the mode."""

import math
from collections.abc import Sequence
from typing import Any

from tensmith.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT8, finfo
from tensmith.core.symbolic import Size, bounds, product
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.indexing import gather, scatter
from tensmith.frontends.torch.aten.table import Builder, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.formulas import extreme
from tensmith.graph.ir import Node


def _range(g: Builder, x: Node, given: Sequence[float] | None) -> tuple[Term, Term]:
    """The outer edges, in float64: those given, or the data's."""
    if given is None:
        is_empty = g.t(x.type.size, INT64).equals(0)
        low, high = (
            is_empty.pick(empty, g.t(g.reshape(g.reduce(function, x, [0]), ()), FLOAT64))
            for empty, function in enumerate(("minimum", "maximum"))
        )
    else:
        low, high = (g.t(end, FLOAT64) for end in given)
    is_sound = (low > -math.inf) & (low <= high) & (high < math.inf)
    g.insist(is_sound.value, "the range of a histogram must be finite, and must not fall")
    return low, high


def _count(g: Builder, bins: Term, is_inside: Term, weights: Node | None) -> Node:
    """Adds the weights up by bin. A spare bin takes the elements that are in none."""
    count, places = product(g.shape), is_inside.pick(bins, product(g.shape)).value
    updates = g.operand(1) if weights is None else g.flat(weights)
    sums = scatter(g, "add", g.full([count + 1], 0, g.dtype), updates, [places])
    return g.reshape(g.slice(sums, 0, 0, count), g.shape)


@imports("histc")
def _histc(g: Builder, data: Node, bins: Size, least: float, most: float) -> Node:
    if g.dtype not in FLOATS:
        raise Unsupported("only floats are counted")
    low, high = _range(g, g.flat(data), None if least == most else (least, most))
    spacing = abs(low) * float(finfo(g.narrow or g.dtype).eps)
    margin = low.equals(high).pick(spacing.call("at_least", 1), 0)
    ends = low - margin, high + margin
    x, (low, high) = g.term(g.flat(data)), (g.stepwise(g.narrowed(end.value)) for end in ends)
    is_inside = (x >= low) & (x <= high)
    place = (g.stepwise(x.value) - low) * g.t(bins) / (high - low)
    place = (is_inside & (place > 0)).pick(place.call("at_most", g.t(bins)), 0)
    return _count(g, place.to(INT64).call("at_most", bins - 1), is_inside, None)


def _even_edges(g: Builder, x: Node, bins: Size, given: Sequence[float] | None) -> Node:
    """As `torch.linspace` spaces them: each half from its own end."""
    low, high = _range(g, x, given)
    margin = low.equals(high).pick(g.t(0.5, FLOAT64), 0)
    low, high = (low - margin).to(x.dtype), (high + margin).to(x.dtype)
    number, step = g.term(g.iota(bins + 1)), (high - low) / g.t(bins)
    rising = step.call("fma", number.to(x.dtype), low)
    falling = step.call("fma", (number - bins).to(x.dtype), high)
    return g.operand((number < (bins + 1) // 2).pick(rising, falling).value)


def _columns(g: Builder, points: Node) -> list[Node]:
    rows = g.reshape(points, (product(points.shape[:-1]), points.shape[-1]))
    return [g.flat(g.slice(rows, 1, n, 1)) for n in range(points.shape[-1])]


@imports("_histogramdd_bin_edges")
def _all_edges(g: Builder, points: Node, bins: Sequence[Size], given: Any, *_: Any) -> list[Node]:
    return [
        _even_edges(g, x, bins[n], given and given[2 * n : 2 * n + 2])
        for n, x in enumerate(_columns(g, points))
    ]


@imports("_histogramdd_from_bin_tensors")
def _histogram(
    g: Builder, points: Node, all_edges: Sequence[Node], weights: Node | None, is_density: bool
) -> Node:
    """A binary search finds each coordinate's bin. The last bin includes its right edge."""
    flat, is_inside, volumes = g.t(0, INT64), g.t(True, BOOL), g.t(1)
    for axis, (column, edges) in enumerate(zip(_columns(g, points), all_edges, strict=True)):
        x, bins, found = g.term(column), g.shape[axis], g.t(0, INT64)
        for bit in reversed(range(bounds(bins - 1)[1].bit_length())):
            further = (found + 2**bit).call("at_most", bins - 1)
            found = (g.term(g.take(edges, [further.value])) <= x).pick(further, found)
        low, high = (g.term(g.slice(edges, 0, end, 1)) for end in (0, bins))
        flat, is_inside = flat * bins + found, is_inside & (x >= low) & (x <= high)
        widths = g.apply("subtract", g.slice(edges, 0, 1, bins), g.slice(edges, 0, 0, bins))
        volumes = volumes * g.term(g.reshape(widths, (bins, *(1,) * (len(g.shape) - 1 - axis))))
    sums = _count(g, flat, is_inside, weights)
    if not is_density:
        return sums
    return g.operand(
        (g.term(sums) / g.term(g.reduce("add", sums, range(sums.rank))) / volumes).value
    )


@imports("_histogramdd_from_bin_cts")
def _by_counts(g: Builder, points: Node, bins: Sequence[Size], given: Any, *settings: Any) -> Node:
    return _histogram(g, points, _all_edges(g, points, bins, given), *settings)


@imports("histogram.bins_tensor")
def _by_edges(g: Builder, x: Node, edges: Node, *settings: Any) -> list[Node]:
    return [_histogram(g, g.reshape(x, (x.type.size, 1)), [edges], *settings), edges]


@imports("histogram.bin_ct")
def _by_count(g: Builder, x: Node, bins: Size, given: Any, *settings: Any) -> list[Node]:
    return _by_edges(g, x, _even_edges(g, g.flat(x), bins, given), *settings)


@imports("mode")
def _mode(g: Builder, x: Node, dim: int, *_: Any) -> list[Node]:
    """The least of the most frequent values, and the last place that has it."""
    rows = g.move_axis(g.with_an_axis(x), axis_of(x, dim), -1)
    last, length = rows.rank - 1, rows.shape[-1]
    if length == 0:
        raise Unsupported("nothing has no mode")
    g.insist((g.t(length, INT64) > 0).value, "nothing has no mode")
    order = g.add(ops.Order(False, length), g.cast(rows, UINT8) if x.dtype == BOOL else rows)
    ordered, position = gather(g, rows, last, order), g.term(g.positions(rows, last))
    before = g.slice(g.pad(ordered, [(1, 0)]), last, 0, length)
    starts = g.term(ordered).differs(g.term(before)).pick(position, 0)
    runs = position - g.term(g.add(ops.Scan("maximum", last), starts.value))
    best = extreme(g, "maximum", runs.value, last)[1]
    return [g.reshape(gather(g, y, last, best), g.shape) for y in (ordered, order)]
