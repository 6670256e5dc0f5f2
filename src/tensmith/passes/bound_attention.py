"""Turns a causal mask into the bounds of attention's loops.

attention(q, k, v, mask of L x L)   ->   causal attention(q, k, v)
"""

from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import FLOAT32
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.ops.products import causal_bias
from tensmith.graph.rewrite import rewrite

_FEW_KEYS = 128  # which fill so few tiles that none would be skipped


def bound_attention(graph: Graph) -> Graph:
    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if not (isinstance(node.op, ops.Attention) and node.op.masks and len(operands) == 4):
            return None
        queries, keys, values, bias = operands
        is_short = isinstance(count := keys.shape[-2], int) and count <= _FEW_KEYS
        if is_short or not is_causal_bias(bias, queries, keys):
            return None
        return g.add(replace(node.op, is_causal=True), queries, keys, values)

    return rewrite(graph, rule)


def is_causal_bias(bias: Node, queries: Node, keys: Node) -> bool:
    rows, columns = queries.shape[-2], keys.shape[-2]
    if bias.shape[-2:] != (rows, columns) or bias.type.size != rows * columns:
        return False
    match bias:
        case Node(ops.Constant(data)):
            array = data.read()
            return np.array_equal(array.reshape(array.shape[-2:]), causal_bias(*array.shape[-2:]))
        case Node(ops.Elementwise("select"), (Node(ops.Elementwise("less_equal")) as test, *arms)):
            key, query = test.operands
            return (
                [x.op for x in arms] == [ops.Literal(x, FLOAT32) for x in (0.0, -np.inf)]
                and key.op == ops.Iota(columns)
                and query.op == ops.Reshape((rows, 1))
                and query.operands[0].op == ops.Iota(rows)
            )
    return False
