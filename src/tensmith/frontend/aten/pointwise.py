"""Arithmetic, comparisons and activations, with PyTorch's promotion of types."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tensmith.core.dtypes import BOOL, FLOAT64, FLOATS, UINT8
from tensmith.core.terms import Term
from tensmith.frontend.aten.table import Builder, Operand, imports
from tensmith.graph.ir import Node

_LARGEST_UNROLLED_POWER = 64


def formula(*names: str) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    """Imports operators whose arguments all take the result's type, by a function of terms."""

    def register(function: Callable[..., Term]) -> Callable[..., Term]:
        imports(*names)(lambda g, *arguments: function(*map(g.t, arguments)).value)
        return function

    return register


def _direct(function: str, g: Builder, *operands: Operand) -> Node:
    if g.dtype == BOOL:
        function = {"add": "or", "multiply": "and", "abs": "copy"}.get(function, function)
    elif g.dtype not in FLOATS and function in ("round", "floor"):
        function = "copy"
    return g.apply(function, *map(g.operand, operands))


def _logical(function: str, g: Builder, *operands: Node) -> Node:
    return g.apply(function, *(g.cast(x, BOOL) for x in operands))


def _compare(function: str, swapped: bool, g: Builder, a: Operand, b: Operand) -> Node:
    left, right = g.promoted(a, b)[:: -1 if swapped else 1]
    if left.dtype == BOOL and function.startswith("less"):
        return g.apply("and" if function == "less" else "or", g.apply("not", left), right)
    return g.apply(function, left, right)


for _name in (
    *("abs", "sqrt", "round", "floor", "maximum", "minimum"),
    *("exp", "log", "tanh", "erf", "sin", "cos", "atan"),
):
    imports(_name)(partial(_direct, _name))
imports("neg")(partial(_direct, "negate"))
imports("bitwise_not")(partial(_direct, "not"))
imports("mul.Tensor", "mul.Scalar")(partial(_direct, "multiply"))
imports("div.Tensor", "div.Scalar")(partial(_direct, "divide"))
imports("logical_not")(partial(_logical, "not"))
for _name in ("and", "or", "xor"):
    _overloads = (f"bitwise_{_name}.{kind}" for kind in ("Tensor", "Scalar", "Scalar_Tensor"))
    imports(*_overloads)(partial(_direct, _name))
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


formula("fmax")(lambda a, b: a.differs(a).pick(b, b.differs(b).pick(a, a.call("maximum", b))))
formula("fmin")(lambda a, b: a.differs(a).pick(b, b.differs(b).pick(a, a.call("minimum", b))))
formula("relu")(lambda x: x.call("maximum", 0))
formula("reciprocal")(lambda x: 1 / x)
formula("rsqrt")(lambda x: 1 / x.call("sqrt"))


@formula("leaky_relu")
def _leaky_relu(x: Term, slope: Term) -> Term:
    return (x > 0).pick(x, x * slope)


@imports("rrelu_with_noise_functional")
def _rrelu(g: Builder, x: Node, noise: Node, low: float, high: float, *_: Any) -> list[Node]:
    """In inference, which is all that gets here."""
    return [_leaky_relu(g.t(x), g.t((low + high) / 2)).value, noise]


@formula("sigmoid")
def sigmoid(x: Term) -> Term:
    return 1 / ((-x).call("exp") + 1)


@imports("gelu")
def _gelu(g: Builder, node: Node, approximate: str) -> Any:
    x = g.t(node)
    if approximate == "tanh":
        factor = math.sqrt(2 / math.pi)
        step = (x * (x * x).call("fma", 0.044715 * factor, factor)).call("tanh")
    else:
        step = (x * math.sqrt(0.5)).call("erf")
    return (x * step.call("fma", 0.5, 0.5)).value


@formula("ceil")
def _ceil(x: Term) -> Term:
    return -(-x).call("floor") if x.dtype in FLOATS else x


@formula("trunc")
def _trunc(x: Term) -> Term:
    return (x < 0).pick(_ceil(x), x.call("floor")) if x.dtype in FLOATS else x


@imports("round.decimals")
def _round(g: Builder, x: Node, decimals: int) -> Any:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return ((g.t(x) / scale).call("round") * scale).value
    return ((g.t(x) * scale).call("round") / scale).value


@formula("sign")
def _sign(x: Term) -> Term:
    return x if x.dtype == BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@formula("copysign.Tensor", "copysign.Scalar")
def with_sign_of(size: Term, x: Term) -> Term:
    return x.call("sign_bit").pick(-abs(size), abs(size))


@imports("signbit")
def _sign_bit(g: Builder, x: Node) -> Node:
    return g.apply("sign_bit", x if x.dtype in FLOATS else g.cast(x, FLOAT64))


@imports("isnan")
def _isnan(g: Builder, x: Node) -> Node:
    return g.apply("not_equal", x, x)


