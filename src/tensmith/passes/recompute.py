"""Has a backward pass compute cheap values again, in place of keeping them from the forward one.

    y = relu(x); ...; g * y + h * x   ->   y = relu(x); ...; g * relu(x) + h * x

A value is dropped if a few elementwise operators give it from what is kept in any case. So memory
only falls, and no product is repeated. No pass that shares subexpressions may follow.
"""

from collections.abc import Collection

from tensmith.core.dtypes import INTEGERS
from tensmith.core.origin import is_backward
from tensmith.core.symbolic import typical
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite

_LEAST_BYTES = 1 << 16
_MOST_OPERATORS = 16  # between a value and those that are kept
_SMALL = 16  # times smaller than a value, which makes an operand cheap to keep for it


def recompute_cheap_values(graph: Graph) -> Graph:
    late = _backward_pass(graph)
    saved = {_shown(x) for node in late for x in node.operands if x not in late}
    repeated = _choose(graph, saved) if late else set()
    if not repeated:
        return graph
    new, twins = dict[Node, Node](), dict[Node, Node]()

    def again(g: GraphBuilder, node: Node) -> Node:
        if node in late or _shown(node) not in repeated:
            return new[node]
        if node not in twins:
            twins[node] = g.add(node.op, *(again(g, x) for x in node.operands))
        return twins[node]

    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node:
        own = [again(g, x) for x in node.operands] if node in late else operands
        return new.setdefault(node, g.add(node.op, *own))

    return rewrite(graph, rule)


def _backward_pass(graph: Graph) -> set[Node]:
    late = set[Node]()
    for node in graph.nodes:
        is_first = (
            node.operands and node.origins and all(is_backward(x.module) for x in node.origins)
        )
        if is_first or not late.isdisjoint(node.operands):
            late.add(node)
    return late


def _choose(graph: Graph, saved: Collection[Node]) -> set[Node]:
    """The saved values to drop, with the nodes between those and the kept ones."""
    ordered, repeated = graph.ordered_nodes(), set[Node]()
    for node in (x for x in graph.nodes if x in saved and _bytes(x) >= _LEAST_BYTES):
        formula = [node]
        for x in formula:
            if len(formula) > _MOST_OPERATORS or x in ordered or not _is_cheap(x):
                break
            for y in map(_shown, x.operands):
                is_kept = y in saved and y not in repeated
                is_free = isinstance(y.op, ops.Source) or _SMALL * _bytes(y) <= _bytes(node)
                formula += [y] * (not is_kept and not is_free and y not in formula)
        else:
            repeated.update(formula)
    return repeated


def _is_cheap(node: Node) -> bool:
    """Integers are left out, for random bits take a hundred operators."""
    return isinstance(node.op, ops.Elementwise | ops.Cast | ops.Pad) and node.dtype not in INTEGERS


def _shown(node: Node) -> Node:
    while isinstance(node.op, ops.View):
        node = node.operands[0]
    return node


def _bytes(node: Node) -> int:
    return typical(node.type.size) * node.dtype.itemsize
