"""Operators that wrap or mirror a tensor at its edges. They join slices, which copy in vectors."""

from collections.abc import Sequence
from functools import partial

from tensmith.core.dtypes import INT64
from tensmith.core.shapes import replaced
from tensmith.core.symbolic import Size, at_most, maximum
from tensmith.frontends.torch.aten.table import Builder, axis_of, imports
from tensmith.graph.ir import Node


@imports("roll")
def _roll(g: Builder, x: Node, shifts: Sequence[Size], dims: Sequence[int]) -> Node:
    x = g.with_an_axis(x) if dims else g.flat(x)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        extent = x.shape[axis := axis_of(x, dim)]
        moved = shift % maximum(extent, 1)
        parts = g.slice(x, axis, extent - moved, moved), g.slice(x, axis, 0, extent - moved)
        x = g.concat(parts, axis) if moved != 0 else x
    return g.reshape(x, g.shape)


def _pad_with_edges(reflects: bool, g: Builder, x: Node, amounts: Sequence[Size]) -> Node:
    for axis, low, high in zip(
        range(x.rank - 1, -1, -1), amounts[::2], amounts[1::2], strict=False
    ):
        last = x.shape[axis] - 1
        if not (at_most(0, low) and at_most(0, high)) or at_most(last, -1):  # It crops.
            place = g.t(g.iota(g.shape[axis]), INT64) - low
            place = last - abs(last - abs(place)) if reflects else place
            x = g.take_along(x, axis, place.call("maximum", 0).call("minimum", last).value)
            continue
        before, after = (
            g.slice(x, axis, mirrored, count, -1)
            if reflects and count != 0
            else g.broadcast(g.slice(x, axis, edge, 1), replaced(x.shape, axis, count))
            for edge, mirrored, count in ((0, low, low), (last, last - 1, high))
        )
        x = g.concat([before, x, after], axis)
    return x


for _count in (1, 2, 3):
    imports(f"reflection_pad{_count}d")(partial(_pad_with_edges, True))
    imports(f"replication_pad{_count}d")(partial(_pad_with_edges, False))
