"""Runs a graph in NumPy: the oracle for every later stage."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Symbol, evaluate
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node, Resolve

# Gives a node's value from those of its operands.
Evaluate: TypeAlias = Callable[[Node, Resolve, Sequence[Array]], Array]


def by_definition(node: Node, resolve: Resolve, operands: Sequence[Array]) -> Array:
    return node.op.evaluate(resolve, *operands)


def interpret(
    graph: Graph, inputs: Sequence[Array], compute: Evaluate = by_definition
) -> list[Array]:
    with np.errstate(all="ignore"):
        return _run(bind_dimensions(graph, inputs), compute, graph, inputs)


def _run(
    sizes: dict[Symbol, int], compute: Evaluate, graph: Graph, inputs: Sequence[Array]
) -> list[Array]:
    resolve = partial(evaluate, values=sizes)
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    last_readers = {x: node for node in graph.nodes for x in node.operands}
    for output in graph.outputs:
        last_readers.pop(output, None)
    for node in graph.nodes:
        operands = [values[x] for x in node.operands]
        if isinstance(node.op, ops.Control):
            values[node] = node.op.run(resolve, partial(_run, sizes, compute), *operands)
        elif node not in values:
            values[node] = compute(node, resolve, operands)
        if isinstance(node.op, ops.BindSize):
            sizes[node.op.size] = int(operands[0])
        for x in node.operands:
            if last_readers.get(x) is node:
                values.pop(x, None)
    return [values[output] for output in graph.outputs]


def constant_value(node: Node) -> Array | None:
    """If it is the same in every call, and does not fail. This pins the weights behind it."""
    order, seen, pending = [], set(), [(node, False)]
    while pending:
        x, is_ready = pending.pop()
        if is_ready:
            order.append(x)
        elif isinstance(x.op, ops.Input | ops.Control) or x.symbols:
            return None
        elif x not in seen:
            seen.add(x)
            pending += [(x, True), *((operand, False) for operand in x.operands)]
    try:
        return interpret(Graph(tuple(order), (), (node,)), ())[0]
    except (IndexError, TensmithError):
        return None


def bind_dimensions(graph: Graph, inputs: Sequence[Array]) -> dict[Symbol, int]:
    """The value that these inputs give to each dynamic dimension."""
    extents = {
        size: extent
        for node, array in zip(graph.inputs, inputs, strict=True)
        for size, extent in zip(node.shape, array.shape, strict=True)
    }
    return {dimension: extents[dimension.expr] for dimension in graph.dimensions}
