"""Moves a constant scale for each output channel, such as a batch norm's, into the weights.

    (conv(x, w) + b) * s + t   ->   conv(x, w*s) + (b*s + t)

This changes rounding, and nothing else: a scale that is zero or not finite stays where it is,
because moving it could make or hide a NaN.
"""

import math

import numpy as np

from tensmith.core.constants import Data, derive, holds, is_finite
from tensmith.core.dtypes import FLOATS, Array
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.folding import before_widening
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite


def fold_scales(graph: Graph) -> Graph:
    users, outputs, ordered = graph.users(), set(graph.outputs), graph.ordered_nodes()
    # The product takes the new weights, the last step adds the shift, and the others do nothing.
    weights: dict[Node, Data] = {}
    shifts: dict[Node, tuple[Data, list[Node]]] = {}
    absorbed: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, ops.Conv | ops.MatMul) and _has_plain_weights(node):
            run = [node]
            while run[-1] not in outputs and len(users[run[-1]]) == 1:
                (user,) = users[run[-1]]
                if not is_channel_step(user, run[-1], channel_axis(node)):
                    break
                run.append(user)
            scales = any(step.op == ops.Elementwise("multiply") for step in run)
            if scales and (folded := _combine(node, run[1:])):
                weights[node], shifts[run[-1]] = folded[0], (folded[1], run[1:-1])
                absorbed.update(run[1:-1])

    def fold(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if node in weights:
            return builder.add(node.op, operands[0], builder.constant(weights[node]))
        if node in shifts:
            shift, steps = shifts[node]
            # A step with a place in the order is not said to run later than that.
            earlier = (origin for step in steps if step not in ordered for origin in step.origins)
            builder.origins = (*earlier, *node.origins)
            return builder.apply("add", operands[0], builder.constant(shift))
        return operands[0] if node in absorbed else None

    return rewrite(graph, fold)


def _data(node: Node) -> Data:
    assert isinstance(node.op, ops.Constant)
    return node.op.data


def _has_plain_weights(product: Node) -> bool:
    weights = product.operands[1]
    is_batched = isinstance(product.op, ops.MatMul) and weights.rank > 2
    return isinstance(weights.op, ops.Constant) and weights.dtype in FLOATS and not is_batched


def channel_axis(product: Node) -> int:
    """Counted from the end, as broadcasting does."""
    return 1 - product.rank if isinstance(product.op, ops.Conv) else -1


def is_channel_step(step: Node, x: Node, axis: int) -> bool:
    """Whether `step` adds to `x`, or multiplies it by, one constant for each channel."""
    if step.op not in (ops.Elementwise("add"), ops.Elementwise("multiply")) or step.type != x.type:
        return False
    first, other = step.operands
    if first is not x or not isinstance(other.op, ops.Constant):
        return False
    return all(extent == 1 or a == axis for a, extent in enumerate(other.shape, -other.rank))


def _combine(product: Node, steps: list[Node]) -> tuple[Data, Data] | None:
    """The weights and the shift that do the work of the product and its steps."""
    weights, constants = _data(product.operands[1]), [_data(step.operands[1]) for step in steps]
    if before_widening(weights):  # They would no longer fit their 16 bits.
        return None
    multiplies, dtype = [step.op == ops.Elementwise("multiply") for step in steps], weights.dtype
    trailing = (1,) * (len(weights.shape) - 1) if isinstance(product.op, ops.Conv) else ()

    def scale_and_shift(*values: Array) -> Array:
        both = np.array([[1.0], [0.0]])
        for is_product, x in zip(multiplies, values, strict=True):
            row = x.reshape(-1)
            both = (
                both * row if is_product else np.stack(np.broadcast_arrays(both[0], both[1] + row))
            )
        return both.astype(dtype)

    count = max(math.prod(x.shape) for x in constants)
    both = derive(scale_and_shift, dtype, (2, count), *constants)
    scaled = derive(
        lambda w, x: w * x[0].reshape(-1, *trailing), dtype, weights.shape, weights, both
    )
    if not (holds(lambda x: x[0].all() and np.isfinite(x).all(), both) and is_finite(scaled)):
        return None
    shape = (count, *trailing[1:])
    return scaled, derive(lambda x: x[1].reshape(shape), dtype, shape, both)
