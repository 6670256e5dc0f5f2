"""Unrolls the loops that have a fixed trip count, for targets that have no loops.

loop(3, body)   ->   body(body(body(x)))
"""

from collections.abc import Sequence

from tensmith.core.dtypes import INT64
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite
from tensmith.passes.quantised_values import known

MOST_ITERATIONS = 512


def unroll(graph: Graph) -> Graph:
    results: dict[Node, list[Node]] = {}
    loops = {node.origins for node in graph.nodes if isinstance(node.op, ops.Loop)}

    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if isinstance(node.op, ops.Result) and node.operands[0] in results:
            return results[node.operands[0]][node.op.position]
        if isinstance(op := node.op, ops.Slice) and op.step == -1 and node.origins in loops:
            rows = range(op.length) if op.length in range(MOST_ITERATIONS + 1) else ()
            parts = [g.slice(operands[0], op.axis, op.start - n, 1) for n in rows]
            return g.concat(parts, op.axis) if parts else None  # for a layer that runs backwards
        if not isinstance(node.op, ops.Loop) or node.op.limit not in range(1, MOST_ITERATIONS + 1):
            return None
        (body,), carried = node.op.graphs, node.op.carried
        if not all(known(flag) == 1 for flag in (operands[0], body.outputs[0])):
            return None
        state, fixed, iterations = list(operands[1 : 1 + carried]), operands[1 + carried :], []
        for count in range(node.op.limit):  # type: ignore[arg-type]
            _, *outputs = _inline(g, body, [g.literal(count, INT64), *state, *fixed])
            state = outputs[:carried]
            iterations.append([g.reshape(row, (1, *row.shape)) for row in outputs[carried:]])
        results[node] = [*state, *(g.concat(rows, 0) for rows in zip(*iterations, strict=True))]
        return operands[0]

    return rewrite(graph, rule)


def _inline(g: GraphBuilder, body: Graph, arguments: Sequence[Node]) -> list[Node]:
    values = dict(zip(body.inputs, arguments, strict=True))
    outer = g.after
    for node in body.nodes:
        g.follow(values[x] for x in node.after)  # An assertion lives by such an edge alone.
        operands = [values[x] for x in node.operands]
        if isinstance(node.op, ops.Gather) and operands[1:] == [
            arguments[0]
        ]:  # this iteration's row
            values[node] = g.reshape(g.slice(operands[0], 0, arguments[0].op.value, 1), node.shape)  # type: ignore[attr-defined]
        elif node not in values:
            values[node] = g.add(node.op, *operands)
        g.after = outer
    return [values[x] for x in body.outputs]
