"""Finds equal rows of a matrix: a sort makes them neighbours, and each run is then one group."""

from tensmith.core.dtypes import BOOL, INT64, UINT8
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node


def order_of_rows(g: GraphBuilder, rows: Node) -> Node:
    """A lexicographic order, by a stable sort for each column from the last."""
    count, width = rows.shape
    rows = g.cast(rows, UINT8) if rows.dtype == BOOL else rows
    if width == 1:
        return g.add(ops.Order(False, count), g.flat(rows))
    b = GraphBuilder()
    b.origins = g.origins
    turn = b.input("turn", INT64, ())
    order, table = b.input("order", INT64, (count,)), b.input("rows", rows.dtype, rows.shape)
    keys = b.take(table, [order, b.apply("subtract", width - 1, turn)])
    body = b.finish([b.literal(True, BOOL), b.take(order, [b.add(ops.Order(False, count), keys)])])
    return g.results(ops.Loop((body,), 1, width), g.literal(True, BOOL), g.iota(count), rows)[0]


def runs(g: GraphBuilder, rows: Node, order: Node) -> tuple[Node, Node]:
    """For each row in that order: whether it starts a run of equal ones, and that run's number."""
    ordered, position = g.take(rows, [order]), g.term(g.iota(rows.shape[0]))
    before = g.take(ordered, [(position - 1).call("maximum", 0).value])
    differs = g.reduce("maximum", g.apply("not_equal", ordered, before), [1])
    is_first = (g.term(g.flat(differs)) | position.equals(0)).value
    return is_first, g.apply("subtract", g.add(ops.Scan("add", 0), g.cast(is_first, INT64)), 1)
