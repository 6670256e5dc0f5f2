"""Arithmetic, comparisons and activations. Operands broadcast as in NumPy."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

from tensmith.builder import dtypes
from tensmith.builder.checks import expect
from tensmith.builder.graphs import Tensor, alias, read, recorder
from tensmith.builder.operation import operation
from tensmith.builder.ops.operands import alike, in_place, narrowed, terms, with_gradient
from tensmith.core.dtypes import (
    BOOL,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    DType,
    working,
)
from tensmith.core.terms import Term
from tensmith.graph import formulas
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.derivatives import summed_to
from tensmith.graph.ir import Node, require

__all__ = [
    "abs", "add", "add_", "cast", "ceil", "clamp", "clip", "clip_", "cos", "detach", "detach_",
    "div", "div_", "equal", "exp", "exp_", "floor", "fmod", "gelu", "gelu_", "geluerf", "geluerf_",
    "greater", "greater_equal", "identity", "increment_mod", "increment_mod_", "io_tile_copy",
    "ipu_copy", "isfinite", "isinf", "isnan", "less", "less_equal", "log", "logical_and",
    "logical_not", "logical_or", "maximum", "minimum", "mul", "mul_", "negate", "not_equal", "pow",
    "relu", "relu_", "rename", "scaled_add", "scaled_add_", "sigmoid", "sign", "sin", "sqrt", "sub",
    "sub_", "swish", "swish_", "tanh", "where",
]  # fmt: skip


def _unary(
    name: str, formula: Callable[[Term], Term] | None = None, floats: bool = True
) -> Callable[..., Tensor]:
    def function(t: Tensor) -> Tensor:
        (x,) = terms(t, floats=floats)
        return narrowed(formula(x) if formula else x.call(name), t)

    return operation(function, name)


def _binary(name: str, formula: Callable[[Term, Term], Term]) -> Callable[..., Tensor]:
    def function(lhs: Any, rhs: Any) -> Tensor:
        return narrowed(formula(*terms(lhs, rhs)), lhs, rhs)

    return operation(function, name)


def _divisor(x: Term) -> Term:
    if x.dtype in FLOATS:
        return x
    return x.like(recorder().checked(x.value, x.differs(0).value, "integer division by zero"))


def _divide(a: Term, b: Term) -> Term:
    return a.call("divide" if a.dtype in FLOATS else "quotient", _divisor(b))


add = _binary("add", lambda a, b: a + b)
sub = _binary("sub", lambda a, b: a - b)
mul = _binary("mul", lambda a, b: a * b)
div = _binary("div", _divide)
fmod = _binary("fmod", lambda a, b: a.call("remainder", _divisor(b)))
equal = _binary("equal", Term.equals)
not_equal = _binary("not_equal", Term.differs)
less = _binary("less", lambda a, b: a < b)
less_equal = _binary("less_equal", lambda a, b: a <= b)
greater = _binary("greater", lambda a, b: a > b)
greater_equal = _binary("greater_equal", lambda a, b: a >= b)
logical_and = _binary("logical_and", lambda a, b: a.to(BOOL) & b.to(BOOL))
logical_or = _binary("logical_or", lambda a, b: a.to(BOOL) | b.to(BOOL))

logical_not = _unary("logical_not", lambda x: ~x.to(BOOL), floats=False)
isnan = _unary("isnan", lambda x: x.differs(x))
isinf = _unary("isinf", lambda x: x.call("abs").equals(math.inf))
isfinite = _unary("isfinite", lambda x: x.call("abs") < math.inf)
negate, abs = _unary("negate", floats=False), _unary("abs", floats=False)
sign = _unary("sign", formulas.sign, floats=False)
floor, ceil = _unary("floor"), _unary("ceil", formulas.ceil)
sqrt, exp, log, sin, cos, tanh = map(_unary, ("sqrt", "exp", "log", "sin", "cos", "tanh"))
relu = _unary("relu", lambda x: x.call("at_least", 0), floats=False)
sigmoid = _unary("sigmoid", formulas.sigmoid)
swish = _unary("swish", lambda x: x * formulas.sigmoid(x))
gelu = _unary("gelu", lambda x: formulas.gelu(x, by_tanh=True))
geluerf = _unary("geluerf", lambda x: formulas.gelu(x, by_tanh=False))


@operation
def pow(t: Any, e: Any) -> Tensor:
    x, exponent = terms(t, e)
    require(x.dtype != BOOL, "it takes numbers, and not bool")
    is_plain = isinstance(e, numbers.Real) and x.dtype in FLOATS
    result = formulas.plain_power(x, float(e)) if is_plain else None
    if result is not None:
        return narrowed(result, t, e)
    # The formula's special cases are constants, which would have no slope.
    power = with_gradient(formulas.power(x, exponent).value, [x.value, exponent.value], _of_power)
    return narrowed(power, t, e)


def _of_power(g: GraphBuilder, *nodes: Node) -> list[Node]:
    dy, y, x, e = map(g.term, nodes)
    of_base = e.equals(0).pick(0, dy * e * formulas.power(x, e - 1))
    of_exponent = x.equals(0).pick(0, dy * y * x.call("log"))
    pairs = zip((of_base, of_exponent), nodes[2:], strict=True)
    return [summed_to(g, share.value, operand.shape) for share, operand in pairs]


@operation
def maximum(*ts: Any) -> Tensor:
    return narrowed(functools.reduce(lambda a, b: a.call("maximum", b), terms(*ts)), *ts)


@operation
def minimum(*ts: Any) -> Tensor:
    return narrowed(functools.reduce(lambda a, b: a.call("minimum", b), terms(*ts)), *ts)


@operation
def clip(t: Tensor, min: Any = None, max: Any = None) -> Tensor:
    t = identity(t) if min is None else maximum(t, min)
    return t if max is None else minimum(t, max)


@operation
def where(condition: Tensor, lhs: Any, rhs: Any) -> Tensor:
    flag = read(condition, "the condition")
    require(flag.dtype == BOOL, "the condition must be bool")
    return Tensor(recorder().apply("select", flag, *alike(lhs, rhs)))


@operation
def scaled_add(X: Tensor, Y: Any, a: Any = 1, b: Any = 1) -> Tensor:
    """`a*X + b*Y`."""
    x, y, first, second = terms(X, Y, a, b)
    return narrowed(first * x + second * y, X)


@operation
def increment_mod(t: Tensor, increment: Any, modulus: Any) -> Tensor:
    """The sum of narrow integers does not wrap."""
    x, step, limit = terms(t, increment, modulus)
    wide = x.dtype if x.dtype in FLOATS else INT64
    rest = (x.to(wide) + step.to(wide)).call("remainder", _divisor(limit.to(wide)))
    return narrowed(rest.to(x.dtype), t)


@operation
def identity(t: Tensor) -> Tensor:
    """A copy, which a change to `t` in place does not reach."""
    return Tensor(read(t)).shaped_like(t)


@operation
def rename(t: Tensor, name: str) -> Tensor:
    return Tensor(read(t), expect(name, str, "the name")).shaped_like(t)


@operation
def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    return identity(t)


def _detached(x: Node) -> Node:
    return with_gradient(x, [], lambda *_: [])


@operation
def detach(t: Tensor) -> Tensor:
    """A copy, through which no gradient flows."""
    return Tensor(_detached(read(t))).shaped_like(t)


@operation
def detach_(t: Tensor) -> Tensor:
    return alias(t, _detached).shaped_like(t)


clamp, io_tile_copy = clip, identity


@operation
def cast(t: Tensor, data_type: Any) -> Tensor:
    """A float is rounded to the nearest, or to an integer towards zero."""
    return Tensor(convert(read(t), dtypes.unwrap(data_type))).shaped_like(t)


def convert(x: Node, kind: DType) -> Node:
    g = recorder()
    if x.dtype == kind:
        return x
    wide = g.term(g.cast(x, working(x.dtype)))
    if x.dtype == FLOAT64 and kind in (*FLOAT8S, FLOAT16):
        # On its way through float32, a number beside a tie must not become one. A tie has no more
        # than 13 significant bits, which the splitting of Veltkamp finds.
        near = wide.to(FLOAT32)
        split = near * (2.0**11 + 1)
        size, exact = near.call("abs").to(FLOAT64), wide.call("abs")
        is_tie = (split - (split - near)).equals(near) & size.differs(exact)
        wide = is_tie.pick((size < exact).pick(near * (1 + 2.0**-20), near * (1 - 2.0**-20)), near)
    result: Node = wide.to(working(kind)).to(kind).value
    return result


add_, sub_, mul_, div_, scaled_add_ = map(in_place, (add, sub, mul, div, scaled_add))
exp_, relu_, gelu_, geluerf_, swish_ = map(in_place, (exp, relu, gelu, geluerf, swish))
clip_, increment_mod_ = map(in_place, (clip, increment_mod))
