"""Tensors made from nothing, and copies."""

from typing import Any

import torch

from tensmith.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT8
from tensmith.core.symbolic import Size, maximum
from tensmith.frontends.torch.aten.table import Builder, Operand, imports
from tensmith.frontends.torch.dtypes import dtype_of
from tensmith.frontends.torch.problems import Unsupported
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


@imports("view.dtype")
def _reinterpret(g: Builder, x: Node, dtype: torch.dtype) -> Node:
    source, target = dtype_of(g.examples[0].dtype), dtype_of(dtype)
    if source.itemsize != target.itemsize or target == BOOL != source:
        raise Unsupported(f"{source} cannot be viewed as {target}")
    bits = g.cast(x, UINT8 if source == BOOL else source)
    return g.operand(x if source == target else g.add(ops.Bitcast(target), bits))
