"""Reverse-mode derivatives of the graph IR's operators, as a table.

A rule gets the gradient of a node's result, and gives that of one of its operands. The gradient of
a narrow float is held in float32.
"""

import math
from collections.abc import Callable
from typing import Any

from tensmith.core.dtypes import FLOATS, working
from tensmith.core.shapes import Shape, inverse
from tensmith.core.symbolic import product
from tensmith.core.terms import Term
from tensmith.graph import formulas, ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.convolution_gradients import gradient_of_input, gradient_of_weights
from tensmith.graph.ir import IllTyped, Node

# From the node's operator, the node, its gradient and the number of an operand.
Rule = Callable[[GraphBuilder, Any, Node, Node, int], Node]


def has_gradient(node: Node) -> bool:
    return working(node.dtype) in FLOATS


def pull_back(g: GraphBuilder, node: Node, dy: Node, number: int) -> Node:
    """The share of a node's gradient that goes to one of its operands."""
    if (rule := _RULES.get(type(node.op))) is None:
        raise _underived(node)
    return rule(g, node.op, node, dy, number)


def summed_to(g: GraphBuilder, x: Node, shape: Shape) -> Node:
    """Undoes broadcasting."""
    padded = (1,) * (x.rank - len(shape)) + shape
    return g.reshape(g.reduce("add", x, [n for n, size in enumerate(padded) if size == 1]), shape)


def _underived(node: Node) -> IllTyped:
    return IllTyped(f"{node.origins[0]} has no derivative")


def _unless_zero(dy: Term, value: Term) -> Term:
    """A branch that was not taken, or a saturated sigmoid, must not turn 0 * inf into NaN."""
    return dy.equals(0).pick(dy, value)


def _if_wins(dy: Term, x: Term, other: Term, y: Term) -> Term:
    """Equal operands share a gradient."""
    return x.equals(y).pick(other.equals(y).pick(dy * 0.5, dy), 0)


def _flat(dy: Term, *_: Term) -> Term:
    return dy.equals(dy).pick(0, dy)


_EXTREME = (lambda dy, y, a, b: _if_wins(dy, a, b, y), lambda dy, y, a, b: _if_wins(dy, b, a, y))
# For each operand, a function of the gradient, the result and the operands.
_FUNCTIONS: dict[str, tuple[Callable[..., Term], ...]] = {
    "copy": (lambda dy, y, x: dy,),
    "negate": (lambda dy, y, x: -dy,),
    "abs": (lambda dy, y, x: dy * formulas.sign(x),),
    "add": (lambda dy, y, a, b: dy,) * 2,
    "subtract": (lambda dy, y, a, b: dy, lambda dy, y, a, b: -dy),
    "multiply": (lambda dy, y, a, b: dy * b, lambda dy, y, a, b: dy * a),
    "divide": (
        lambda dy, y, a, b: _unless_zero(dy, dy / b),
        lambda dy, y, a, b: _unless_zero(dy, -dy * y / b),
    ),
    "remainder": (lambda dy, y, a, b: dy, lambda dy, y, a, b: dy * ((y - a) / b).call("round")),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), _EXTREME),
    "at_least": (
        lambda dy, y, x, bound: (x > bound).pick(dy, 0),
        lambda dy, y, x, bound: (x > bound).pick(0, dy),
    ),
    "at_most": (
        lambda dy, y, x, bound: (x < bound).pick(dy, 0),
        lambda dy, y, x, bound: (x < bound).pick(0, dy),
    ),
    "fma": (lambda dy, y, a, b, c: dy * b, lambda dy, y, a, b, c: dy * a, lambda dy, *_: dy),
    "sqrt": (lambda dy, y, x: _unless_zero(dy, dy * 0.5 / y),),
    **dict.fromkeys(("round", "floor"), (_flat,)),
    "exp": (lambda dy, y, x: _unless_zero(dy, dy * y),),
    "exp2": (lambda dy, y, x: _unless_zero(dy, dy * y * math.log(2)),),
    "log": (lambda dy, y, x: _unless_zero(dy, dy / x),),
    "log2": (lambda dy, y, x: _unless_zero(dy, dy / (x * math.log(2))),),
    "tanh": (lambda dy, y, x: dy * (1 - y * y),),
    "erf": (lambda dy, y, x: dy * (-x * x).call("exp") * (2 / math.sqrt(math.pi)),),
    "sin": (lambda dy, y, x: dy * x.call("cos"),),
    "cos": (lambda dy, y, x: -dy * x.call("sin"),),
    "atan": (lambda dy, y, x: dy / (x * x + 1),),
    "select": (_flat, lambda dy, y, c, *_: c.pick(dy, 0), lambda dy, y, c, *_: c.pick(0, dy)),
}


