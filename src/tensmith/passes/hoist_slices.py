"""Moves a slice ahead of the operators that treat each of its rows by itself.

    (attention(x @ q, k, v) @ w)[:, 0]   ->   attention(x[:, 0] @ q, k, v) @ w

A classifier reads one token of its last layer, which then computes only keys and values in full.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensmith.core.shapes import Shape, replaced
from tensmith.core.symbolic import product, typical
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite

_PRODUCTS = (ops.MatMul, ops.GroupedMatMul)


def hoist_slices(graph: Graph) -> Graph:
    cuts = _cuts(graph)
    if not any(isinstance(node.op, _PRODUCTS) for node in cuts):
        return graph

    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if node not in cuts:
            return (
                operands[0] if isinstance(node.op, ops.Slice) and node.operands[0] in cuts else None
            )
        cut, op = cuts[node], node.op
        parts = [
            new if own is None or old in cuts else g.add(own, new)
            for old, new, own in zip(
                node.operands, operands, _of_operands(node, cut) or (), strict=True
            )
        ]
        if isinstance(op, ops.Reshape | ops.Broadcast):
            op = replace(op, shape=replaced(node.shape, cut.axis, cut.length))
        return g.add(op, *parts)

    return rewrite(graph, rule, keeps_types=False)


def _cuts(graph: Graph) -> dict[Node, ops.Slice]:
    """The nodes of which all readers want the same slice, and which can compute just that."""
    wanted: dict[Node, ops.Slice | None] = dict.fromkeys((*graph.outputs, *graph.ordered_nodes()))
    cuts = {}
    for node in reversed(graph.nodes):
        cut = wanted.get(node)
        if cut and (asks := _of_operands(node, cut)):
            cuts[node] = cut
        elif isinstance(node.op, ops.Slice) and _is_small(node.op, node.operands[0].shape):
            asks = [node.op]
        else:
            asks = [None] * len(node.operands)
        for operand, ask in zip(node.operands, asks, strict=True):
            wanted[operand] = ask if wanted.get(operand, ask) == ask else None
    return cuts


def _is_small(cut: ops.Slice, shape: Shape) -> bool:
    return isinstance(cut.length, int) and 0 < 2 * cut.length <= typical(shape[cut.axis])


def _of_operands(node: Node, cut: ops.Slice) -> list[ops.Slice | None] | None:
    """What a slice of the node needs of each operand. None stands for all of it."""
    axes = _operand_axes(node, cut.axis)
    return [None if n is None else replace(cut, axis=n) for n in axes] if axes else None


def _operand_axes(node: Node, axis: int) -> Sequence[int | None] | None:
    def broadcast(operands: Sequence[Node]) -> list[int | None]:
        places = ((x, axis - node.rank + x.rank) for x in operands)
        return [own if own >= 0 and x.shape[own] != 1 else None for x, own in places]

    op, operands, is_rows = node.op, node.operands, axis == node.rank - 2
    # A check may fail in the rows that nothing reads.
    if isinstance(op, (*ops.POINTWISE, ops.Broadcast)) and not isinstance(op, ops.Checked):
        axes = broadcast(operands)
        return axes if any(x is not None for x in axes) else None
    match op:
        case ops.Permute(axes=order):
            return [order[axis]]
        case ops.Reduce(axes=summed) if axis not in summed:
            return [axis]
        case ops.Pad(margins=margins) if margins[axis] == (0, 0):
            return [axis, None]
        case ops.Reshape():
            shape, before = operands[0].shape, (product(node.shape[:axis]), node.shape[axis])
            return next(
                ([n] for n, x in enumerate(shape) if (product(shape[:n]), x) == before), None
            )
        case ops.MatMul() if is_rows:
            return [operands[0].rank - 2, None]
        case ops.Attention(is_causal=False) if is_rows:
            return [axis, None, None, *broadcast(operands[3:])]
        case ops.QuantizeGroups() if axis < node.rank - 2:
            return [axis]
        case ops.GroupedMatMul() if axis < node.rank - 1:
            return [axis, None, None, None]
    return None
