"""Operators that rearrange, cut, join or pad."""

from collections.abc import Sequence
from typing import Any

from tensmith.core.dtypes import Number
from tensmith.core.shapes import replaced
from tensmith.core.symbolic import Size, at_most, maximum, minimum
from tensmith.frontend.aten.table import Builder, axis_of, imports
from tensmith.frontend.problems import Unsupported
from tensmith.graph.ir import Node


@imports("view", "_unsafe_view", "unsqueeze", "squeeze.dim", "squeeze.dims")
def _reshape(g: Builder, x: Node, *_: Any) -> Node:
    return g.reshape(x, g.shape)


@imports("expand")
def _expand(g: Builder, x: Node, *_: Any) -> Node:
    return g.broadcast(x, g.shape)


@imports("permute")
def _permute(g: Builder, x: Node, dims: Sequence[int]) -> Node:
    return g.permute(x, [axis_of(x, dim) for dim in dims])


def _from_start(position: Size, extent: Size) -> Size:
    """A position that counts from the end if it is negative."""
    if at_most(0, position):
        return position
    if at_most(position, -1):
        return position + extent
    raise Unsupported(f"the position {position} may count from either end")


def _slice_start(start: Size | None, extent: Size) -> Size:
    return minimum(maximum(_from_start(0 if start is None else start, extent), 0), extent)


@imports("slice.Tensor")
def _slice(g: Builder, x: Node, dim: int, start: Size | None, end: Any, step: int) -> Node:
    axis = axis_of(x, dim)
    return g.slice(x, axis, _slice_start(start, x.shape[axis]), g.shape[axis], step)


@imports("select.int")
def _select(g: Builder, x: Node, dim: int, position: Size) -> Node:
    axis = axis_of(x, dim)
    return g.reshape(g.slice(x, axis, _from_start(position, x.shape[axis]), 1), g.shape)


@imports("split_with_sizes")
def _split(g: Builder, x: Node, lengths: Sequence[Size], dim: int) -> list[Node]:
    parts = []
    start: Size = 0
    for length in lengths:
        parts.append(g.slice(x, axis_of(x, dim), start, length))
        start = start + length
    return parts


@imports("flip")
def _flip(g: Builder, x: Node, dims: Sequence[int]) -> Node:
    for axis in (axis_of(x, dim) for dim in dims if x.rank):
        x = g.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@imports("repeat")
def _repeat(g: Builder, x: Node, counts: Sequence[Size]) -> Node:
    shape = (1,) * (len(counts) - x.rank) + x.shape
    spaced = g.reshape(x, [n for extent in shape for n in (1, extent)])
    tiled = g.broadcast(spaced, [n for pair in zip(counts, shape, strict=True) for n in pair])
    return g.reshape(tiled, g.shape)


@imports("cat")
def _concatenate(g: Builder, tensors: Sequence[Node], dim: int) -> Node:
    parts = [g.operand(x) for x in tensors if x.rank == len(g.shape)]  # (0,) joins any shape
    return g.concat(parts, dim % len(g.shape))


@imports("constant_pad_nd")
def _pad(g: Builder, x: Node, amounts: Sequence[Size], fill: Number) -> Node:
    """A negative amount crops."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    x = g.pad(x, [(maximum(low, 0), maximum(high, 0)) for low, high in pairs], fill)
    for axis, (low, _) in enumerate(pairs, x.rank - len(pairs)):
        x = g.slice(x, axis, maximum(-low, 0), g.shape[axis])
    return x


@imports("slice_scatter")
def _write_slice(
    g: Builder, x: Node, new: Node, dim: int, start: Size | None, end: Any, step: int
) -> Node:
    axis = axis_of(x, dim)
    extent, length = x.shape[axis], new.shape[axis]
    first, new = _slice_start(start, extent), g.operand(new)
    if step != 1 and length not in (0, 1):
        raise Unsupported("writing to a slice with a step is not supported")
    after = g.slice(x, axis, first + length, extent - first - length)
    return g.concat([g.slice(x, axis, 0, first), new, after], axis)


@imports("select_scatter")
def _write_element(g: Builder, x: Node, new: Node, dim: int, position: Size) -> Node:
    axis = axis_of(x, dim)
    return _write_slice(g, x, g.reshape(new, replaced(x.shape, axis, 1)), axis, position, None, 1)
