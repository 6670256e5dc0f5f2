"""Functions of single elements, with PyTorch's promotion of types."""

import math
from functools import partial

from tensmith.core.dtypes import BOOL, FLOATS
from tensmith.frontend.aten.table import Builder, Operand, imports
from tensmith.frontend.problems import Unsupported
from tensmith.graph.ir import Node

_LARGEST_UNROLLED_POWER = 64


def _direct(function: str, g: Builder, *operands: Operand) -> Node:
    if g.dtype == BOOL:
        function = {"add": "or", "multiply": "and", "abs": "copy"}.get(function, function)
    elif g.dtype not in FLOATS and function in ("round", "floor"):
        function = "copy"
    return g.apply(function, *map(g.operand, operands))


def _logical(function: str, g: Builder, *operands: Node) -> Node:
    return g.apply(function, *(g.cast(x, BOOL) for x in operands))


def _compare(function: str, swapped: bool, g: Builder, a: Operand, b: Operand) -> Node:
    left, right = g.promoted(b, a) if swapped else g.promoted(a, b)
    if left.dtype == BOOL and function.startswith("less"):
        return g.apply("and" if function == "less" else "or", g.apply("not", left), right)
    return g.apply(function, left, right)


for _name in ("abs", "sqrt", "exp", "log", "tanh", "erf", "round", "floor", "maximum", "minimum"):
    imports(_name)(partial(_direct, _name))
imports("neg")(partial(_direct, "negate"))
imports("bitwise_not")(partial(_direct, "not"))
imports("mul.Tensor", "mul.Scalar")(partial(_direct, "multiply"))
imports("div.Tensor", "div.Scalar")(partial(_direct, "divide"))
imports("logical_not")(partial(_logical, "not"))
for _name in ("and", "or", "xor"):
    imports(f"bitwise_{_name}.Tensor", f"bitwise_{_name}.Scalar")(partial(_direct, _name))
    imports(f"logical_{_name}")(partial(_logical, _name))
for _name, _function, _swapped in (
    ("eq", "equal", False),
    ("ne", "not_equal", False),
    ("lt", "less", False),
    ("le", "less_equal", False),
    ("gt", "less", True),
    ("ge", "less_equal", True),
):
    imports(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, _function, _swapped))


def _scaled(g: Builder, x: Operand, alpha: Operand) -> Operand:
    return x if alpha == 1 else _direct("multiply", g, x, alpha)


@imports("add.Tensor", "add.Scalar")
def _add(g: Builder, a: Operand, b: Operand, alpha: Operand) -> Node:
    return _direct("add", g, a, _scaled(g, b, alpha))


@imports("sub.Tensor", "sub.Scalar")
def _subtract(g: Builder, a: Operand, b: Operand, alpha: Operand) -> Node:
    return _direct("subtract", g, a, _scaled(g, b, alpha))


@imports("where.self")
def _where(g: Builder, condition: Node, a: Operand, b: Operand) -> Node:
    return g.apply("select", g.cast(condition, BOOL), g.operand(a), g.operand(b))


