"""Constant folding: computes now whatever does not depend on the inputs.

x @ permute(weights)   ->   x @ constant
"""

from collections.abc import Callable
from functools import partial

from tensmith.core.constants import Data, evaluate, holds
from tensmith.core.dtypes import BOOL, FLOAT8S, FLOAT32, NARROW_FLOATS, Array
from tensmith.core.symbolic import Expr
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.folding import folded
from tensmith.graph.ir import Graph, Node, Op
from tensmith.graph.rewrite import rewrite

# A result may outgrow its operands up to this many elements. Past it, computing beats storing.
_GROWTH_LIMIT = 1 << 18
_MAY_FAIL = (ops.Gather, ops.Scatter, ops.Checked)


def fold_constants(graph: Graph) -> Graph:
    return _fold(graph, lambda node: False)


def fold_all_but_narrow_weights(graph: Graph) -> Graph:
    """Leaves their widening, which a product may yet take over."""

    def widens_weights(node: Node) -> bool:
        is_fp8 = isinstance(node.op, ops.Cast) and node.operands[0].dtype in FLOAT8S
        return node.rank >= 2 and (is_fp8 or isinstance(node.op, ops.Dequantize))

    return _fold(graph, widens_weights)


def fold_packing(graph: Graph) -> Graph:
    """Leaves what would store weights wider than they are, or twice."""
    packed = {node.operands[1] for node in graph.nodes if isinstance(node.op, ops.PackedMatMul)}

    def adds_bytes(node: Node) -> bool:
        if node.op == ops.Cast(FLOAT32) and isinstance(node.operands[0].op, ops.Constant):
            return node.operands[0].dtype in NARROW_FLOATS
        return isinstance(node.op, ops.View) and node.operands[0] in packed and node not in packed

    return _fold(graph, adds_bytes)


def _fold(graph: Graph, is_spared: Callable[[Node], bool]) -> Graph:
    values: dict[Node, Data] = {}  # by node of the old graph
    stored: dict[Node, int] = {}  # how many elements of storage are behind each value
    data: set[Node] = set()  # the values that come from constants and not only from literals
    repeating: set[Node] = set()  # the views that may show an element more than once

    def fold(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        op, size = node.op, node.type.size
        if isinstance(op, ops.Input | ops.Control | ops.BindSize) or not all(
            x in values for x in node.operands
        ):
            return None
        if isinstance(size, Expr) or node.symbols or is_spared(node):
            return None
        if isinstance(op, ops.Constant):
            values[node], stored[node] = op.data, size
            data.add(node)
            return None
        given, available = (
            [values[x] for x in node.operands],
            sum(map(stored.__getitem__, node.operands)),
        )
        is_view = isinstance(op, ops.Broadcast | ops.Permute | ops.Slice | ops.Strided)
        # Padding weights up to a whole panel has to be folded however much it adds.
        allowed = available * ops.PANEL if isinstance(op, ops.Pad) else available
        if size > allowed + _GROWTH_LIMIT and not is_view:
            return None
        if isinstance(op, _MAY_FAIL) and not holds(partial(_succeeds, op), *given):
            return None  # A bad value is reported when the model is called.
        value = folded(op, *given)
        if value.dtype == BOOL:  # A mask may turn out to be a literal.
            value = Data.of(value.read())
        values[node], stored[node] = value, min(size, available) if is_view else size
        if not data.isdisjoint(node.operands):
            data.add(node)
        if isinstance(op, ops.Broadcast | ops.Strided) or (
            isinstance(op, ops.View) and node.operands[0] in repeating
        ):
            repeating.add(node)
        if isinstance(op, ops.Source) or _only_counts(node):
            return None
        core = _core(value) if node in repeating or not value.weights else value
        if (node not in data or node.dtype == BOOL) and _is_uniform(array := core.read()):
            return builder.full(value.shape, array.flat[0].item(), value.dtype)
        return builder.broadcast(builder.constant(core), value.shape)

    return rewrite(graph, fold)


def _succeeds(op: Op, *operands: Array) -> bool:
    try:
        op.evaluate(int, *operands)
    except (IndexError, TensmithError):
        return False
    return True


def _only_counts(node: Node) -> bool:
    """Kernels know the value of such an index, and need neither load it nor check it."""
    return isinstance(node.op, ops.Reshape | ops.Strided) and isinstance(
        node.operands[0].op, ops.Iota
    )


def _core(value: Data) -> Data:
    """Without the repeats of a broadcast. Strides tell nothing of the values, so none is pinned."""
    for axis, step in enumerate(next(evaluate([value])).strides):
        if step == 0 and value.shape[axis] > 1:
            value = folded(ops.Slice(axis, 0, 1), value)
    return value


def _is_uniform(array: Array) -> bool:
    """Only a mask or a literal is inlined. Weights never are, so that new ones keep the code."""
    if array.dtype in NARROW_FLOATS or not array.size:
        return False
    return bool(array.tobytes() == array.flat[0].tobytes() * array.size)
