"""Reading at positions that tensors give."""

from collections.abc import Sequence
from typing import Any

from tensmith.core.dtypes import BOOL, INT64, UINT8
from tensmith.frontend.aten.reductions import positions
from tensmith.frontend.aten.table import Builder, axis_of, imports
from tensmith.frontend.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node


def _take(g: Builder, table: Node, indices: Sequence[Node], wraps: bool) -> Node:
    result = g.add(ops.Gather(wraps), table, *(g.cast(index, INT64) for index in indices))
    if table.type.size == 0 and result.type.size != 0:
        raise Unsupported("an empty tensor has no elements to pick")
    return result


@imports("embedding")
def _embedding(g: Builder, table: Node, index: Node, *_: Any) -> Node:
    return _take(g, table, [index], wraps=False)


@imports("index_select")
def _index_select(g: Builder, x: Node, dim: int, index: Node) -> Node:
    x, index = g.reshape(x, x.shape or (1,)), g.reshape(index, [index.type.size])
    axis = axis_of(x, dim)
    taken = _take(g, g.move_axis(x, axis, 0), [index], wraps=False)
    return g.reshape(g.move_axis(taken, 0, axis), g.shape)


@imports("gather")
def _gather(g: Builder, x: Node, dim: int, index: Node, *_: Any) -> Node:
    if index.type.size == 0:
        return g.full(g.shape, 0, g.dtype)
    x, index = g.reshape(x, x.shape or (1,)), g.reshape(index, index.shape or (1,))
    indices = [index if a == axis_of(x, dim) else positions(g, index, a) for a in range(x.rank)]
    return g.reshape(_take(g, x, indices, wraps=False), g.shape)


@imports("index.Tensor", "_unsafe_index.Tensor")
def _index(g: Builder, x: Node, indices: Sequence[Node | None]) -> Node:
    """The indices' shape takes the place of their axes if those are adjacent, or else leads."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (BOOL, UINT8) for index in given.values()):
        raise Unsupported("the result's shape depends on the data")
    others = [axis for axis in range(x.rank) if axis not in given]
    taken = _take(g, g.permute(x, [*given, *others]), list(given.values()), wraps=True)
    if max(given) - min(given) >= len(given):
        return taken
    new, before = taken.rank - len(others), min(given)
    return g.permute(
        taken, [*range(new, new + before), *range(new), *range(new + before, taken.rank)]
    )
