"""Complex tensors as pairs of reals along a last axis, the way that they lie in memory."""

from tensmith.core.complex import Complex
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node


def paired(g: GraphBuilder, z: Complex) -> Node:
    """The parts broadcast against each other."""
    columns = _columns(g, z)
    return g.concat(columns, columns[0].rank - 1)


def interleave(g: GraphBuilder, z: Complex) -> Node:
    """The same, but sure to be stored."""
    return g.add(ops.Interleave(), *_columns(g, z))


def _columns(g: GraphBuilder, z: Complex) -> list[Node]:
    shape = (z.real + z.imag).value.shape
    return [g.reshape(g.broadcast(x.value, shape), (*shape, 1)) for x in z.parts]


def is_paired(node: Node) -> bool:
    return node.op == ops.Concat(node.rank - 1) and [x.shape[-1] for x in node.operands] == [1, 1]


def unpaired(g: GraphBuilder, pairs: Node) -> Complex:
    """It takes what `paired` was given, so that a chain of complex functions still fuses."""
    parts = pairs.operands
    if not is_paired(pairs) or pairs.after:
        parts = tuple(g.slice(pairs, pairs.rank - 1, number, 1) for number in range(2))
    return Complex(*(g.term(_without_last_axis(g, x)) for x in parts))


def _without_last_axis(g: GraphBuilder, x: Node) -> Node:
    is_added = isinstance(x.op, ops.Reshape) and x.operands[0].shape == x.shape[:-1]
    return x.operands[0] if is_added and not x.after else g.reshape(x, x.shape[:-1])
