"""Functions that no target has as an instruction, built from those that all have.

The polynomials are minimax fits for relative error, with coefficients from the constant term up.
`tests/test_maths.py` holds the error of each function, in units in the last place.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tensmith.core.dtypes import BOOL, FLOAT32, FLOATS, INT32
from tensmith.kernel.builder import KernelBuilder
from tensmith.kernel.ir import Immediate, Register

# ln 2 in two parts. The first has so few bits that multiplying it by an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
# Adding this leaves a float32 no fraction, and its low bits then hold a biased exponent.
_EXPONENT_MAGIC = 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS

_EXP = (1.0, 0.9999997, 0.4999915, 0.16667637, 0.041897964, 0.0082903085)  # |x| <= ln(2) / 2
_ATANH = (0.66666776, 0.3997756, 0.29871362)  # (2 atanh(x) - 2x) / x^3, in x^2, |x| <= 0.172
# x * P(x^2) / Q(x^2), and the |x| from which the result rounds to 1.
_TANH = (
    (1.0, 0.13383979, 0.0034989936, 2.0661222e-05, 1.3419768e-08),
    (1.0, 0.467173, 0.025890198, 0.00032910344, 7.804707e-07),
    9.0,
)
_ERF = (
    (1.1283792, 0.18915978, 0.052601732, 0.0037165505, 0.00028456378, 2.0704165e-06),
    (1.0, 0.50097144, 0.11360986, 0.014870997, 0.0011520544, 3.8284463e-05),
    3.9,
)


def apply(k: KernelBuilder, function: str, *operands: Register) -> Register:
    """Any function of `core.functions`."""
    expand = _EXPANSIONS.get(function)
    return expand(k, *operands) if expand else k.apply(function, *operands)


def across(k: KernelBuilder, function: str, x: Register) -> Register:
    """All lanes of a vector combined by a function, as a scalar."""
    distance = lanes = k.machine.lanes
    while distance := distance // 2:
        x = apply(k, function, x, k.shuffle(x, x, (lane ^ distance for lane in range(lanes))))
    return k.first(x)


def exp(k: KernelBuilder, x: Register) -> Register:
    x = k.apply("at_most", k.apply("at_least", x, -104.0), 89.0)
    mantissa, biased = _reduce_exp(k, x)
    # Two factors, so that each is a normal number when the result overflows or is subnormal.
    both = k.apply("add", k.apply("and", k.apply("add", biased, 256), 1023), _EXPONENT_BIAS - 256)
    first = k.apply("shift_right", both, 1)
    second = k.apply("subtract", both, first)
    return k.apply("multiply", k.apply("multiply", mantissa, _power(k, first)), _power(k, second))


def exp_of_nonpositive(k: KernelBuilder, x: Register) -> Register:
    """A shorter `exp` for softmax. It gives zero below about -87.7, where `exp` is subnormal."""
    mantissa, biased = _reduce_exp(k, k.apply("at_least", x, -88.0))
    return k.apply("multiply", mantissa, _power(k, biased))


def _reduce_exp(k: KernelBuilder, x: Register) -> tuple[Register, Register]:
    """`m`, and an integer whose low bits are `n + 127`, with `exp(x) == m * 2**n`."""
    shifted = k.apply("fma", x, 1 / math.log(2), _EXPONENT_MAGIC)
    n = k.apply("subtract", shifted, _EXPONENT_MAGIC)
    rest = k.apply("fma", n, -_LN2_LOW, k.apply("fma", n, -_LN2_HIGH, x))
    return _polynomial(k, _EXP, rest), k.bitcast(shifted, INT32)


def _power(k: KernelBuilder, biased: Register) -> Register:
    return k.bitcast(k.apply("shift_left", biased, _MANTISSA_BITS), FLOAT32)


def log(k: KernelBuilder, x: Register) -> Register:
    subnormal = k.apply("less", x, 2.0**-126)
    bits = k.bitcast(k.apply("select", subnormal, k.apply("multiply", x, 2.0**24), x), INT32)
    # x == m * 2**n, with m between the square roots of 1/2 and 2.
    n = k.apply("shift_right", k.apply("subtract", bits, 0x3F3504F3), _MANTISSA_BITS)
    m = k.bitcast(k.apply("subtract", bits, k.apply("shift_left", n, _MANTISSA_BITS)), FLOAT32)
    exponent = k.cast(k.apply("select", subnormal, k.apply("subtract", n, 24), n), FLOAT32)
    # log(1 + f) == 2 atanh(s) == f - s*f + s^3 * P(s^2), where f is exact and the rest is small.
    f = k.apply("subtract", m, 1.0)
    s = k.apply("divide", f, k.apply("add", m, 1.0))
    square = k.apply("multiply", s, s)
    small = k.apply("fma", square, _polynomial(k, _ATANH, square), k.apply("negate", f))
    result = k.apply("add", f, k.apply("fma", s, small, k.apply("multiply", exponent, _LN2_LOW)))
    result = k.apply("fma", exponent, _LN2_HIGH, result)
    result = k.apply("select", k.apply("less", x, math.inf), result, x)
    result = k.apply("select", k.apply("equal", x, 0.0), -math.inf, result)
    return k.apply("select", k.apply("less", x, 0.0), math.nan, result)


def _saturating(
    fit: tuple[Sequence[float], Sequence[float], float], k: KernelBuilder, x: Register
) -> Register:
    """An odd function that rises to 1.

    Only the square is clamped. Past the limit the quotient then grows with `x`, and the last clamp
    makes it exactly 1, on which GELU of a large negative number depends.
    """
    numerator, denominator, limit = fit
    square = k.apply("at_most", k.apply("multiply", x, x), limit**2)
    ratio = k.apply(
        "divide", _polynomial(k, numerator, square), _polynomial(k, denominator, square)
    )
    return k.apply("at_most", k.apply("at_least", k.apply("multiply", x, ratio), -1.0), 1.0)


def _polynomial(k: KernelBuilder, coefficients: Sequence[float], x: Register) -> Register:
    result = k.immediate(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = k.apply("fma", result, x, coefficient)
    return result


def _round(k: KernelBuilder, x: Register) -> Register:
    integral = 2.0 ** (_MANTISSA_BITS if x.dtype == FLOAT32 else 52)  # from here up, no fractions
    size = k.apply("abs", x)
    rounded = k.apply("subtract", k.apply("add", size, integral), integral)
    signed = k.apply("select", k.apply("less", x, 0.0), k.apply("negate", rounded), rounded)
    has_fraction = k.apply("and", k.apply("less", size, integral), k.apply("not_equal", x, 0.0))
    return k.apply("select", has_fraction, signed, x)


def _floor(k: KernelBuilder, x: Register) -> Register:
    rounded = _round(k, x)
    return k.apply(
        "select", k.apply("less", x, rounded), k.apply("subtract", rounded, 1.0), rounded
    )


def _extreme(clamp: str, logical: str, k: KernelBuilder, a: Register, b: Register) -> Register:
    if a.dtype == BOOL:
        return k.apply(logical, a, b)
    result = k.apply(clamp, a, b)
    if a.dtype not in FLOATS or (isinstance(b, Immediate) and not math.isnan(b.value)):
        return result
    return k.apply("select", k.apply("not_equal", b, b), b, result)


_EXPANSIONS: dict[str, Callable[..., Register]] = {
    "copy": lambda k, x: x,
    "maximum": partial(_extreme, "at_least", "or"),
    "minimum": partial(_extreme, "at_most", "and"),
    "round": _round,
    "floor": _floor,
    "exp": exp,
    "log": log,
    "tanh": partial(_saturating, _TANH),
    "erf": partial(_saturating, _ERF),
}
