"""Runs a graph in NumPy: the oracle for every later stage."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Symbol, evaluate
from tensmith.graph.ir import Graph


def interpret(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    resolve = partial(evaluate, values=bind_dimensions(graph, inputs))
    values = dict(zip(graph.inputs, inputs, strict=True))
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node not in values:
                values[node] = node.op.evaluate(resolve, *(values[x] for x in node.operands))
    return [values[output] for output in graph.outputs]


def bind_dimensions(graph: Graph, inputs: Sequence[Array]) -> dict[Symbol, int]:
    """The value that these inputs give to each dynamic dimension."""
    extents = {
        size: extent
        for node, array in zip(graph.inputs, inputs, strict=True)
        for size, extent in zip(node.shape, array.shape, strict=True)
    }
    return {dimension: extents[dimension.expr] for dimension in graph.dimensions}
