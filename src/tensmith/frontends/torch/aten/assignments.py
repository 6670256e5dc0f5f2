"""Assignment to a slice, which export turns into an updated copy of the whole tensor."""

from typing import Any

from tensmith.core.dtypes import INT64
from tensmith.core.shapes import replaced
from tensmith.core.symbolic import Size
from tensmith.frontends.torch.aten.indexing import scatter
from tensmith.frontends.torch.aten.table import Builder, axis_of, imports
from tensmith.frontends.torch.aten.views import slice_start
from tensmith.graph.ir import Node


@imports("slice_scatter")
def _write_slice(
    g: Builder, x: Node, new: Node, dim: int, start: Size | None, end: Any, step: int
) -> Node:
    axis = axis_of(x, dim)
    extent, length = x.shape[axis], new.shape[axis]
    first, new = slice_start(start, extent), g.operand(new)
    if step != 1 and length not in (0, 1):
        places = g.t(g.iota(length), INT64) * step + first
        table, updates = (g.move_axis(y, axis, 0) for y in (x, new))
        return g.move_axis(scatter(g, None, table, updates, [places.value]), 0, axis)
    after = g.slice(x, axis, first + length, extent - first - length)
    return g.concat([g.slice(x, axis, 0, first), new, after], axis)


@imports("select_scatter")
def _write_element(g: Builder, x: Node, new: Node, dim: int, position: Size) -> Node:
    axis = axis_of(x, dim)
    return _write_slice(g, x, g.reshape(new, replaced(x.shape, axis, 1)), axis, position, None, 1)
