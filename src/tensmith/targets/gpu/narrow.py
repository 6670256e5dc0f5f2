"""Keeps 16-bit floats narrow in memory. They are widened only where a kernel computes on them.

constant            ->   float(narrow constant)    if that is exact
reshape(float(x))   ->   float(reshape(x))
"""

import numpy as np

from tensmith.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite
from tensmith.targets.gpu.calls import CALLS


def widens(node: Node) -> bool:
    return node.op == ops.Cast(FLOAT32) and node.operands[0].dtype in (FLOAT16, BFLOAT16)


def keep_narrow(graph: Graph) -> Graph:
    in_use = [x for x in (FLOAT16, BFLOAT16) if any(node.dtype == x for node in graph.nodes)]
    users = graph.users()

    def narrow(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if isinstance(node.op, ops.View) and widens(operands[0]):
            g.follow(operands[0].after)
            return g.cast(g.add(node.op, *operands[0].operands), FLOAT32)
        if not isinstance(node.op, ops.Constant) or node.dtype != FLOAT32 or not users[node]:
            return None
        if any(isinstance(user.op, (*CALLS, ops.Control)) for user in users[node]):
            return None
        for dtype in in_use:  # Folding has widened the weights.
            with np.errstate(all="ignore"):
                narrowed = node.op.data.read().astype(dtype)
            if np.array_equal(narrowed.astype(FLOAT32), node.op.data.read()):
                g.origins = users[node][0].origins
                return g.cast(g.constant(narrowed), FLOAT32)
        return None

    return rewrite(graph, narrow) if in_use else graph
