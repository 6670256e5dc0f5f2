"""A graph as text, one node to a line."""

import textwrap

from tensmith.graph import ops
from tensmith.graph.ir import Graph


def format_graph(graph: Graph) -> str:
    names = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    lines = [f"dimension {d.name} in {d.low}..{d.high}" for d in graph.dimensions]
    lines += [f"require {condition.slack} >= 0" for condition in graph.conditions]
    for node in graph.nodes:
        words = [f"{names[node]}: {node.type} = {node.op}", *(names[x] for x in node.operands)]
        if node.after:
            words += ["after", *(names[earlier] for earlier in node.after)]
        for origin in node.origins:
            words += filter(None, (" #", origin.op, origin.module, origin.position))
        lines.append(" ".join(words))
        for inner in node.op.graphs if isinstance(node.op, ops.Control) else ():
            lines.append(textwrap.indent(format_graph(inner), "    "))
    lines.append(" ".join(["return", *(names[output] for output in graph.outputs)]))
    return "\n".join(lines)
