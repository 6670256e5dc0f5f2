"""Assignment to a slice, which export turns into an updated copy of the whole tensor."""

from typing import Any

from tensmith.core.dtypes import INT64
from tensmith.core.shapes import replaced
from tensmith.core.symbolic import is_computed
from tensmith.frontends.torch.aten.indexing import scatter
from tensmith.frontends.torch.aten.slicing import Position, slice_positions, slice_start
from tensmith.frontends.torch.aten.table import Builder, axis_of, imports
from tensmith.graph.ir import Node


def _write_at(g: Builder, x: Node, axis: int, positions: Node, new: Node) -> Node:
    table, updates = (g.move_axis(y, axis, 0) for y in (x, new))
    return g.move_axis(scatter(g, None, table, updates, [positions], wraps=True), 0, axis)


@imports("slice_scatter")
def _write_slice(
    g: Builder, x: Node, new: Node, dim: int, start: Position | None, end: Any, step: int
) -> Node:
    axis, new, start = axis_of(x, dim), g.operand(new), 0 if start is None else start
    extent, length = x.shape[axis], new.shape[axis]
    if isinstance(start, Node) or is_computed(start) or is_computed(length):
        return _write_at(g, x, axis, slice_positions(g, start, extent, length, step), new)
    first = slice_start(start, extent)
    if step != 1 and length not in (0, 1):
        return _write_at(g, x, axis, (g.t(g.iota(length), INT64) * step + first).value, new)
    after = g.slice(x, axis, first + length, extent - first - length)
    return g.concat([g.slice(x, axis, 0, first), new, after], axis)


@imports("select_scatter")
def _write_element(g: Builder, x: Node, new: Node, dim: int, position: Position) -> Node:
    axis = axis_of(x, dim)
    new = g.operand(g.reshape(new, replaced(x.shape, axis, 1)))
    if isinstance(position, Node) or is_computed(position):
        return _write_at(g, x, axis, g.flat(g.operand(position, INT64)), new)
    return _write_slice(g, x, new, axis, position, None, 1)
