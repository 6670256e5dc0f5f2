"""Finds the updates that can reuse their operand's buffer.

A scatter, and a loop that carries one, would otherwise copy a whole tensor to change one row.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node


def find_successors(graph: Graph) -> dict[Node, Node]:
    """For each node that nothing reads after its update, the node that is its next value."""
    uses = Counter(operand for node in graph.nodes for operand in node.operands)
    uses.update(graph.outputs)
    branches = {
        node: list(zip(*map(updated_inputs, node.op.graphs), strict=True))
        for node in graph.nodes
        if isinstance(node.op, ops.Branch)
    }
    updates = ((_updated(node, branches), node) for node in graph.nodes)
    return {old: new for old, new in updates if old and (uses[old] == 1 or _is_write(new, False))}


def overwritten_nodes(graph: Graph) -> set[Node]:
    """Those whose memory an update may change, with the parts that only they read."""
    successors, users, found = find_successors(graph), graph.users(), set[Node]()
    for node in reversed(graph.nodes):
        new = successors.get(node)
        if new and (new in found or new.op != ops.Elementwise("copy")):
            found.add(node)
        if node in found and isinstance(node.op, ops.Pad | ops.Concat):
            found.update(part for part in node.operands if len(users[part]) == 1)
    return found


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
    while _is_write(output, True) or output.op == ops.Elementwise("copy"):
        chain.append(output)
        output = output.operands[0]
    return chain if any(isinstance(node.op, ops.WriteRows) for node in chain) else []


def _is_write(node: Node, is_logged: bool) -> bool:
    return isinstance(node.op, ops.WriteRows) and node.op.is_logged == is_logged


def _updated(node: Node, branches: Mapping[Node, Sequence[tuple[int | None, ...]]]) -> Node | None:
    if (
        isinstance(node.op, ops.Scatter)
        or node.op == ops.Elementwise("copy")
        or _is_write(node, False)
    ):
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
