"""Arithmetic, comparisons, activations, casts and random numbers."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from tensmith.core.dtypes import (
    BOOL,
    FLOAT8S,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    DType,
    finfo,
    working,
)
from tensmith.core.symbolic import Size
from tensmith.core.terms import Term
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.table import choose, imports
from tensmith.frontends.onnx.reading import Unsupported, dtype_of
from tensmith.graph import formulas, ops, transcendental
from tensmith.graph.ir import Node
from tensmith.graph.special import log1p

_SIDES = {"LEFT": True, "RIGHT": False}
_GELUS = {"none": False, "tanh": True}


def softplus(x: Term) -> Term:
    return x.call("maximum", 0) + log1p((-abs(x)).call("exp"))


def _clamped(x: Term, low: float, high: float) -> Term:
    return x.call("maximum", low).call("minimum", high)


def _call(function: str) -> Callable[..., Term]:
    return lambda x, *others: x.call(function, *others)


# Each takes its operands as terms, and then its attributes.
FORMULAS: dict[str, Callable[..., Term]] = {
    **{name: _call(name.lower()) for name in ("Abs", "Sqrt", "Floor", "Round", "Exp", "Tanh")},
    **{
        name: _call(name.lower())
        for name in ("Sin", "Cos", "Atan", "And", "Or", "Xor", "Not", "Equal")
    },
    **{f"Bitwise{name}": _call(name.lower()) for name in ("And", "Or", "Xor", "Not")},
    **{
        name: getattr(transcendental, name.lower())
        for name in ("Tan", "Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Expm1")
    },
    "Log1p": log1p,
    "Erf": lambda x: x.call("erf") if x.dtype in FLOATS else x.to(FLOAT32).call("erf").to(x.dtype),
    "Sub": lambda a, b: a - b,
    "Neg": lambda x: -x,
    "Reciprocal": lambda x: 1 / x,
    "Ceil": formulas.ceil,
    "Sign": lambda x: x.differs(x).pick(x, formulas.sign(x)),
    "Less": lambda a, b: a < b,
    "Greater": lambda a, b: a > b,
    "LessOrEqual": lambda a, b: a <= b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Where": lambda flag, a, b: flag.pick(a, b),
    "Max": lambda *each: reduce(_call("maximum"), each),
    "Min": lambda *each: reduce(_call("minimum"), each),
    "Sum": lambda *each: reduce(_call("add"), each),
    "Mean": lambda *each: reduce(_call("add"), each) / len(each),
    "IsNaN": lambda x: x.differs(x),
    "BitShift": lambda x, n, direction: formulas.shift(
        choose("direction", direction, _SIDES), x, n
    ),
    "Relu": lambda x: x.call("maximum", 0),
    "Sigmoid": formulas.sigmoid,
    "Softplus": softplus,
    "Softsign": lambda x: x / (abs(x) + 1),
    "LeakyRelu": lambda x, alpha=0.01: (x < 0).pick(x * alpha, x),
    "PRelu": lambda x, slope: (x < 0).pick(x * slope, x),
    "ThresholdedRelu": lambda x, alpha=1.0: (x > alpha).pick(x, 0),
    "Elu": lambda x, alpha=1.0: (x < 0).pick(alpha * transcendental.expm1(x), x),
    "Selu": lambda x, alpha, gamma: gamma * (x < 0).pick(alpha * transcendental.expm1(x), x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: _clamped(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * _clamped(x * (1 / 6) + 0.5, 0, 1),
    "Gelu": lambda x, approximate: formulas.gelu(x, choose("kind", approximate, _GELUS)),
}


def _by_formula(formula: Callable[..., Term], g: Builder, *operands: Node, **settings: Any) -> Any:
    return formula(*map(g.term, operands), **settings).value


for _name, _formula in FORMULAS.items():
    imports(_name)(partial(_by_formula, _formula))


def _commuting(function: str, g: Builder, a: Node, b: Node) -> Node:
    """Passes look for a bias or a scale on the right."""
    return g.apply(function, *((b, a) if g.passed([b]) and not g.passed([a]) else (a, b)))


imports("Add")(partial(_commuting, "add"))
imports("Mul")(partial(_commuting, "multiply"))


def _divisor(g: Builder, b: Node) -> Node:
    if b.dtype in FLOATS:
        return b
    is_safe = g.apply("not_equal", b, 0)
    if is_safe in g.known and all(x is True for x in g.known[is_safe].reshape(-1).tolist()):
        return b
    return g.checked(b, is_safe, "integer division by zero")


@imports("Div")
def _divide(g: Builder, a: Node, b: Node) -> Node:
    return g.apply("divide" if a.dtype in FLOATS else "quotient", a, _divisor(g, b))


@imports("Mod")
def _modulo(g: Builder, a: Node, b: Node, fmod: int) -> Any:
    x, y = g.term(a), g.term(_divisor(g, b))
    if fmod:
        return x.call("remainder", y).value
    rest = formulas.modulo(x, y)
    return (formulas.with_sign_of(rest, y) if a.dtype in FLOATS else rest).value


@imports("Pow")
def _power(g: Builder, base: Node, exponent: Node) -> Any:
    is_mixed = (base.dtype in FLOATS) != (exponent.dtype in FLOATS)
    x = g.term(base).to(FLOAT64 if is_mixed else base.dtype)
    value = g.known.get(exponent)
    number = value.item() if value is not None and value.size == 1 else None
    is_plain = isinstance(number, int | float) and x.dtype in FLOATS
    if is_plain and (result := formulas.plain_power(x, number)) is not None:  # type: ignore[arg-type]
        shape = g.broadcast_shape([base.shape, exponent.shape])
        return g.broadcast(result.to(base.dtype).value, shape)
    return formulas.power(x, g.term(exponent).to(x.dtype)).to(base.dtype).value


@imports("Clip")
def _clip(
    g: Builder, x: Node, min: Node | float | None = None, max: Node | float | None = None
) -> Node:
    x = x if min is None else g.apply("maximum", x, g.number(min, x.dtype))
    return x if max is None else g.apply("minimum", x, g.number(max, x.dtype))


@imports("IsInf")
def _is_infinite(g: Builder, x: Node, detect_negative: int, detect_positive: int) -> Any:
    found = g.term(g.full(x.shape, False, BOOL))
    for end in [-math.inf] * bool(detect_negative) + [math.inf] * bool(detect_positive):
        found |= g.term(x).equals(end)
    return found.value


def converted(g: Builder, x: Node, dtype: DType, saturate: int = 1) -> Node:
    if x.dtype == dtype:
        return x
    x = g.cast(x, working(x.dtype))
    if dtype in FLOAT8S and saturate:
        limit, wide = float(finfo(dtype).max), g.term(x).to(FLOAT32)
        x = wide.call("at_least", -limit).call("at_most", limit).value
        if "fnuz" in dtype.name and g.opset < 24:  # Until then, an infinity gave NaN.
            x = abs(wide).equals(math.inf).pick(wide, g.term(x)).value
    return g.cast(g.cast(x, working(dtype)), dtype)


@imports("Cast", is_exact=True)
def _cast(g: Builder, x: Node, to: int, saturate: int = 1, round_mode: str = "") -> Node:
    """`round_mode` is only for a type that we lack."""
    return converted(g, x, dtype_of(to), saturate)


@imports("CastLike", is_exact=True)
def _cast_like(g: Builder, x: Node, other: Node, saturate: int = 1, round_mode: str = "") -> Node:
    return converted(g, x, other.dtype, saturate)


@imports("BitCast", is_exact=True)
def _bitcast(g: Builder, x: Node, to: int) -> Node:
    if BOOL in (x.dtype, dtype := dtype_of(to)) and x.dtype.itemsize == dtype.itemsize == 1:
        return g.cast(x, dtype)
    return g.add(ops.Bitcast(dtype), x)


@imports("Dropout")
def _dropout(
    g: Builder,
    x: Node,
    ratio: Node | float | None = None,
    training: Node | None = None,
    seed: int = 0,
) -> tuple[Node, Node]:
    if training and g.item(training) and (ratio is None or g.item(ratio)):
        raise Unsupported("the model was exported for training")
    return x, g.full(x.shape, True, BOOL if g.opset >= 10 else x.dtype)


def _draw(
    g: Builder, shape: list[Size], dtype: DType, seed: float | None = None, **settings: float
) -> Node:
    """As ONNX Runtime's go on from their seed, each call draws afresh."""
    if "mean" in settings:
        drawn = g.random.normal(tuple(shape), working(dtype)) * settings["scale"] + settings["mean"]
    else:
        width = settings["high"] - settings["low"]
        drawn = g.random.uniform(tuple(shape), working(dtype)) * width + settings["low"]
    return g.cast(drawn.value, dtype)


@imports("RandomNormal", "RandomUniform", is_exact=True)
def _random(g: Builder, shape: list[Size], dtype: int, **settings: float) -> Node:
    return _draw(g, shape, dtype_of(dtype), **settings)


@imports("RandomNormalLike", "RandomUniformLike", is_exact=True)
def _random_like(g: Builder, x: Node, dtype: int | None = None, **settings: float) -> Node:
    return _draw(g, list(x.shape), x.dtype if dtype is None else dtype_of(dtype), **settings)


@imports("Constant", is_exact=True)
def _constant(g: Builder, value: Node | None = None, **other: Any) -> Node:
    if value:
        return value
    ((name, numbers),) = other.items()
    kinds = {"value_int": INT64, "value_float": FLOAT32}
    dtype = choose("attribute", name.removesuffix("s"), kinds)
    return g.tensor(np.array(numbers, dtype), dtype)
