"""Arithmetic, comparisons and activations, with PyTorch's promotion of types."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tensmith.core.dtypes import BFLOAT16, BOOL, FLOAT64, FLOATS
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.table import Builder, Operand, imports
from tensmith.graph import formulas, transcendental
from tensmith.graph.formulas import rounds_up, shift, with_sign_of
from tensmith.graph.ir import Node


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
formula("sigmoid")(formulas.sigmoid)
formula("ceil")(formulas.ceil)
formula("sign")(formulas.sign)
formula("copysign.Tensor", "copysign.Scalar")(with_sign_of)
formula("log2")(partial(transcendental.logarithm, 2))
formula("log10")(partial(transcendental.logarithm, 10))
for _name in (
    *("tan", "asin", "acos", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("expm1", "log1p", "hypot"),
):
    formula(_name)(getattr(transcendental, _name))
formula("reciprocal")(lambda x: 1 / x)
formula("rsqrt")(lambda x: 1 / x.call("sqrt"))


@formula("leaky_relu")
def _leaky_relu(x: Term, slope: Term) -> Term:
    return (x > 0).pick(x, x * slope)


@imports("gelu")
def _gelu(g: Builder, x: Node, approximate: str) -> Any:
    return formulas.gelu(g.t(x), approximate == "tanh").value


@formula("trunc")
def _trunc(x: Term) -> Term:
    return (x < 0).pick(formulas.ceil(x), x.call("floor")) if x.dtype in FLOATS else x


@imports("round.decimals")
def _round(g: Builder, x: Node, decimals: int) -> Any:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return ((g.t(x) / scale).call("round") * scale).value
    return ((g.t(x) * scale).call("round") / scale).value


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


def modulo(g: Builder, a: Term, b: Term) -> Term:
    return formulas.modulo(a, _nonzero(g, b))


def floor_divide(g: Builder, a: Term, b: Term) -> Term:
    b = _nonzero(g, b)
    if a.dtype not in FLOATS:
        whole = a.call("quotient", b)
        return whole - rounds_up(a - whole * b, b).to(a.dtype)
    # As Python does it, so that it agrees with the remainder.
    rest = a.call("remainder", b)
    near = (a - rest) / b - rounds_up(rest, b).to(a.dtype)
    whole = near.call("floor")
    whole = near.equals(0).pick(
        with_sign_of(near, a / b), (near - whole > 0.5).pick(whole + 1, whole)
    )
    return b.equals(0).pick(a / b, whole)


@imports("div.Tensor_mode", "div.Scalar_mode")
def _divide(g: Builder, left: Operand, right: Operand, mode: str | None) -> Any:
    is_scalar = not isinstance(right, Node) or right.type.size == 1
    a, b = map(g.t if is_scalar else g.stepwise, (left, right))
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


for _side, _dunder in (("left", "__lshift__"), ("right", "__rshift__")):
    formula(
        *(f"bitwise_{_side}_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")),
        *(f"{_dunder}.{kind}" for kind in ("Tensor", "Scalar")),
    )(partial(shift, _side == "left"))


@imports("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(g: Builder, base: Operand, exponent: Operand) -> Any:
    x = g.t(base)
    if isinstance(exponent, int | float):
        if g.narrow == BFLOAT16 and exponent in (3, -2):
            x = g.stepwise(base)
        if exponent == 0 or (x.dtype == BOOL and exponent > 0):
            return x.value if exponent else g.full(g.shape, 1, g.dtype)
        if (result := formulas.plain_power(x, exponent)) is not None:
            return result.value
    return formulas.power(x, g.t(exponent)).value


@imports("exp2")
def _exp2(g: Builder, x: Node) -> Any:
    return formulas.power(g.t(2), g.t(x)).value
