"""Checks the invariants that every pass may rely on, and so must keep."""

from collections.abc import Iterable

from tensmith.core.symbolic import Symbol
from tensmith.errors import CompilerBug
from tensmith.graph import ops
from tensmith.graph.ir import Graph, IllTyped, Node


def verify_graph(graph: Graph, outer_sizes: Iterable[Symbol] = ()) -> None:
    """A graph inside a loop or a branch shares the sizes of the outer one."""
    sizes, defined = {*outer_sizes, *graph.dimensions}, set[Node]()
    for node in graph.nodes:
        if fault := _find_fault(node, defined, sizes):
            raise CompilerBug(f"{node} {fault}")
        defined.add(node)
        if isinstance(node.op, ops.BindSize):
            sizes.add(node.op.size)
        for inner in node.op.graphs if isinstance(node.op, ops.Control) else ():
            verify_graph(inner, sizes)
    if not defined.issuperset(graph.outputs):
        raise CompilerBug("an output is not in the graph")
    if graph.inputs != tuple(node for node in graph.nodes if isinstance(node.op, ops.Input)):
        raise CompilerBug("the list of inputs does not match the nodes")
    extents = {extent for node in graph.inputs for extent in node.shape}
    if not extents.issuperset(dimension.expr for dimension in graph.dimensions):
        raise CompilerBug("no input sets one of the dimensions")


def _find_fault(node: Node, defined: set[Node], sizes: set[Symbol]) -> str | None:
    if node in defined:
        return "is listed twice"
    if not defined.issuperset(node.operands + node.after):
        return "comes before a node that it needs"
    if not node.symbols <= sizes:
        return "uses a size that is not bound"
    if not node.origins and not isinstance(node.op, ops.Source):
        return "has lost its origin"
    try:
        inferred = node.op.infer(*(operand.type for operand in node.operands))
    except IllTyped as rule:
        return f"breaks a rule: {rule}"
    return None if inferred == node.type else f"should have type {inferred}"
