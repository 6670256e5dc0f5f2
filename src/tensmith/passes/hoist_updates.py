"""Moves what follows a backward pass up to the gradients that it reads.

A stage runs where its last node stands. So a gradient that fuses with its update would otherwise
wait for the end of the pass, and keep its operands until then.
"""

from dataclasses import replace

from tensmith.core.origin import is_backward
from tensmith.core.symbolic import is_computed
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node


def hoist_updates(graph: Graph) -> Graph:
    places: dict[Node, int] = {node: number for number, node in enumerate(graph.nodes)}
    backward = (x for x in graph.nodes if x.origins and is_backward(x.origins[-1].module))
    if (end := max(map(places.__getitem__, backward), default=None)) is None:
        return graph
    first = max(map(places.__getitem__, graph.inputs), default=0)
    for node in graph.nodes[max(first, end) + 1 :]:
        if not isinstance(node.op, ops.BindSize) and not is_computed(node.type.size):
            places[node] = max([first, *(places[x] for x in (*node.operands, *node.after))])
    return replace(graph, nodes=tuple(sorted(graph.nodes, key=places.__getitem__)))
