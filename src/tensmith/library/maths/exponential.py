"""exp, log, tanh and erf.

For float32 the polynomials are minimax fits for relative error, with coefficients from the constant
term up. float64, where speed matters less, has Taylor series.
"""

import math
from collections.abc import Sequence

import numpy as np

from tensmith.core.dtypes import FLOAT32, FLOAT64, DType
from tensmith.core.terms import Term
from tensmith.kernel.builder import KernelBuilder
from tensmith.library.maths.bits import FORMATS, bits_of, reinterpret, with_sign_of

# ln 2 in two parts. The first has so few bits that multiplying it by an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4

# For |x| <= ln(2) / 2.
_EXP = {
    FLOAT32: (1.0, 0.9999997, 0.4999915, 0.16667637, 0.041897964, 0.0082903085),
    FLOAT64: tuple(1 / math.factorial(n) for n in range(14)),
}
_EXP_RANGE = {FLOAT32: (-104.0, 89.0), FLOAT64: (-746.0, 710.0)}
# (2 atanh(x) - 2x) / x^3, in x^2, for |x| <= 0.172.
_ATANH = {
    FLOAT32: (0.66666776, 0.3997756, 0.29871362),
    FLOAT64: tuple(2 / (2 * n + 3) for n in range(11)),
}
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


def exp(k: KernelBuilder, x: Term) -> Term:
    low, high = _EXP_RANGE[x.dtype]
    return _scaled(k, *_reduce_exp(k, x.call("at_least", low).call("at_most", high)))


def exp2(k: KernelBuilder, x: Term) -> Term:
    """`2**x`, exact for whole numbers."""
    low, high = _EXP_RANGE[x.dtype]
    x = x.call("at_least", low / math.log(2)).call("at_most", high / math.log(2))
    shifted = x + _magic(x.dtype)
    n = shifted - _magic(x.dtype)
    return _scaled(k, ((x - n) * math.log(2)).polynomial(_EXP[x.dtype]), n, bits_of(k, shifted))


def exp_of_nonpositive(k: KernelBuilder, x: Term) -> Term:
    """A shorter `exp` for softmax. It gives zero below about -87.7, where `exp` is subnormal."""
    mantissa, _, biased = _reduce_exp(k, x.call("at_least", -88.0))
    return mantissa * _power(k, biased, FLOAT32)


def logistic_divisor(k: KernelBuilder, x: Term) -> Term:
    """`1 + exp(-x)`, in which no subnormal number counts. Half of the power never overflows."""
    x, magic = x.call("at_least", -89.0).call("at_most", 87.0), _magic(FLOAT32) - 1
    shifted = x.call("fma", -1 / math.log(2), magic)
    n = shifted - magic
    rest = n.call("fma", _LN2_LOW, n.call("fma", _LN2_HIGH, x))
    # In an epilogue it is latency that counts, so the polynomial goes by pairs of terms.
    terms = [2 * (-1) ** power * c for power, c in enumerate(_EXP[FLOAT32])]
    low, middle, high = (rest.polynomial(terms[n : n + 2]) for n in (0, 2, 4))
    square = rest * rest
    twice = square.call("fma", square.call("fma", high, middle), low)
    return twice.call("fma", _power(k, bits_of(k, shifted), FLOAT32), 1.0)


def _magic(dtype: DType) -> float:
    return FORMATS[dtype].magic + FORMATS[dtype].bias


def _reduce_exp(k: KernelBuilder, x: Term) -> tuple[Term, Term, Term]:
    """`m` and `n`, with `exp(x) == m * 2**n`, and an integer that ends in `n` plus the bias."""
    shifted = x.call("fma", 1 / math.log(2), _magic(x.dtype))
    n = shifted - _magic(x.dtype)
    rest = n.call("fma", -_LN2_LOW, n.call("fma", -_LN2_HIGH, x))
    return rest.polynomial(_EXP[x.dtype]), n, bits_of(k, shifted)


def _scaled(k: KernelBuilder, mantissa: Term, n: Term, biased: Term) -> Term:
    form, dtype = FORMATS[n.dtype], n.dtype
    if "scale" in k.machine.extras and dtype == FLOAT32 and n.value.vector:
        return mantissa.call("scale", n)
    # Two factors, so that each is a normal number when the result overflows or is subnormal.
    room = 2 * (form.bias + 1)
    both = ((biased + room) & (4 * room - 1)) + (form.bias - room)
    first = both >> 1
    return mantissa * _power(k, first, dtype) * _power(k, both - first, dtype)


