"""Operators that count values, or repeat them by counts."""

from typing import Any

from tensmith.core.dtypes import INT64
from tensmith.core.symbolic import Size, product
from tensmith.frontends.torch.aten import masks
from tensmith.frontends.torch.aten.indexing import scatter
from tensmith.frontends.torch.aten.table import Builder, Operand, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.compaction import count_of
from tensmith.graph.ir import Node
from tensmith.graph.unique import order_of_rows, runs


def _histogram(g: Builder, values: Node, length: Size, weights: Node) -> Node:
    return scatter(g, "add", g.full([length], 0, weights.dtype), weights, [values])


def _total(g: Builder, function: str, x: Node) -> Node:
    return g.reshape(g.reduce(function, x, [0]), ())


def _without_negatives(g: Builder, x: Node, what: str) -> Node:
    x = g.cast(x, INT64)
    return g.checked(x, g.apply("less_equal", 0, x), f"{what} cannot be negative")


@imports("bincount")
def _bincount(g: Builder, x: Node, weights: Node | None, least: Operand) -> Node:
    x = g.cast(x, INT64)
    g.insist(g.apply("less_equal", 0, _total(g, "minimum", x)), "a value cannot be negative")
    largest = g.term(_total(g, "maximum", x)).call("minimum", 2**62)
    g.bind((largest + 1).call("maximum", g.t(least, INT64)).value, None)
    return _histogram(g, x, g.shape[0], g.operand(1 if weights is None else weights))


@imports("repeat_interleave.Tensor")
def _repeat_interleave(g: Builder, counts: Node, *_: Any) -> Node:
    """Each position, as often as its count says: the number of runs that have ended by then."""
    # Clamped, so that their sum cannot wrap around to a size that would be taken.
    counts = g.apply("minimum", _without_negatives(g, counts, "a count"), 2**31)
    g.bind(_total(g, "add", counts), None)
    length = g.shape[0]
    ends = _histogram(g, g.add(ops.Scan("add", 0), counts), length + 1, g.literal(1, INT64))
    return g.operand(g.add(ops.Scan("add", 0), g.slice(ends, 0, 0, length)))


def _unique(g: Builder, x: Node, dim: int | None, sorts: bool) -> list[Node]:
    """The distinct elements or slices, the place of each among those, and how many are at each."""
    axis = 0 if dim is None else axis_of(x, dim)
    items = g.flat(x) if dim is None else g.move_axis(g.with_an_axis(x), axis, 0)
    count = items.shape[0]
    if items.type.size == 0:
        g.bind(g.literal(0, INT64), 0, axis)
        return [g.full(kind.shape, 0, kind.dtype) for kind in g.expected if kind]
    rows = g.reshape(items, (count, product(items.shape[1:])))
    order = order_of_rows(g, rows) if sorts else g.iota(count)
    is_first, groups = runs(g, rows, order)
    g.bind(count_of(g, is_first), count, axis)
    distinct = g.shape[axis]
    values = g.take(items, [g.take(order, [masks.picked(g, is_first, distinct)])])
    inverse = scatter(g, None, g.full([count], 0, INT64), groups, [order])
    others = inverse, _histogram(g, groups, distinct, g.literal(1, INT64))
    # What was not asked for is empty, or else unused.
    return [
        g.move_axis(values, 0, axis),
        *(
            g.reshape(y, kind.shape) if y.type.size == kind.size else g.full(kind.shape, 0, INT64)
            for y, kind in zip(others, g.expected[1:], strict=False)
            if kind
        ),
    ]


@imports("_unique", "_unique2")
def _unique_elements(g: Builder, x: Node, *_: Any) -> list[Node]:
    return _unique(g, x, None, sorts=True)


@imports("unique_dim")
def _unique_slices(g: Builder, x: Node, dim: int, *_: Any) -> list[Node]:
    return _unique(g, x, dim, sorts=True)


@imports("unique_consecutive")
def _unique_runs(g: Builder, x: Node, inverse: bool, counts: bool, dim: int | None) -> list[Node]:
    if dim is not None and dim < 0:
        raise Unsupported("torch.export gives it the wrong shape: count `dim` from the first axis")
    return _unique(g, x, dim, sorts=False)
