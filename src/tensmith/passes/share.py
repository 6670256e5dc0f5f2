"""Eliminates common subexpressions.

exp(x) + exp(x)   ->   y = exp(x); y + y
"""

from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node, Op
from tensmith.graph.rewrite import rewrite


def share_subexpressions(graph: Graph) -> Graph:
    seen: dict[tuple[Op, tuple[Node, ...]], Node] = {}
    ordered = graph.ordered_nodes()

    def reuse(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if node in ordered:
            return None
        key = node.op, operands
        if key not in seen:
            seen[key] = builder.add(node.op, *operands)
        return seen[key]

    return rewrite(graph, reuse)