def _power(k: KernelBuilder, biased: Term, dtype: DType) -> Term:
    return reinterpret(k, biased << FORMATS[dtype].mantissa_bits, dtype)


def log(k: KernelBuilder, x: Term) -> Term:
    exponent, f, s, small = _reduce_log(k, x)
    rest = f + s.call("fma", small, exponent * _LN2_LOW)
    return _with_special_cases(x, exponent.call("fma", _LN2_HIGH, rest))


def log2(k: KernelBuilder, x: Term) -> Term:
    """The base-2 logarithm, exact for powers of two."""
    exponent, f, s, small = _reduce_log(k, x)
    return _with_special_cases(x, s.call("fma", small, f).call("fma", 1 / math.log(2), exponent))


def _reduce_log(k: KernelBuilder, x: Term) -> tuple[Term, Term, Term, Term]:
    """`n`, `f`, `s` and `small`, with `log(x) == n*log(2) + f + s*small`."""
    form = FORMATS[x.dtype]
    subnormal, lift = x < 2.0 ** (1 - form.bias), form.mantissa_bits + 1
    bits = bits_of(k, subnormal.pick(x * 2.0**lift, x))
    # x == m * 2**n, with m between the square roots of 1/2 and 2.
    n = bits - int(np.array(math.sqrt(0.5), x.dtype).view(form.integer)) >> form.mantissa_bits
    m = reinterpret(k, bits - (n << form.mantissa_bits), x.dtype)
    exponent = subnormal.pick(n - lift, n).to(x.dtype)
    # log(1 + f) == 2 atanh(s) == f - s*f + s^3 * P(s^2), where f is exact and the rest is small.
    f = m - 1
    s = f / (m + 1)
    square = s * s
    small = square.call("fma", square.polynomial(_ATANH[x.dtype]), -f)
    return exponent, f, s, small


def _with_special_cases(x: Term, result: Term) -> Term:
    return (x < 0).pick(math.nan, x.equals(0).pick(-math.inf, (x < math.inf).pick(result, x)))


def logaddexp(k: KernelBuilder, a: Term, b: Term) -> Term:
    """`log(1 + small)` is corrected by what the addition rounded away."""
    small = exp(k, a.equals(b).pick(0, -abs(a - b)))
    return (a < b).pick(b, a) + (log(k, 1 + small) + (small - (1 + small - 1)) / (1 + small))


def tanh(k: KernelBuilder, x: Term) -> Term:
    if x.dtype == FLOAT32:
        return _saturating(x, *_TANH)
    twice = 2 * abs(x).call("at_most", 20.0)
    series = twice * twice.polynomial([1 / math.factorial(n) for n in range(1, 20)])
    grown = (twice < 1).pick(series, exp(k, twice) - 1)
    return with_sign_of(k, grown / (grown + 2), x)


def erf(k: KernelBuilder, x: Term) -> Term:
    if x.dtype == FLOAT32:
        return _saturating(x, *_ERF)
    # exp(-x^2) times a series whose terms are all positive. From 6 up, the result rounds to 1.
    size = abs(x).call("at_most", 6.0)
    square = size * size
    series = x.like(k.variable(k.immediate(1, FLOAT64), x.value.vector))
    terms = 100
    for n in k.loop(0, terms):
        step = 2 / x.like(k.from_index(2 * (terms - n) + 1)).to(FLOAT64)
        k.assign(series.value, (square * step).call("fma", series, 1).value)
    result = (2 / math.sqrt(math.pi) * size * series * exp(k, -square)).call("at_most", 1)
    return with_sign_of(k, size.equals(6).pick(1, result), x)


def _saturating(x: Term, above: Sequence[float], below: Sequence[float], limit: float) -> Term:
    """An odd function that rises to 1.

    Only the square is clamped. Past the limit the quotient then grows with `x`, and the last clamp
    makes it exactly 1, on which GELU of a large negative number depends.
    """
    square = (x * x).call("at_most", limit**2)
    ratio = square.polynomial(above) / square.polynomial(below)
    return (x * ratio).call("at_least", -1).call("at_most", 1)
