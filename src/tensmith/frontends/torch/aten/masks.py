"""Operators whose result has an element or a row for each that a mask picks."""

from collections.abc import Sequence

from tensmith.core.dtypes import BOOL, INT64, UINT8
from tensmith.core.symbolic import Size
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.graph.compaction import compacted, coordinates, count_of
from tensmith.graph.ir import Node


def is_mask(index: Node | None) -> bool:
    return index is not None and index.dtype in (BOOL, UINT8)


def lone_mask(indices: Sequence[Node | None]) -> tuple[int, Node] | None:
    """The first axis that a mask indexes, and the mask, if it is the only index."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and is_mask(given[0][1]) else None


def picked(g: Builder, mask: Node, count: Size) -> Node:
    """The flat position of each element that is not zero. There must be `count` of them."""
    g.insist(
        g.apply("equal", count_of(g, mask), count),
        "the mask picks another number of elements than the operation needs",
    )
    return compacted(g, mask, count, 0)


def merged_first(g: Builder, x: Node, axis: int, mask: Node) -> Node:
    """`x` with the axes that the mask covers made one, in front."""
    shape = (*x.shape[:axis], mask.type.size, *x.shape[axis + mask.rank :])
    return g.move_axis(g.reshape(x, shape), axis, 0)


def index_by_mask(g: Builder, x: Node, axis: int, mask: Node) -> Node:
    g.bind(count_of(g, mask), mask.type.size, axis)
    rows = g.take(merged_first(g, x, axis, mask), [picked(g, mask, g.shape[axis])])
    return g.move_axis(rows, 0, axis)


@imports("nonzero")
def _nonzero(g: Builder, x: Node) -> Node:
    g.bind(count_of(g, x), x.type.size)
    count = g.shape[0]
    if 0 in g.shape:
        return g.full(g.shape, 0, INT64)
    return g.concat(coordinates(g, g.reshape(picked(g, x, count), (count, 1)), x.shape), 1)


@imports("nonzero_static")
def _nonzero_static(g: Builder, x: Node, length: Size, fill: int) -> Node:
    if 0 in g.shape or x.type.size == 0:
        return g.full(g.shape, fill, INT64)
    flat = g.reshape(compacted(g, x, length, -1), (length, 1))
    return g.apply(
        "select", g.apply("less", flat, 0), fill, g.concat(coordinates(g, flat, x.shape), 1)
    )


@imports("masked_select")
def _masked_select(g: Builder, x: Node, mask: Node) -> Node:
    mask = g.broadcast(mask, g.apply("select", mask, x, x).shape)
    return index_by_mask(g, g.broadcast(x, mask.shape), 0, mask)
