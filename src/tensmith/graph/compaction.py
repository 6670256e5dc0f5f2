"""Stream compaction: how many elements a mask picks, and where they are."""

from tensmith.core.dtypes import BOOL, INT32, INT64
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Size, at_most, maximum, product
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node


def _ones(g: GraphBuilder, mask: Node) -> Node:
    """As int32 where their sum fits, for twice as many of those fill a vector."""
    fits = at_most(mask.type.size, 2**31 - 1)
    return g.cast(g.cast(g.flat(mask), BOOL), INT32 if fits else INT64)


def count_of(g: GraphBuilder, mask: Node) -> Node:
    return g.cast(g.reshape(g.reduce("add", _ones(g, mask), [0]), ()), INT64)


def compacted(g: GraphBuilder, mask: Node, length: Size, fill: int) -> Node:
    """The flat positions of the first elements that are not zero, and after them `fill`."""
    ones = g.term(_ones(g, mask))
    ranks = g.term(g.add(ops.Scan("add", 0), ones.value)).to(INT64) - 1
    # What is left out goes to a spare place at the end.
    places = ((ones > 0) & (ranks < length)).pick(ranks, length).value
    start = g.full([length + 1], fill, INT64)
    spread = g.add(ops.Scatter(None, False), start, g.iota(mask.type.size), places)
    return g.slice(spread, 0, 0, length)


def coordinates(g: GraphBuilder, flat: Node, shape: Shape) -> list[Node]:
    columns = []
    for axis, extent in enumerate(shape):
        step = product(shape[axis + 1 :])
        column = flat if step == 1 else g.apply("quotient", flat, maximum(step, 1))
        columns.append(g.apply("remainder", column, maximum(extent, 1)) if axis else column)
    return columns
