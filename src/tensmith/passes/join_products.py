"""Makes one product of those that read the same rows, as attention's three do. Threads then meet
once, and not after each.

    x @ a, x @ b   ->   split(x @ concat(a, b))
"""

from collections import defaultdict
from collections.abc import Sequence

from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.folding import folded
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite


def join_products(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.GroupedMatMul) for node in graph.nodes):
        return graph
    users, ordered = graph.users(), graph.ordered_nodes()
    siblings, joined = defaultdict[Node, list[Node]](list), dict[Node, Node]()
    for node in graph.nodes:
        if isinstance(node.op, ops.GroupedMatMul) and node.op.columns % ops.PANEL == 0:
            rows, codes, *_ = node.operands
            if node not in ordered and len(users[codes]) == 1:  # Tied weights stand once.
                siblings[rows].append(node)

    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        family = siblings.get(node.operands[0], []) if node.operands else []
        if len(family) < 2 or node not in family:
            return None
        if family[0] not in joined:
            joined[family[0]] = _joined(g, operands[0], family)
        start = sum(x.shape[-1] for x in family[: family.index(node)])
        return g.slice(joined[family[0]], node.rank - 1, start, node.shape[-1])

    return rewrite(graph, rule)


def _joined(g: GraphBuilder, rows: Node, family: Sequence[Node]) -> Node:
    def constant(position: int) -> Node:
        parts = (x.operands[position].op for x in family)
        data = [op.data for op in parts if isinstance(op, ops.Constant)]
        return g.constant(folded(ops.Concat(0), *data))

    products = [x.op for x in family if isinstance(x.op, ops.GroupedMatMul)]
    op = ops.GroupedMatMul(sum(x.columns for x in products), products[0].bits)
    own, g.origins = g.origins, tuple(origin for x in family for origin in x.origins)
    result, g.origins = g.add(op, rows, *map(constant, (1, 2, 3))), own
    return result
