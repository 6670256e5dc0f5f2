"""Turns a mask into the bounds of attention's loops.

attention(q, k, v, causal mask of L x L)   ->   causal attention(q, k, v)
attention(q, k, v, any mask)               ->   attention(q, k, v, mask, first keys, stops)

The second serves sliding windows, padding and packed texts, whose masks come at run time.
"""

from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import FLOAT32, INT32
from tensmith.core.symbolic import bounds, product, typical
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.ops.products import causal_bias
from tensmith.graph.rewrite import rewrite

_FEW_KEYS = 128  # which fill so few tiles that none would be skipped


def bound_attention(graph: Graph) -> Graph:
    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if not (isinstance(node.op, ops.Attention) and len(operands) == 4):
            return None
        queries, keys, values, bias = operands
        if isinstance(count := keys.shape[-2], int) and count <= _FEW_KEYS:
            return None
        if node.op.masks and is_causal_bias(bias, queries, keys):
            return g.add(replace(node.op, is_causal=True), queries, keys, values)
        if node.op.is_causal or not _repays_bounds(bias, queries, keys):
            return None
        if bias not in visible:
            visible[bias] = _visible_keys(g, bias)
        return g.add(replace(node.op, is_bounded=True), *operands, *visible[bias])

    visible: dict[Node, tuple[Node, Node]] = {}
    return rewrite(graph, rule)


def _repays_bounds(bias: Node, queries: Node, keys: Node) -> bool:
    """Finding them is one pass over the mask, which heads must share."""
    scores = typical(product(queries.shape[:-1]) * keys.shape[-2])
    is_long = bounds(keys.shape[-2])[1] > 2 * _FEW_KEYS and queries.shape[-2] != 1
    is_shared = 0 < 2 * typical(bias.type.size) <= scores
    return is_long and is_shared and bias.shape[-1:] == keys.shape[-2:-1]


def _visible_keys(g: GraphBuilder, bias: Node) -> tuple[Node, Node]:
    count, last = bias.shape[-1], [bias.rank - 1]
    is_hidden, key = g.term(bias).equals(-np.inf), g.term(g.iota(count)).to(INT32)
    first = g.reduce("minimum", is_hidden.pick(g.term(g.literal(count, INT32)), key).value, last)
    return first, g.reduce("maximum", is_hidden.pick(0, key + 1).value, last)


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