@imports("isinf")
def _isinf(g: Builder, x: Node) -> Any:
    return abs(g.term(x)).equals(math.inf).value if x.dtype in FLOATS else g.full(x.shape, 0, BOOL)


def _nonzero(g: Builder, b: Term) -> Term:
    if b.dtype in FLOATS:
        return b
    return b.like(g.checked(b.value, b.differs(0).value, "integer division by zero"))


def _rounds_up(rest: Term, b: Term) -> Term:
    """Whether the quotient that left this remainder was rounded up, towards zero."""
    return rest.differs(0) & (rest < 0).differs(b < 0)


def modulo(g: Builder, a: Term, b: Term) -> Term:
    rest = a.call("remainder", _nonzero(g, b))
    return _rounds_up(rest, b).pick(rest + b, rest)


def floor_divide(g: Builder, a: Term, b: Term) -> Term:
    b = _nonzero(g, b)
    if a.dtype not in FLOATS:
        whole = a.call("quotient", b)
        return whole - _rounds_up(a - whole * b, b).to(a.dtype)
    # As Python does it, so that it agrees with the remainder.
    rest = a.call("remainder", b)
    near = (a - rest) / b - _rounds_up(rest, b).to(a.dtype)
    whole = near.call("floor")
    whole = near.equals(0).pick(
        with_sign_of(near, a / b), (near - whole > 0.5).pick(whole + 1, whole)
    )
    return b.equals(0).pick(a / b, whole)


@imports("div.Tensor_mode", "div.Scalar_mode")
def _divide(g: Builder, left: Operand, right: Operand, mode: str | None) -> Any:
    a, b = g.t(left), g.t(right)
    if mode == "floor":
        return floor_divide(g, a, b).value
    if a.dtype in FLOATS:
        return (_trunc(a / b) if mode else a / b).value
    return a.call("quotient", _nonzero(g, b)).value


@imports("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def _remainder(g: Builder, a: Operand, b: Operand) -> Any:
    return modulo(g, g.t(a), g.t(b)).value


@imports("fmod.Tensor", "fmod.Scalar")
def _fmod(g: Builder, a: Operand, b: Operand) -> Any:
    return g.t(a).call("remainder", _nonzero(g, g.t(b))).value


def _shift(is_left: bool, x: Term, count: Term) -> Term:
    """A count that is negative, or not below the width, shifts everything out."""
    last = 8 * x.dtype.itemsize - 1
    fits = (count >= 0) & (count <= last)
    safe = fits.pick(count, last)
    if is_left or x.dtype == UINT8:
        return fits.pick(x << safe if is_left else x >> safe, 0)
    return x >> safe


for _side, _dunder in (("left", "__lshift__"), ("right", "__rshift__")):
    formula(
        *(f"bitwise_{_side}_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")),
        *(f"{_dunder}.{kind}" for kind in ("Tensor", "Scalar")),
    )(partial(_shift, _side == "left"))


@imports("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(g: Builder, base: Operand, exponent: Operand) -> Any:
    x = g.t(base)
    if isinstance(exponent, int | float):
        if abs(exponent) == 0.5:
            return (x.call("sqrt") if exponent > 0 else 1 / x.call("sqrt")).value
        if exponent == 0 or (x.dtype == BOOL and exponent > 0):
            return x.value if exponent else g.full(g.shape, 1, g.dtype)
        if -3 <= exponent <= _LARGEST_UNROLLED_POWER and exponent == int(exponent):
            result = _whole_power(x, abs(int(exponent)))
            return (result if exponent > 0 else 1 / result).value
    return power(g, x, g.t(exponent)).value


@imports("exp2")
def _exp2(g: Builder, x: Node) -> Any:
    return power(g, g.t(2), g.t(x)).value


def _whole_power(x: Term, exponent: int) -> Term:
    if exponent == 1:
        return x
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def power(g: Builder, x: Term, y: Term) -> Term:
    if x.dtype not in FLOATS:
        result, square = (y & 1).equals(0).pick(1, x), x
        for bit in range(1, 8 * x.dtype.itemsize):
            square = square * square
            result = (y >> bit & 1).equals(0).pick(result, result * square)
        return ((y < 0) & abs(x).differs(1)).pick(0, result)
    # In float64, because the error of the logarithm grows with the result's exponent.
    size = (y.to(FLOAT64) * abs(x).to(FLOAT64).call("log")).call("exp").to(x.dtype)
    size = (y.equals(0) | x.equals(1) | (x.equals(-1) & y.equals(y))).pick(1, size)
    is_whole = y.call("floor").equals(y)
    is_odd = is_whole & (y * 0.5).call("floor").differs(y * 0.5)
    result = (x.call("sign_bit") & is_odd).pick(-size, size)
    return ((x < 0) & (x > -math.inf) & ~is_whole).pick(math.nan, result)
