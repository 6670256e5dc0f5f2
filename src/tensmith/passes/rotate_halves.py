"""Recognises the heart of a rotary embedding, which then fuses like any view.

concat(-x[half:], x[:half])   ->   swap_halves(x) * [-1, ..., 1, ...]
"""

import numpy as np

from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite

_SHORTEST_HALF = 16  # A shorter one may not fill a vector.


def rotate_halves(graph: Graph) -> Graph:
    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        axis = node.rank - 1
        if node.op != ops.Concat(axis) or len(operands) != 2 or node.dtype.kind != "f":
            return None
        (negated, low), half = operands, operands[1].shape[axis]
        if negated.op != ops.Elementwise("negate") or low.op != ops.Slice(axis, 0, half):
            return None
        (high,), (x,) = negated.operands, low.operands
        is_rotation = high.op == ops.Slice(axis, half, half) and high.operands == (x,)
        if not (is_rotation and x.shape == node.shape and isinstance(half, int)):
            return None
        if half % _SHORTEST_HALF or any(y.after for y in (negated, low, high)):
            return None
        swapped = g.slice(g.reshape(x, (*x.shape[:-1], 2, half)), axis, 1, 2, -1)
        signs = g.constant(np.repeat(np.array([-1, 1], x.dtype), half))
        return g.apply("multiply", g.reshape(swapped, x.shape), signs)

    return rewrite(graph, rule)
