"""Chooses the order of each tensor's axes in memory, and which views must be made real.

The graph keeps PyTorch's axes throughout. A layout changes only the strides that kernels use, so
no transposes are inserted, and a producer writes directly what its consumer wants.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tensmith.core.shapes import dense_strides, dot
from tensmith.core.symbolic import Size, Symbol, stride, typical
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node

Order: TypeAlias = tuple[int, ...]  # the axes, outermost first

_WINDOWED = (ops.PackedConv, ops.DepthwiseConv, ops.Pool)
# With fewer channels than this, as in an image, copying into channels-last costs more than it saves.
_FEW_CHANNELS = 8


@dataclass(frozen=True)
class Layouts:
    orders: Mapping[Node, Order]  # of every node, should it be stored
    stored: frozenset[Node]  # the nodes that must be


def choose_layouts(graph: Graph) -> Layouts:
    users = graph.users()
    outputs = set(graph.outputs)
    orders: dict[Node, Order] = {}
    stored = set(outputs)
    for node in graph.nodes:
        if node in outputs or isinstance(node.op, ops.Source):
            orders[node] = _row_major(node)
        else:
            orders[node] = _wanted_order(node, users[node]) or _natural_order(node, orders)
        for operand, order in _awkward_views(node, orders, stored):
            stored.add(operand)
            orders[operand] = order
    return Layouts(orders, frozenset(stored))


def _row_major(node: Node) -> Order:
    return tuple(range(node.rank))


def _channels_last(node: Node) -> Order:
    return (0, *range(2, node.rank), 1)


def _wanted_order(node: Node, users: list[Node]) -> Order | None:
    if isinstance(node.op, ops.View):
        return None
    for user in users:
        is_window_input = isinstance(user.op, _WINDOWED) and user.operands[0] is node
        if is_window_input and typical(node.shape[1]) >= _FEW_CHANNELS:
            return _channels_last(node)
    # As when attention's heads are merged: written this way, the permutation is free.
    match users:
        case [Node(op=ops.Permute(axes))] if axes[-1] == node.rank - 1:
            return axes
    return None


def _natural_order(node: Node, orders: Mapping[Node, Order]) -> Order:
    """The order in which the node is cheapest to compute. A view has the order of what it shows."""
    match node.op:
        case ops.PackedConv() | ops.DepthwiseConv():
            return _channels_last(node)
        case ops.Permute(axes):
            return tuple(axes.index(axis) for axis in orders[node.operands[0]])
        case ops.Reshape() | ops.Gather() | ops.PackedMatMul() | ops.Attention():
            return _row_major(node)
    broadcasts = isinstance(node.op, ops.Elementwise | ops.Broadcast)
    for operand in node.operands:
        is_full = operand.shape == node.shape if broadcasts else operand.rank == node.rank
        if is_full and orders[operand] != _row_major(operand):
            return orders[operand]
    return _row_major(node)


def _awkward_views(
    node: Node, orders: Mapping[Node, Order], stored: set[Node]
) -> list[tuple[Node, Order]]:
    """The operands that a product's inner loop could not step through, and the order they need."""
    if not isinstance(node.op, ops.PackedMatMul | ops.PackedConv | ops.DepthwiseConv):
        return []
    x, weights = node.operands
    x_strides, weight_strides = (_strides(operand, orders, stored) for operand in node.operands)
    awkward = []
    if isinstance(node.op, ops.PackedMatMul):
        if x_strides[-1] is None:
            awkward.append((x, _row_major(x)))
    elif None in x_strides or (isinstance(node.op, ops.DepthwiseConv) and x_strides[1] != 1):
        awkward.append((x, _channels_last(x)))
    if weight_strides[-1] != 1 or weight_strides[-2] not in (0, ops.PANEL):
        awkward.append((weights, _row_major(weights)))
    return [(x, order) for x, order in awkward if isinstance(x.op, ops.View) and x not in stored]


def _strides(node: Node, orders: Mapping[Node, Order], stored: set[Node]) -> list[Size | None]:
    """The distance between neighbours along each axis, where that is constant."""
    axes = [Symbol("axis", 0, extent - 1) for extent in node.shape]
    index = tuple(
        axis.expr if extent != 1 else 0 for axis, extent in zip(axes, node.shape, strict=True)
    )
    while isinstance(node.op, ops.View) and node not in stored:
        index, node = node.op.locate(index, node.operands[0].shape), node.operands[0]
    offset = dot(index, dense_strides(node.shape, orders[node]))
    return [stride(offset, axis) for axis in axes]
