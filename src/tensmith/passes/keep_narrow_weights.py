"""Keeps the weights that a model stores in 16 bits so. Kernels widen them as they read.

    x @ widen(w)           ->   x @ w, with float32 sums
    widen(table)[i]        ->   widen(table[i])
    attention(q, widen(k), widen(v))   ->   attention(q, k, v)

Vectors, and the filters of depthwise and first layers, are too few to matter, and become float32.
"""

import math
from dataclasses import replace

from tensmith.core.constants import is_finite
from tensmith.core.dtypes import FLOAT32, NARROW_FLOATS
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.folding import before_widening
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite
from tensmith.passes.pack_weights import fills_words

_FEW_WEIGHTS = 1 << 12


def keep_narrow_weights(graph: Graph) -> Graph:
    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        op = node.op
        if isinstance(op, ops.Gather) and (table := _narrow(g, operands[0])):
            return g.cast(g.add(op, table, *operands[1:]), FLOAT32)
        if isinstance(op, ops.Attention):
            queries, *both = operands[:3]
            halves = [
                y if (y := _narrow(g, x)) and y.dtype.itemsize == 2 else _late(g, x) for x in both
            ]
            return g.add(op, _late(g, queries), *halves, *(_late(g, x) for x in operands[3:]))
        if isinstance(op, ops.MatMul | ops.Conv):
            x, weights = operands
            is_fit = isinstance(op, ops.MatMul) or fills_words(weights.shape)
            if is_fit and op.sums is None and isinstance(weights.op, ops.Constant):
                data = before_widening(weights.op.data)
                if data and is_finite(data):  # as a product's quick widening needs
                    return g.add(replace(op, sums=FLOAT32), _late(g, x), g.constant(data))
            return None
        return g.add(op, *(_late(g, x) for x in operands)) if operands else None

    has_narrow = any(
        node.dtype in NARROW_FLOATS
        or (isinstance(node.op, ops.Constant) and before_widening(node.op.data))
        for node in graph.nodes
    )
    return rewrite(graph, rule) if has_narrow else graph


def _narrow(g: GraphBuilder, x: Node) -> Node | None:
    """What `x` is the widening of."""
    if isinstance(x.op, ops.Constant):
        return g.constant(data) if (data := before_widening(x.op.data)) else None
    if x.after:
        return None
    if isinstance(x.op, ops.View):
        return g.add(x.op, inner) if (inner := _narrow(g, x.operands[0])) else None
    is_widened = x.op == ops.Cast(FLOAT32) and x.operands[0].dtype in NARROW_FLOATS
    return x.operands[0] if is_widened else None


def _late(g: GraphBuilder, x: Node) -> Node:
    """Large weights, widened at run time."""
    is_large = isinstance(x.op, ops.Constant) and math.prod(x.op.data.shape) >= _FEW_WEIGHTS
    return g.cast(narrow, FLOAT32) if is_large and x.rank > 1 and (narrow := _narrow(g, x)) else x
