"""Complex tensors as pairs of reals along a last axis, the way that they lie in memory."""

from tensmith.core.complex import Complex
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node


def paired(g: GraphBuilder, z: Complex) -> Node:
    """The parts broadcast against each other."""
    shape = (z.real + z.imag).value.shape
    return g.concat(
        [g.reshape(g.broadcast(x.value, shape), (*shape, 1)) for x in z.parts], len(shape)
    )


def unpaired(g: GraphBuilder, pairs: Node) -> Complex:
    """It takes what `paired` was given, so that a chain of complex functions still fuses."""
    last = pairs.rank - 1
    parts = pairs.operands
    if pairs.op != ops.Concat(last) or pairs.after or [x.shape[last] for x in parts] != [1, 1]:
        parts = tuple(g.slice(pairs, last, number, 1) for number in range(2))
    return Complex(*(g.term(_without_last_axis(g, x)) for x in parts))


def _without_last_axis(g: GraphBuilder, x: Node) -> Node:
    is_added = isinstance(x.op, ops.Reshape) and x.operands[0].shape == x.shape[:-1]
    return x.operands[0] if is_added and not x.after else g.reshape(x, x.shape[:-1])
