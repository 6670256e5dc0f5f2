"""Writes pairs of floats, such as complex numbers, in one pass of whole vectors.

concat(a[n, 1], b[n, 1])   ->   interleave(a, b)
"""

from tensmith.core.dtypes import FLOATS
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.pairs import is_paired
from tensmith.graph.rewrite import rewrite


def interleave_pairs(graph: Graph) -> Graph:
    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        fits = is_paired(node) and node.dtype in FLOATS
        return g.add(ops.Interleave(), *operands) if fits else None

    return rewrite(graph, rule)