def _elementwise(g: GraphBuilder, op: ops.Elementwise, y: Node, dy: Node, number: int) -> Node:
    if op.function not in _FUNCTIONS:
        raise _underived(y)
    terms = (g.term(g.cast(x, working(x.dtype))) for x in (dy, y, *y.operands))
    share = _FUNCTIONS[op.function][number](*terms)
    return summed_to(g, g.broadcast(share.value, y.shape), y.operands[number].shape)


def _reduce(g: GraphBuilder, op: ops.Reduce, y: Node, dy: Node, _: int) -> Node:
    (x,) = y.operands
    if op.function == "add":
        return g.broadcast(dy, x.shape)
    if op.function != "multiply":
        return _among_extremes(g, x, y, dy, op.axes)
    # The product of the others, which a division cannot give where the element is 0.
    is_zero = g.term(x).equals(0)
    safe = is_zero.pick(1, g.term(x))
    zeros = g.term(g.reduce("add", is_zero.to(x.dtype).value, op.axes))
    others = g.term(g.reduce("multiply", safe.value, op.axes)) / safe
    return g.apply("multiply", dy, zeros.equals(is_zero.to(x.dtype)).pick(others, 0).value)


def _among_extremes(g: GraphBuilder, x: Node, y: Node, dy: Node, axes: Any) -> Node:
    wins = g.apply("equal", x, y)
    share = g.apply("divide", dy, g.reduce("add", g.cast(wins, dy.dtype), axes))
    return g.apply("select", wins, share, 0)


def _scan(g: GraphBuilder, op: ops.Scan, y: Node, dy: Node, _: int) -> Node:
    if op.function != "add":
        raise _underived(y)

    def reverse(x: Node) -> Node:
        return g.slice(x, op.axis, x.shape[op.axis] - 1, x.shape[op.axis], -1)

    return reverse(g.add(op, reverse(dy))) if y.type.size != 0 else dy


def _slice(g: GraphBuilder, op: ops.Slice, y: Node, dy: Node, _: int) -> Node:
    (x,) = y.operands
    if op.step != 1:
        return _scattered(g, op, x, dy)
    margins = op.start, x.shape[op.axis] - op.start - op.length
    return g.pad(dy, [margins, *[(0, 0)] * (x.rank - 1 - op.axis)])


def _scattered(g: GraphBuilder, view: ops.View, x: Node, dy: Node) -> Node:
    """For any view: each element's gradient is added to the one that it shows."""
    places = g.add(view, g.reshape(g.iota(x.type.size), x.shape))
    sums = g.add(ops.Scatter("add", False), g.full([x.type.size], 0, dy.dtype), dy, places)
    return g.reshape(sums, x.shape)


def _concat(g: GraphBuilder, op: ops.Concat, y: Node, dy: Node, number: int) -> Node:
    start = sum(x.shape[op.axis] for x in y.operands[:number])
    return g.slice(dy, op.axis, start, y.operands[number].shape[op.axis])


def _pad(g: GraphBuilder, op: ops.Pad, y: Node, dy: Node, number: int) -> Node:
    x = y.operands[0]
    if number:
        border = g.pad(g.full(x.shape, 0, dy.dtype), op.margins, 1)
        return summed_to(g, g.apply("multiply", dy, border), ())
    for axis, (low, _) in enumerate(op.margins):
        dy = g.slice(dy, axis, low, x.shape[axis])
    return dy


