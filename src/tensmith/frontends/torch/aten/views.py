"""Operators that rearrange, join or pad."""

from collections.abc import Sequence
from typing import Any

from tensmith.core.dtypes import INT64, Number
from tensmith.core.shapes import dense_strides, inverse, replaced
from tensmith.core.symbolic import Size, is_computed, maximum, product
from tensmith.frontends.torch.aten.indexing import scatter
from tensmith.frontends.torch.aten.table import Builder, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node


@imports("view", "view_copy", "_unsafe_view", "unsqueeze")
def _reshape(g: Builder, x: Node, *_: Any) -> Node:
    return g.reshape(x, g.shape)


@imports("squeeze.dim", "squeeze.dims")
def _squeeze(g: Builder, x: Node, dims: int | Sequence[int]) -> Node:
    """The tracer takes a computed extent not to be 1, and leaves no check of that."""
    for dim in [dims] if isinstance(dims, int) else dims:
        if x.rank and is_computed(extent := x.shape[dim]):
            reason = "the data makes an extent 1, which would change the rank: name the axis"
            g.insist(g.apply("not_equal", g.literal(extent, INT64), 1), reason)
    return g.reshape(x, g.shape)


@imports("expand")
def _expand(g: Builder, x: Node, *_: Any) -> Node:
    return g.broadcast(x, g.shape)


@imports("permute", "permute_copy")
def _permute(g: Builder, x: Node, dims: Sequence[int]) -> Node:
    return g.permute(x, [axis_of(x, dim) for dim in dims])


@imports("resize", "resize_as")
def _resize(g: Builder, x: Node, *_: Any) -> Node:
    """The first elements stay. Any new ones, which PyTorch leaves unset, are zero."""
    if not g.examples[0].is_contiguous():
        raise Unsupported("its result depends on how its operand lies in memory")
    count, wanted = x.type.size, product(g.shape)
    grown = g.pad(g.reshape(x, [count]), [(0, maximum(wanted - count, 0))])
    return g.reshape(g.slice(grown, 0, 0, wanted), g.shape)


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


def _strided(g: Builder, x: Node, strides: Sequence[Size], start: Size = 0) -> Node:
    return g.add(ops.Strided(g.shape, tuple(strides), start), x)


@imports("diagonal")
def _diagonal(g: Builder, x: Node, offset: int, dim: int, other_dim: int) -> Node:
    strides, axes = dense_strides(x.shape, range(x.rank)), (axis_of(x, dim), axis_of(x, other_dim))
    rest = [step for axis, step in enumerate(strides) if axis not in axes]
    down, across = (strides[axis] for axis in axes)
    start = 0 if 0 in g.shape else offset * across if offset > 0 else -offset * down
    return _strided(g, x, [*rest, down + across], start)


@imports("diagonal_scatter")
def _write_diagonal(g: Builder, x: Node, new: Node, offset: int, dim: int, other_dim: int) -> Node:
    order = [axis_of(x, dim), axis_of(x, other_dim)]
    order += [axis for axis in range(x.rank) if axis not in order]
    places = [(g.t(g.iota(new.shape[-1]), INT64) + max(n, 0)).value for n in (-offset, offset)]
    result = scatter(g, None, g.permute(x, order), g.move_axis(new, -1, 0), places)
    return g.permute(result, inverse(order))


@imports("unfold")
def _unfold(g: Builder, x: Node, dim: int, size: int, step: int) -> Node:
    strides, axis = dense_strides(x.shape, range(x.rank)), axis_of(x, dim)
    return _strided(
        g, x, [*replaced(strides, axis, strides[axis] * step), strides[axis]] if x.rank else [0]
    )


def _in_memory(g: Builder, x: Node, shape: Any, strides: Any, offset: Any) -> tuple[list[int], int]:
    """The order of the axes of `x` in PyTorch's memory, and where in it a view starts."""
    example = g.examples[0]
    numbers = [*x.shape, *shape, *strides, offset or 0, example.storage_offset()]
    if not all(isinstance(number, int) for number in numbers):
        raise Unsupported("its sizes and strides must not be dynamic")
    order = sorted(range(x.rank), key=lambda axis: -example.stride(axis))
    start = 0 if offset is None else offset - example.storage_offset()
    last = start + sum((extent - 1) * step for extent, step in zip(shape, strides, strict=True))
    is_inside = 0 in shape or (start >= 0 and last < example.numel())
    if not (is_inside and example.permute(order).is_contiguous()):
        raise Unsupported("it reaches memory that is not part of its operand")
    return order, start * (0 not in shape)


@imports("as_strided", "as_strided_copy")
def _as_strided(g: Builder, x: Node, shape: Any, strides: Any, offset: Any) -> Node:
    order, start = _in_memory(g, x, shape, strides, offset)
    return _strided(g, g.permute(x, order), strides, start)


@imports("as_strided_scatter")
def _write_strided(g: Builder, x: Node, new: Node, shape: Any, strides: Any, offset: Any) -> Node:
    order, start = _in_memory(g, x, shape, strides, offset)
    memory = g.permute(x, order)
    places = g.add(ops.Strided(tuple(shape), tuple(strides), start), g.iota(x.type.size))
    result = scatter(g, None, g.flat(memory), new, [places])
    return g.permute(g.reshape(result, memory.shape), inverse(order))
