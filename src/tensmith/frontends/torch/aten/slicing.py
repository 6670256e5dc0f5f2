"""Slices and selections. One that starts where the data says is a gather."""

from collections.abc import Sequence
from typing import Any

from tensmith.core.dtypes import INT64
from tensmith.core.symbolic import Size, at_most, ceil_divide, maximum, minimum
from tensmith.core.terms import Term
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.aten.table import Builder, axis_of, imports
from tensmith.graph.ir import Node

Position = Size | Node


def from_start(position: Size, extent: Size) -> Size:
    """A position that counts from the end if it is negative."""
    return position + extent * minimum(maximum(-position, 0), 1)


def slice_start(start: Size | None, extent: Size) -> Size:
    return minimum(maximum(from_start(0 if start is None else start, extent), 0), extent)


def _clamped(g: Builder, position: Position, extent: Size) -> Term:
    at = g.t(position, INT64)
    return (at < 0).pick(at + extent, at).call("maximum", 0).call("minimum", extent)


def slice_positions(g: Builder, start: Position, extent: Size, length: Size, step: int) -> Node:
    positions: Node = (g.t(g.iota(length), INT64) * step + _clamped(g, start, extent)).value
    return positions


@imports("slice.Tensor")
def _slice(
    g: Builder, x: Node, dim: int, start: Position | None, end: Position | None, step: int
) -> Node:
    axis = axis_of(x, dim)
    extent, start = x.shape[axis], 0 if start is None else start
    if internals.depends_on_data(g.examples[0].shape[axis], *g.examples[2:4]):
        span = _clamped(g, extent if end is None else end, extent) - _clamped(g, start, extent)
        most = end if isinstance(end, int) and end >= 0 else extent
        most = -start if isinstance(start, int) and start < 0 else most
        length = (span.call("maximum", 0) + (step - 1)).call("quotient", step)
        g.bind(length.value, ceil_divide(minimum(most, extent), step), axis)
    if not isinstance(start, Node):
        return g.slice(x, axis, slice_start(start, extent), g.shape[axis], step)
    if extent == 0:
        return g.full(g.shape, 0, g.dtype)
    return g.take_along(x, axis, slice_positions(g, start, extent, g.shape[axis], step))


@imports("narrow_copy")
def _narrow(g: Builder, x: Node, dim: int, start: Size, length: Size) -> Node:
    axis = axis_of(x, dim)
    return g.slice(x, axis, from_start(start, x.shape[axis]), length)


@imports("unbind_copy.int")
def _unbind(g: Builder, x: Node, dim: int) -> list[Node]:
    return [_select(g, x, dim, position) for position in range(len(g.expected))]


@imports("select.int")
def _select(g: Builder, x: Node, dim: int, position: Position) -> Node:
    axis = axis_of(x, dim)
    if isinstance(position, Node) or not (at_most(0, position) or at_most(position, -1)):
        return g.take_along(x, axis, g.operand(position, INT64), wraps=True)
    return g.reshape(g.slice(x, axis, from_start(position, x.shape[axis]), 1), g.shape)


@imports("split_with_sizes")
def _split(g: Builder, x: Node, lengths: Sequence[Any], dim: int) -> list[Node]:
    axis, parts = axis_of(x, dim), []
    for number, length in enumerate(lengths):
        if isinstance(length, Node):
            g.bind(length, x.shape[axis], axis, number)
    start: Size = 0
    for length in (kind.shape[axis] for kind in g.expected if kind):
        parts.append(g.slice(x, axis, start, length))
        start = start + length
    return parts