@imports("clamp", "clamp.Tensor", "hardtanh")
def _clamp(g: Builder, x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = g.operand(x) if low is None else _direct("maximum", g, x, low)
    return x if high is None else _direct("minimum", g, x, high)


@imports("relu")
def _relu(g: Builder, x: Node) -> Node:
    return g.apply("maximum", x, 0)


@imports("leaky_relu")
def _leaky_relu(g: Builder, x: Node, slope: float) -> Node:
    return g.apply("select", g.apply("less", 0, x), x, g.apply("multiply", x, slope))


@imports("rrelu_with_noise_functional")
def _rrelu(g: Builder, x: Node, noise: Node, low: float, high: float, *_: object) -> list[Node]:
    """In inference, which is all that gets here."""
    return [_leaky_relu(g, x, (low + high) / 2), noise]


@imports("sigmoid")
def _sigmoid(g: Builder, x: Node) -> Node:
    return g.apply("divide", 1, g.apply("add", g.apply("exp", g.apply("negate", g.operand(x))), 1))


@imports("gelu")
def _gelu(g: Builder, x: Node, approximate: str) -> Node:
    if approximate == "tanh":
        factor = math.sqrt(2 / math.pi)
        slope = g.apply("fma", g.apply("multiply", x, x), 0.044715 * factor, factor)
        step = g.apply("tanh", g.apply("multiply", x, slope))
    else:
        step = g.apply("erf", g.apply("multiply", x, math.sqrt(0.5)))
    return g.apply("multiply", x, g.apply("fma", step, 0.5, 0.5))


@imports("expm1")
def _expm1(g: Builder, x: Node) -> Node:
    """Near zero, from tanh(x/2), which loses nothing to cancellation."""
    x = g.operand(x)
    t = g.apply("tanh", g.apply("multiply", x, 0.5))
    small = g.apply("divide", g.apply("add", t, t), g.apply("subtract", 1, t))
    large = g.apply("subtract", g.apply("exp", x), 1)
    return g.apply("select", g.apply("less", g.apply("abs", x), 0.5), small, large)


@imports("log1p")
def _log1p(g: Builder, x: Node) -> Node:
    """The quotient makes up for what the addition rounded away."""
    x = g.operand(x)
    whole = g.apply("add", x, 1)
    kept = g.apply("subtract", whole, 1)
    correction = g.apply("select", g.apply("equal", kept, x), 1, g.apply("divide", x, kept))
    result = g.apply("multiply", g.apply("log", whole), correction)
    return g.apply("select", g.apply("equal", whole, 1), x, result)


@imports("reciprocal")
def _reciprocal(g: Builder, x: Node) -> Node:
    return g.apply("divide", 1, g.operand(x))


@imports("rsqrt")
def _rsqrt(g: Builder, x: Node) -> Node:
    return g.apply("divide", 1, g.apply("sqrt", g.operand(x)))


@imports("ceil")
def _ceil(g: Builder, x: Node) -> Node:
    if x.dtype not in FLOATS:
        return x
    return g.apply("negate", g.apply("floor", g.apply("negate", x)))


@imports("trunc")
def _trunc(g: Builder, x: Node) -> Node:
    return g.apply("select", g.apply("less", x, 0), _ceil(g, x), _direct("floor", g, x))


@imports("sign")
def _sign(g: Builder, x: Node) -> Node:
    if x.dtype == BOOL:
        return x
    return _direct("subtract", g, g.apply("less", 0, x), g.apply("less", x, 0))


@imports("isnan")
def _isnan(g: Builder, x: Node) -> Node:
    return g.apply("not_equal", x, x)


@imports("isinf")
def _isinf(g: Builder, x: Node) -> Node:
    if x.dtype not in FLOATS:
        return g.full(x.shape, False, BOOL)
    return g.apply("equal", g.apply("abs", x), math.inf)


@imports("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(g: Builder, base: Operand, exponent: Operand) -> Node:
    x = g.operand(base)
    if isinstance(exponent, int | float):
        if abs(exponent) == 0.5:
            return g.apply("sqrt", x) if exponent > 0 else _rsqrt(g, x)
        if abs(exponent) <= _LARGEST_UNROLLED_POWER and exponent == int(exponent):
            power = _whole_power(g, x, abs(int(exponent)))
            return power if exponent >= 0 else _reciprocal(g, power)
    if g.dtype not in FLOATS:
        raise Unsupported("the exponent of an integer must be a small constant")
    y = g.operand(exponent)
    size = g.apply("abs", x)
    is_one = g.apply("or", g.apply("equal", size, 1), g.apply("equal", y, 0))
    result = g.apply(
        "select", is_one, 1, g.apply("exp", g.apply("multiply", y, g.apply("log", size)))
    )
    is_whole = g.apply("equal", g.apply("floor", y), y)
    half = g.apply("multiply", y, 0.5)
    is_odd = g.apply("and", is_whole, g.apply("not_equal", g.apply("floor", half), half))
    has_sign = g.apply("or", g.apply("less", x, 0), g.apply("less", _reciprocal(g, x), 0))
    result = g.apply("select", g.apply("and", has_sign, is_odd), g.apply("negate", result), result)
    is_negative = g.apply("and", g.apply("less", x, 0), g.apply("less", -math.inf, x))
    return g.apply(
        "select", g.apply("and", is_negative, g.apply("not", is_whole)), math.nan, result
    )


def _whole_power(g: Builder, x: Node, exponent: int) -> Node:
    if exponent < 2:
        return x if exponent else g.full(x.shape, 1, x.dtype)
    root = _whole_power(g, x, exponent // 2)
    square = _direct("multiply", g, root, root)
    return _direct("multiply", g, square, x) if exponent % 2 else square
