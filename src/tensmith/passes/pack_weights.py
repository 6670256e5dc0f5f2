"""Gives every product its weights in panels (see `graph/ops/packed.py`).

    x @ w   ->   packed_matmul(x, permute(reshape(pad(w))))

Packing is made of ordinary operators. Constant folding evaluates them for weights, and for any
other operand they become a kernel.
"""

from tensmith.core.symbolic import ceil_divide
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite


def pack_weights(graph: Graph) -> Graph:
    return rewrite(graph, _pack)


def _pack(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
    if isinstance(node.op, ops.MatMul):
        a, b = operands
        return builder.add(ops.PackedMatMul(b.shape[-1]), a, _panels(builder, b, b.rank - 2))
    if not isinstance(node.op, ops.Conv):
        return None
    x, weights = operands
    window, groups = node.op.window, node.op.groups
    columns = weights.shape[0] // groups
    assert isinstance(columns, int)
    if groups > 1 and columns == 1 and weights.shape[1] == 1:
        taps = builder.move_axis(builder.reshape(weights, (groups, *window.size)), 0, -1)
        return builder.add(ops.DepthwiseConv(window, groups), x, _panels(builder, taps, 0))
    grouped = builder.reshape(weights, (groups, columns, *weights.shape[1:]))
    taps = builder.permute(grouped, (0, *range(3, grouped.rank), 2, 1))
    return builder.add(ops.PackedConv(window, groups, columns), x, _panels(builder, taps, 1))


def _panels(builder: GraphBuilder, x: Node, axis: int) -> Node:
    """Cuts the last axis into panels, and counts them along a new axis at `axis`."""
    count = ceil_divide(x.shape[-1], ops.PANEL)
    whole = builder.pad(x, [(0, count * ops.PANEL - x.shape[-1])])
    return builder.move_axis(builder.reshape(whole, (*x.shape[:-1], count, ops.PANEL)), -2, axis)
