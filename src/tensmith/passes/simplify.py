"""Local rewrites that keep every value exactly, NaN, infinity and the sign of zero included.

reshape(reshape(x))            ->   reshape(x)
broadcast(a) + broadcast(b)    ->   broadcast(a + b)
select(true, a, b)             ->   a
"""

from collections.abc import Callable

from tensmith.core.dtypes import BOOL, FLOATS, NARROW_FLOATS, Number, working
from tensmith.core.symbolic import Expr
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite

Operands = tuple[Node, ...]


def simplify(graph: Graph) -> Graph:
    def first_match(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
        if isinstance(node.op, ops.Source):
            return None
        if node.type.size == 0 and node.dtype not in NARROW_FLOATS:
            return builder.full(node.shape, 0, node.dtype)
        for operand in operands:  # Rules look through these, and must not lose their edges.
            builder.follow(operand.after if isinstance(operand.op, ops.View | ops.Pad) else ())
        rule = _RULES.get(type(node.op))
        return rule(builder, node, operands) if rule else None

    return rewrite(graph, first_match)


def _unbroadcast(node: Node) -> Node:
    return node.operands[0] if isinstance(node.op, ops.Broadcast) else node


def _literal(node: Node) -> Number | None:
    op = _unbroadcast(node).op
    return op.value if isinstance(op, ops.Literal) and not isinstance(op.value, Expr) else None


def _join_reshapes(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    (x,) = operands
    if _unbroadcast(x).rank == 0:
        return builder.broadcast(_unbroadcast(x), node.shape)
    return builder.reshape(x.operands[0] if isinstance(x.op, ops.Reshape) else x, node.shape)


def _join_permutes(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    (x,) = operands
    assert isinstance(node.op, ops.Permute)
    if not isinstance(x.op, ops.Permute):
        return None
    axes = [x.op.axes[axis] for axis in node.op.axes]
    # Unless they cancel, each stays with its own operator, which an NPU has to recognise whole.
    is_joined = axes == sorted(axes) or x.origins == node.origins
    return builder.permute(x.operands[0], axes) if is_joined else None


def _join_broadcasts(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    return builder.broadcast(_unbroadcast(operands[0]), node.shape)


def _broadcast_last(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    """Computes each distinct element once."""
    cores = tuple(map(_unbroadcast, operands))
    result = _skip_function(node, cores) or builder.add(node.op, *cores)
    return builder.broadcast(result, node.shape)


def _skip_round_trip(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    (x,) = operands
    if x.op == ops.Cast(working(node.dtype)) and x.operands[0].dtype == node.dtype:
        builder.follow(x.after)
        return x.operands[0]
    return _broadcast_last(builder, node, operands)


def _skip_function(node: Node, operands: Operands) -> Node | None:
    """The operand that an elementwise function returns unchanged, if it does."""
    if not isinstance(node.op, ops.Elementwise):
        return None
    function = node.op.function
    if function == "copy":
        return operands[0]
    if function == "select" and (condition := _literal(operands[0])) is not None:
        return operands[1 if condition else 2]
    neutral: dict[str, Number] = {"multiply": 1, "divide": 1}
    if node.dtype == BOOL:
        neutral = {"and": True, "or": False}
    elif node.dtype not in FLOATS:  # -0.0 + 0.0 is 0.0
        neutral |= {"add": 0, "subtract": 0}
    if function in neutral:
        left, right = operands
        if _literal(right) == neutral[function]:
            return left
        if _literal(left) == neutral[function] and function not in ("divide", "subtract"):
            return right
    return None


def _drop_empty_parts(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    assert isinstance(node.op, ops.Concat)
    parts = [part for part in operands if part.type.size != 0]
    return builder.concat(parts, node.op.axis) if parts else None


def _join_pads(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    x, fill = operands
    assert isinstance(node.op, ops.Pad)
    if x.type.size == 0:
        return builder.broadcast(fill, node.shape)
    if isinstance(x.op, ops.Pad) and x.operands[1].op == fill.op and _literal(fill) is not None:
        pairs = zip(node.op.margins, x.op.margins, strict=True)
        builder.origins = x.origins + node.origins
        return builder.add(ops.Pad(tuple((a + c, b + d) for (a, b), (c, d) in pairs)), *x.operands)
    return None


def _drop_empty_sum(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    return builder.full(node.shape, 0, node.dtype) if operands[1].type.size == 0 else None


def _shrink_bias(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    """Attention broadcasts its bias by itself, and a bias of zero changes no weight."""
    if operands[2].type.size == 0:
        return builder.full(node.shape, 0, node.dtype)
    if isinstance(node.op, ops.Attention) and node.op.is_bounded:
        return None
    bias = [_unbroadcast(x) for x in operands[3:] if _literal(x) != 0]
    return builder.add(node.op, *operands[:3], *bias)


def _drop_empty_scatter(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    return operands[0] if operands[1].type.size == 0 else None


def _drop_passed_check(builder: GraphBuilder, node: Node, operands: Operands) -> Node | None:
    return operands[0] if _literal(operands[1]) else None


_RULES: dict[type, Callable[[GraphBuilder, Node, Operands], Node | None]] = {
    ops.Reshape: _join_reshapes,
    ops.Permute: _join_permutes,
    ops.Broadcast: _join_broadcasts,
    ops.Elementwise: _broadcast_last,
    ops.Cast: _skip_round_trip,
    ops.Concat: _drop_empty_parts,
    ops.Pad: _join_pads,
    ops.Scatter: _drop_empty_scatter,
    ops.Checked: _drop_passed_check,
    ops.MatMul: _drop_empty_sum,
    ops.Conv: _drop_empty_sum,
    ops.Attention: _shrink_bias,
}
