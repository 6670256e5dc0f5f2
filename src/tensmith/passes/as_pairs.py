"""Gives each complex tensor the type of its memory, which is all that kernels know.

complex64[n]               ->   float32[n, 2]
as_real(z), as_complex(x)  ->   z, x
"""

from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import PART
from tensmith.errors import CompilerBug
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.folding import folded
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite


def as_pairs(graph: Graph) -> Graph:
    """It changes the types of inputs and outputs too."""
    if not any(node.dtype in PART for node in graph.nodes):
        return graph
    return rewrite(graph, _as_pairs, keeps_types=False)


def _as_pairs(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
    if isinstance(node.op, ops.AsReal | ops.AsComplex):
        return operands[0]
    if node.dtype not in PART:
        return None
    part, shape = PART[node.dtype], (*node.shape, 2)
    match node.op:
        case ops.Input(name):
            return g.input(name, part, shape)
        case ops.Constant(data):
            return g.constant(folded(ops.AsReal(), data))
        case ops.Literal(int() | float() | complex() as value):
            return g.constant(np.array([value.real, value.imag], part))
        case ops.Reshape() | ops.Broadcast() as op:
            return g.add(replace(op, shape=shape), *operands)
        case ops.Slice() | ops.Elementwise("copy"):
            return None
    raise CompilerBug(f"{node} cannot be complex")
