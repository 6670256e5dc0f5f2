"""Tensors made from nothing, and copies."""

from typing import Any

from tensmith.core.dtypes import FLOAT64, FLOATS, INT64
from tensmith.core.symbolic import Size, maximum
from tensmith.frontends.torch.aten.table import Builder, Operand, imports
from tensmith.graph import ops
from tensmith.graph.ir import Node


@imports("full", "full_like")
def _full(g: Builder, shape: Any, value: Operand, *_: Any) -> Node:
    return g.broadcast(g.operand(value), g.shape)


@imports("scalar_tensor", "prims::scalar_tensor")
def _scalar(g: Builder, value: Operand, *_: Any) -> Node:
    return g.operand(value)


@imports("empty.memory_format", "empty_strided", "empty_permuted", "new_empty_strided")
def _empty(g: Builder, *_: Any) -> Node:
    return g.full(g.shape, 0, g.dtype)


@imports("arange.start_step")
def _arange(g: Builder, start: Operand, end: Operand, step: Operand, *_: Any) -> Node:
    wide = FLOAT64 if g.dtype in FLOATS else INT64
    count = g.cast(g.add(ops.Iota(g.shape[0])), wide)
    distance = g.apply("multiply", count, g.operand(step, wide))
    return g.cast(g.apply("add", distance, g.operand(start, wide)), g.dtype)


@imports("linspace", "linspace.Tensor_Tensor", "linspace.Tensor_Scalar", "linspace.Scalar_Tensor")
def _linspace(g: Builder, first: Operand, last: Operand, count: Size, *_: Any) -> Node:
    """The ends are converted before anything else, and each half counts from its own end."""
    wide = g.dtype if g.dtype in FLOATS else FLOAT64
    start, end = (g.t(x).to(wide) for x in (first, last))
    position, step = g.t(g.iota(count), wide), (end - start) / maximum(count - 1, 1)
    from_end = end - step * (count - 1 - position)
    return g.operand(
        (position < maximum(count // 2, 1)).pick(start + step * position, from_end).value
    )


@imports("alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "prims::convert_element_type")
def _convert(g: Builder, x: Node, *_: Any) -> Node:
    return g.operand(x)


@imports("copy")
def _overwrite(g: Builder, old: Node, new: Operand, *_: Any) -> Node:
    source = g.operand(new)
    kept = source.shape[max(0, source.rank - old.rank) :]
    return g.broadcast(g.reshape(source, kept), g.shape)