def _gather(g: GraphBuilder, op: ops.Gather, y: Node, dy: Node, _: int) -> Node:
    table, *indices = y.operands
    return g.add(ops.Scatter("add", op.wraps), g.full(table.shape, 0, dy.dtype), dy, *indices)


def _scatter(g: GraphBuilder, op: ops.Scatter, y: Node, dy: Node, number: int) -> Node:
    table, updates, *indices = y.operands

    def picked(x: Node) -> Node:
        return g.take(x, indices, op.wraps)

    if op.function == "add":
        return picked(dy) if number else dy
    if op.function == "multiply":
        raise _underived(y)
    if op.function is None:  # Of several updates of an element, only the last counts.
        serials = g.reshape(g.iota(updates.type.size), updates.shape)
        last = g.add(op, g.full(table.shape, -1, serials.dtype), serials, *indices)
        stays, wins = g.apply("less", last, 0), g.apply("equal", picked(last), serials)
    else:
        stays, wins = g.apply("equal", table, y), g.apply("equal", updates, picked(y))
        ones = (g.cast(x, dy.dtype) for x in (stays, wins))
        dy = g.apply("divide", dy, g.add(ops.Scatter("add", op.wraps), *ones, *indices))
    return g.apply("select", wins, picked(dy), 0) if number else g.apply("select", stays, dy, 0)


def _matmul(g: GraphBuilder, op: ops.MatMul, y: Node, dy: Node, number: int) -> Node:
    a, b = y.operands
    if not number:
        return summed_to(g, g.add(op, dy, g.move_axis(b, -1, -2)), a.shape)
    if b.rank == 2:  # The batch is more steps of one sum.
        rows = product(a.shape[:-1])
        a, dy = (g.reshape(x, (rows, x.shape[-1])) for x in (a, dy))
    return summed_to(g, g.add(op, g.move_axis(a, -1, -2), dy), b.shape)


def _conv(g: GraphBuilder, op: ops.Conv, y: Node, dy: Node, number: int) -> Node:
    x, weights = y.operands
    if number:
        return gradient_of_weights(g, x, dy, op.window, op.groups)
    return gradient_of_input(g, dy, weights, op.window, op.groups, (0,) * (x.rank - 2), x.shape)


def _pool(g: GraphBuilder, op: ops.Pool, y: Node, dy: Node, _: int) -> Node:
    (x,) = y.operands
    under, count = formulas.patches(g, x, op.window), x.rank - 2
    y, dy = (g.reshape(z, (*y.shape[:2], *(1,) * count, *y.shape[2:])) for z in (y, dy))
    shares = dy if op.function == "add" else _among_extremes(g, under, y, dy, range(2, 2 + count))
    assert isinstance(under.op, ops.View)
    return _scattered(g, under.op, x, g.broadcast(shares, under.shape))


_RULES: dict[type, Rule] = {
    ops.Elementwise: _elementwise,
    ops.Cast: lambda g, op, y, dy, _: g.cast(dy, working(y.operands[0].dtype)),
    ops.Checked: lambda g, op, y, dy, _: dy,
    ops.Reduce: _reduce,
    ops.Scan: _scan,
    ops.Reshape: lambda g, op, y, dy, _: g.reshape(dy, y.operands[0].shape),
    ops.Permute: lambda g, op, y, dy, _: g.permute(dy, inverse(op.axes)),
    ops.Broadcast: lambda g, op, y, dy, _: summed_to(g, dy, y.operands[0].shape),
    ops.Slice: _slice,
    ops.Strided: lambda g, op, y, dy, _: _scattered(g, op, y.operands[0], dy),
    ops.Concat: _concat,
    ops.Pad: _pad,
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    ops.MatMul: _matmul,
    ops.Conv: _conv,
    ops.Pool: _pool,
}
