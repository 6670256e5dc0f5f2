"""Finds the updates that can reuse their operand's buffer.

A scatter, and a loop that carries one, would otherwise copy a whole tensor to change one row.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node


def find_successors(graph: Graph) -> dict[Node, Node]:
    """For each node that is only there to be updated, the node that is its next value."""
    uses = Counter(operand for node in graph.nodes for operand in node.operands)
    uses.update(graph.outputs)
    branches = {
        node: list(zip(*map(updated_inputs, node.op.graphs), strict=True))
        for node in graph.nodes
        if isinstance(node.op, ops.Branch)
    }
    updates = ((_updated(node, branches), node) for node in graph.nodes)
    return {old: new for old, new in updates if old and uses[old] == 1}


def updated_inputs(graph: Graph) -> list[int | None]:
    """For each output, the number of the input whose memory it may have."""
    earlier = {new: old for old, new in find_successors(graph).items()}
    numbers = []
    for node in graph.outputs:
        while node in earlier:
            node = earlier[node]
        numbers.append(graph.inputs.index(node) if node in graph.inputs else None)
    return numbers


def in_place_chain(output: Node) -> list[Node]:
    """The nodes from an update back to its input, if it is made of writes in place."""
    chain = []
    while isinstance(output.op, ops.WriteRows) or output.op == ops.Elementwise("copy"):
        chain.append(output)
        output = output.operands[0]
    return chain if any(isinstance(node.op, ops.WriteRows) for node in chain) else []


def _updated(node: Node, branches: Mapping[Node, Sequence[tuple[int | None, ...]]]) -> Node | None:
    if isinstance(node.op, ops.Scatter) or node.op == ops.Elementwise("copy"):
        return node.operands[0]
    if not isinstance(node.op, ops.Result):
        return None
    (control,), position = node.operands, node.op.position
    if isinstance(control.op, ops.Launch):
        return control.operands[control.op.program.written[position]]
    if isinstance(control.op, ops.Loop):
        return control.operands[1 + position] if position < control.op.carried else None
    first, second = branches[control][position]
    return control.operands[1 + first] if first is not None and first == second else None
