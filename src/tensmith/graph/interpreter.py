"""Runs a graph in NumPy: the oracle for every later stage."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Symbol, evaluate
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node, Resolve


def interpret(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    with np.errstate(all="ignore"):
        return _run(partial(evaluate, values=bind_dimensions(graph, inputs)), graph, inputs)


def _run(resolve: Resolve, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        operands = (values[x] for x in node.operands)
        if isinstance(node.op, ops.Control):
            values[node] = node.op.run(resolve, partial(_run, resolve), *operands)
        elif node not in values:
            values[node] = node.op.evaluate(resolve, *operands)
    return [values[output] for output in graph.outputs]


def bind_dimensions(graph: Graph, inputs: Sequence[Array]) -> dict[Symbol, int]:
    """The value that these inputs give to each dynamic dimension."""
    extents = {
        size: extent
        for node, array in zip(graph.inputs, inputs, strict=True)
        for size, extent in zip(node.shape, array.shape, strict=True)
    }
    return {dimension: extents[dimension.expr] for dimension in graph.dimensions}
