"""Finds the sigmoid in its formula. As one function it takes half the instructions.

1 / (exp(-x) + 1)   ->   sigmoid(x)
x * sigmoid(x)      ->   silu(x)
"""

from tensmith.core.dtypes import FLOAT32
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite

_ONE = ops.Literal(1.0, FLOAT32)


def find_sigmoids(graph: Graph) -> Graph:
    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        match node.op, operands:
            case ops.Elementwise("divide"), (one, Node(ops.Elementwise("add"), (power, other))):
                exponent = _argument("exp", power)
                x = exponent and _argument("negate", exponent)
                if x and one.op == other.op == _ONE and x.shape == node.shape:
                    return g.apply("sigmoid", x)
            case ops.Elementwise("multiply"), (a, b):
                for x, gate in ((a, b), (b, a)):
                    if _argument("sigmoid", gate) is x:
                        g.origins = tuple({id(o): o for o in (*gate.origins, *g.origins)}.values())
                        return g.apply("silu", x)
        return None

    return rewrite(graph, rule)


def _argument(function: str, node: Node) -> Node | None:
    return node.operands[0] if node.op == ops.Elementwise(function) and not node.after else None
