"""Reductions over runs of rows, as in bags of embeddings, and embeddings with a `max_norm`."""

import math
from typing import Any

from tensmith.core import functions
from tensmith.core.dtypes import FLOAT64, INT64
from tensmith.core.shapes import replaced
from tensmith.core.symbolic import Size
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.indexing import scatter
from tensmith.frontends.torch.aten.table import Builder, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.formulas import power
from tensmith.graph.ir import Node

_FUNCTIONS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def _leading(g: Builder, x: Node) -> list[Node]:
    return [g.positions(x, axis) for axis in range(x.rank - 1)]


def _segments(g: Builder, starts: Node, count: Size) -> Term:
    """For each of `count` rows, how many of the starts along the last axis are not after it."""
    last, starts = starts.rank - 1, g.cast(starts, INT64)
    rises = g.term(starts).equals(g.term(g.add(ops.Scan("maximum", last), starts)))
    fits = rises & (g.term(starts) >= 0) & (g.term(starts) <= count)
    safe = fits.pick(g.term(starts), 0).value
    starts = g.checked(safe, fits.value, "offsets must not fall, nor lie outside the input")
    blank = g.full((*starts.shape[:-1], count + 1), 0, INT64)
    marks = scatter(g, "add", blank, g.literal(1, INT64), [*_leading(g, starts), starts])
    return g.term(g.slice(g.add(ops.Scan("add", last), marks), last, 0, count))


def _reduce(
    g: Builder, how: str, rows: Node, segments: Term, start: float, empty: float | None
) -> Node:
    """Segments are numbered from 1. The rows of any other number are left out."""
    axis = segments.value.rank - 1
    count = g.shape[axis]
    places = [*_leading(g, segments.value), (segments > count).pick(0, segments).value]
    blank = g.full(replaced(g.shape, axis, count + 1), start, g.dtype)
    result = g.term(g.slice(scatter(g, _FUNCTIONS[how], blank, rows, places), axis, 1, count))
    if empty is None and how != "mean":
        return g.operand(result.value)
    sizes = scatter(g, "add", g.full(blank.shape[: axis + 1], 0, INT64), g.operand(1), places)
    trailing = (1,) * (rows.rank - 1 - axis)
    size = g.t(g.reshape(g.slice(sizes, axis, 1, count), (*g.shape[: axis + 1], *trailing)))
    result = result / size.call("maximum", 1) if how == "mean" else result
    return g.operand((result if empty is None else size.equals(0).pick(empty, result)).value)


@imports("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    g: Builder, table: Node, index: Node, starts: Node, *settings: Any
) -> list[Node | None]:
    _, mode, _, weights, _, padding = settings
    how, count = ("sum", "mean", "max")[mode], index.shape[0]
    is_right = (g.term(g.positions(starts, 0)) > 0) | g.term(starts).equals(0)
    starts = g.checked(starts, is_right.value, "the first offset must be 0")
    bags = g.t(index, INT64).equals(padding).pick(0, _segments(g, starts, count))
    rows = g.take(table, [index])
    if weights is not None:
        rows = g.apply("multiply", rows, g.reshape(weights, (count, 1)))
    if how == "max":  # Eager passes over a NaN, unless it is the first of its bag.
        number, blank = g.iota(count), g.full([starts.shape[0] + 1], count, INT64)
        firsts = g.take(scatter(g, "minimum", blank, number, [bags.value]), [bags.value])
        is_first, x = g.reshape(g.apply("equal", firsts, number), (count, 1)), g.term(rows)
        rows = (g.term(is_first) | x.equals(x)).pick(x, -math.inf).value
    start = functions.identity(_FUNCTIONS[how], g.dtype)
    result = _reduce(g, how, rows, bags, start, 0 if how == "max" else None)
    if how != "max" or 3 not in g.wanted:
        return [result]
    # Which row of the table each maximum came from, the first of equals, or 0 in an empty bag.
    is_peak = g.term(rows).equals(g.term(g.take(g.pad(result, [(1, 1), (0, 0)]), [bags.value])))
    places = is_peak.pick(g.t(g.iota(count, 1), INT64), count).value
    blank = g.full((result.shape[0] + 2, result.shape[1]), count, INT64)
    firsts = g.slice(scatter(g, "minimum", blank, places, [bags.value]), 0, 1, result.shape[0])
    return [result, None, None, g.take(g.pad(index, [(0, 1)]), [firsts])]


@imports("segment_reduce")
def _segment_reduce(g: Builder, x: Node, how: str, *settings: Any) -> Node:
    lengths, _, offsets, dim, is_unsafe, initial = settings
    how, axis = {"amax": "max", "amin": "min"}.get(how, how), axis_of(x, dim)
    if how not in _FUNCTIONS or (lengths if offsets is None else offsets).rank != axis + 1:
        raise Unsupported("the reduction must be known, and along the last axis of the lengths")
    if offsets is None:
        ends = g.add(ops.Scan("add", axis), g.cast(lengths, INT64))
        offsets = g.pad(ends, [(1, 0)])
        if not is_unsafe:
            total = g.reduce("add", g.cast(lengths, INT64), [axis])
            g.insist(g.apply("equal", total, x.shape[axis]), "the lengths must add up to the rows")
    start = functions.identity(_FUNCTIONS[how], g.dtype) if initial is None else initial
    empty = math.nan if how == "mean" and initial is None else None
    return _reduce(g, how, x, _segments(g, offsets, x.shape[axis]), start, empty)


@imports("embedding_renorm")
def _renormalise(g: Builder, table: Node, index: Node, limit: float, order: float) -> Node:
    """The table, with each row that is used and too long scaled down to the limit."""
    rows = g.term(g.take(table, [g.flat(index)], wraps=True))

    def along(function: str, terms: Term) -> Term:
        return g.term(g.reduce(function, terms.value, [1]))

    if math.isinf(order):
        norms = along("maximum" if order > 0 else "minimum", abs(rows))
    elif order in (0, 1):
        norms = along("add", abs(rows) if order else rows.differs(0).to(rows.dtype))
    elif order == 2:
        norms = along("add", rows * rows).call("sqrt")
    else:
        norms = power(along("add", power(abs(rows), g.t(order))), g.t(1 / order))
    norms = g.t(g.narrowed(norms.value), FLOAT64)
    scales = (norms > limit).pick(limit / (norms + 1e-7), 1).to(rows.dtype)
    return scatter(g, None, table, (rows * scales).value, [g.flat(index)], wraps=True)
