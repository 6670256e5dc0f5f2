"""Operators whose result has an element or a row for each that a mask picks."""

from collections.abc import Sequence

from tensmith.core.dtypes import BOOL, INT64, UINT8
from tensmith.core.symbolic import Size, product
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node


def lone_mask(indices: Sequence[Node | None]) -> tuple[int, Node] | None:
    """The first axis that a mask indexes, and the mask, if it is the only index."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not any(index.dtype in (BOOL, UINT8) for _, index in given):
        return None
    if len(given) > 1:
        raise Unsupported("a mask cannot be combined with other index tensors")
    return given[0]


def _ones(g: Builder, mask: Node) -> Node:
    return g.cast(g.cast(g.flat(mask), BOOL), INT64)


def count_of(g: Builder, mask: Node) -> Node:
    return g.reshape(g.reduce("add", _ones(g, mask), [0]), ())


def picked(g: Builder, mask: Node, count: Size) -> Node:
    """The flat position of each element that is not zero. There must be `count` of them."""
    g.insist(
        g.apply("equal", count_of(g, mask), count),
        "the mask picks another number of elements than the operation needs",
    )
    ones, size = g.term(_ones(g, mask)), mask.type.size
    # A stream compaction. What the mask leaves out goes to a spare place at the end.
    places = (ones > 0).pick(g.term(g.add(ops.Scan("add", 0), ones.value)) - 1, size).value
    spread = g.add(ops.Scatter(None, False), g.full([size + 1], 0, INT64), g.iota(size), places)
    return g.slice(spread, 0, 0, count)


def merged_first(g: Builder, x: Node, axis: int, mask: Node) -> Node:
    """`x` with the axes that the mask covers made one, in front."""
    shape = (*x.shape[:axis], mask.type.size, *x.shape[axis + mask.rank :])
    return g.move_axis(g.reshape(x, shape), axis, 0)


def index_by_mask(g: Builder, x: Node, axis: int, mask: Node) -> Node:
    g.bind(count_of(g, mask), mask.type.size)
    rows = g.take(merged_first(g, x, axis, mask), [picked(g, mask, g.shape[axis])])
    return g.move_axis(rows, 0, axis)


@imports("nonzero")
def _nonzero(g: Builder, x: Node) -> Node:
    g.bind(count_of(g, x), x.type.size)
    count = g.shape[0]
    if 0 in g.shape:
        return g.full(g.shape, 0, INT64)
    flat, columns = g.reshape(picked(g, x, count), (count, 1)), []
    for axis, extent in enumerate(x.shape):
        step = product(x.shape[axis + 1 :])
        column = flat if step == 1 else g.apply("quotient", flat, step)
        columns.append(g.apply("remainder", column, extent) if axis else column)
    return g.concat(columns, 1)


@imports("masked_select")
def _masked_select(g: Builder, x: Node, mask: Node) -> Node:
    mask = g.broadcast(mask, g.apply("select", mask, x, x).shape)
    return index_by_mask(g, g.broadcast(x, mask.shape), 0, mask)
