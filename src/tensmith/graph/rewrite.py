"""The graph rewriter that every pass uses: it copies a graph, and a rule replaces nodes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tensmith.errors import CompilerBug
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node

# Gets a node of the old graph and its operands in the new one. Returns the node that takes its
# place, or None to copy it.
Rule: TypeAlias = Callable[[GraphBuilder, Node, tuple[Node, ...]], Node | None]


def rewrite(graph: Graph, rule: Rule, keeps_types: bool = True) -> Graph:
    """Applies `rule` once to each node, operands first, and drops the nodes that die.

    What a rule builds inherits the origins and the ordering edges of the node that it replaces.
    A constant or an older node cannot take on edges, so they pass to whatever comes after it.
    """
    builder = GraphBuilder()
    new: dict[Node, Node] = {}
    passed: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        builder.origins, builder.after = node.origins, ()
        builder.follow(new[earlier] for earlier in node.after)
        for earlier in (*node.operands, *node.after) if passed else ():
            builder.follow(passed.get(earlier, ()))
        operands = tuple(new[operand] for operand in node.operands)
        result = new[node] = rule(builder, node, operands) or builder.add(node.op, *operands)
        if keeps_types and result.type != node.type:
            raise CompilerBug(f"a rule replaced {node} with {result}")
        if not set(builder.after) <= set(result.after):
            passed[node] = builder.after
    for node in dict.fromkeys(graph.outputs):
        if node in passed:
            builder.origins, builder.after = node.origins, passed[node]
            new[node] = builder.apply("copy", new[node])
    outputs = [new[output] for output in graph.outputs]
    return remove_dead_code(builder.finish(outputs, graph.dimensions, graph.conditions))


def everywhere(change: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """Runs a pass on the graphs in a graph's loops and branches, and then on the graph."""

    def descend(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if not isinstance(node.op, ops.Control):
            return None
        return builder.add(node.op.with_graphs(partial(everywhere, change)), *operands)

    has_inner = any(isinstance(node.op, ops.Control) for node in graph.nodes)
    return change(rewrite(graph, descend) if has_inner else graph)


def remove_dead_code(graph: Graph) -> Graph:
    """Keeps the inputs, the bindings of sizes, and what those and the outputs need or follow."""
    live = {*graph.inputs, *graph.outputs}
    live.update(node for node in graph.nodes if isinstance(node.op, ops.BindSize))
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.operands, node.after)
    nodes = tuple(node for node in graph.nodes if node in live)
    return replace(graph, nodes=nodes)
