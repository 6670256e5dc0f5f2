"""Moves a constant scale for each output channel, such as a batch norm's, into the weights.

    (conv(x, w) + b) * s + t   ->   conv(x, w*s) + (b*s + t)

This changes rounding, and nothing else: a scale that is zero or not finite stays where it is,
because moving it could make or hide a NaN.
"""

import numpy as np

from tensmith.core.dtypes import FLOATS, Array
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite


def fold_scales(graph: Graph) -> Graph:
    users, outputs, ordered = graph.users(), set(graph.outputs), graph.ordered_nodes()
    # The product takes the new weights, the last step adds the shift, and the others do nothing.
    weights: dict[Node, Array] = {}
    shifts: dict[Node, tuple[Array, list[Node]]] = {}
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


def _array(node: Node) -> Array:
    assert isinstance(node.op, ops.Constant)
    return node.op.array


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


def _combine(product: Node, steps: list[Node]) -> tuple[Array, Array] | None:
    """The weights and the shift that do the work of the product and its steps."""
    scale, shift = np.ones(1), np.zeros(1)
    weights = _array(product.operands[1])
    with np.errstate(all="ignore"):
        for step in steps:
            values = _array(step.operands[1]).reshape(-1)
            if step.op == ops.Elementwise("multiply"):
                scale, shift = scale * values, shift * values
            else:
                shift = shift + values
        trailing = (1,) * (weights.ndim - 1) if isinstance(product.op, ops.Conv) else ()
        factor = scale.astype(weights.dtype).reshape(-1, *trailing)
        scaled, shift = weights * factor, shift.astype(weights.dtype)
    if not (factor.all() and np.isfinite(scaled).all() and np.isfinite(shift).all()):
        return None
    return scaled, shift.reshape(-1, *trailing[1:])
