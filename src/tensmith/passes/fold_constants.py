"""Constant folding: computes now whatever does not depend on the inputs.

x @ permute(weights)   ->   x @ constant
"""

import operator
from collections.abc import Callable

import numpy as np

from tensmith.core.dtypes import BOOL, FLOAT8S, NARROW_FLOATS, Array
from tensmith.core.symbolic import Expr, NotStatic
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite

# A result may outgrow its operands up to this many elements. Past it, computing beats storing.
_GROWTH_LIMIT = 1 << 18


def fold_constants(graph: Graph) -> Graph:
    return _fold(graph, lambda node: False)


def fold_all_but_narrow_weights(graph: Graph) -> Graph:
    """Leaves their widening, which a product may yet take over."""
    return _fold(graph, _widens_weights)


def _widens_weights(node: Node) -> bool:
    if isinstance(node.op, ops.Cast):
        return node.rank >= 2 and node.operands[0].dtype in FLOAT8S
    return node.rank >= 2 and isinstance(node.op, ops.Dequantize)


def _fold(graph: Graph, is_spared: Callable[[Node], bool]) -> Graph:
    values: dict[Node, Array] = {}  # by node of the old graph
    stored: dict[Node, int] = {}  # how many elements of storage are behind each value
    weights: set[Node] = set()  # the values that come from data and not only from literals

    def fold(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if isinstance(node.op, ops.Input | ops.Control) or not all(
            x in values for x in node.operands
        ):
            return None
        size, available = node.type.size, sum(stored[x] for x in node.operands)
        is_view = isinstance(node.op, ops.Broadcast | ops.Permute | ops.Slice | ops.Strided)
        if isinstance(size, Expr) or is_spared(node):
            return None
        # Padding weights up to a whole panel has to be folded however much it adds.
        allowed = available * ops.PANEL if isinstance(node.op, ops.Pad) else available
        if size > allowed + _GROWTH_LIMIT and not is_view and not isinstance(node.op, ops.Constant):
            return None
        try:
            with np.errstate(all="ignore"):
                value = node.op.evaluate(operator.index, *(values[x] for x in node.operands))
        except (
            NotStatic,
            IndexError,
            TensmithError,
        ):  # a bad value is reported when the model is called
            return None
        values[node], stored[node] = value, min(size, available) if is_view else size
        if isinstance(node.op, ops.Constant) or not weights.isdisjoint(node.operands):
            weights.add(node)
        if isinstance(node.op, ops.Source) or _only_counts(node):
            return None
        return _embed(builder, value, may_inline=node not in weights or node.dtype == BOOL)

    return rewrite(graph, fold)


def _only_counts(node: Node) -> bool:
    """Kernels know the value of such an index, and need neither load it nor check it."""
    return isinstance(node.op, ops.Reshape) and isinstance(node.operands[0].op, ops.Iota)


def _embed(builder: GraphBuilder, value: Array, may_inline: bool) -> Node:
    """A node for `value` that stores nothing twice.

    Weights are never inlined, so that changing them leaves the code as it is.
    """
    core = np.asarray(value[tuple(slice(1 if step == 0 else None) for step in value.strides)])
    if (
        may_inline
        and value.dtype not in NARROW_FLOATS
        and core.size
        and core.tobytes() == core.flat[0].tobytes() * core.size
    ):
        return builder.full(value.shape, core.flat[0].item(), value.dtype)
    return builder.broadcast(builder.constant(core), value.shape)
