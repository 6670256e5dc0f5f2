"""The grouped product of a mixture of experts: each run of rows has a matrix of its own."""

from typing import Any

from tensmith.core.dtypes import INT64
from tensmith.frontends.torch.aten.table import RULES_BY_NAME, Builder, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node


@imports("_grouped_mm")
def _grouped_product(
    g: Builder, x: Node, weights: Node, ends: Node | None, bias: Node | None = None, *_: Any
) -> Node:
    """Each matrix is a weight like any other, so an expert that gets no rows is not even read."""
    if ends is None or bias is not None or (x.rank, weights.rank) != (2, 3):
        raise Unsupported("only rows in groups, by a stack of matrices, are supported")
    rows, result = x.shape[0], g.full(g.shape, 0, g.dtype)
    start = g.t(0, INT64)
    for number in range(weights.shape[0]):
        end = g.t(g.reshape(g.slice(ends, 0, number, 1), ()), INT64)
        own = (g.t(g.iota(g.size_of((end - start).value, rows)), INT64) + start).value
        matrix = g.reshape(g.slice(weights, 0, number, 1), weights.shape[1:])
        part = g.add(ops.MatMul(), g.take(x, [own]), matrix)
        result, start = g.add(ops.Scatter(None, False), result, part, own), end
    return result


RULES_BY_NAME["transformers.grouped_mm_fallback.default"] = _grouped_product
