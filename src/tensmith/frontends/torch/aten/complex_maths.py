"""Functions of a complex number, in terms of its parts."""

import math
from collections.abc import Callable

from tensmith.core.complex import Complex
from tensmith.core.dtypes import FLOAT64
from tensmith.core.terms import Term
from tensmith.graph import transcendental as real
from tensmith.graph.formulas import with_sign_of
from tensmith.graph.special import log1p

_SATURATED = 20  # From here on, tanh is 1 in float64.


def _number(value: float, like: Complex) -> Complex:
    never = like.real < like.real  # A term cannot be made from a number alone.
    return Complex(never.pick(like.real, value), never.pick(like.real, 0))


def _times(size: Term, factor: Term) -> Term:
    """A zero factor stays zero, even where the size has overflowed."""
    return factor.equals(0).pick((size < 0).pick(-factor, factor), size * factor)


def modulus(z: Complex) -> Term:
    return real.hypot(*z.parts)


def polar(size: Term, angle: Term) -> Complex:
    return Complex(size * angle.call("cos"), size * angle.call("sin"))


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, which squares nothing."""
    a, b, c, d = *z.parts, *w.parts
    is_flat = abs(c) >= abs(d)
    large, small = is_flat.pick(c, d), is_flat.pick(d, c)
    ratio, (p, q) = small / large, (is_flat.pick(a, b), is_flat.pick(b, a))
    size, across = large + small * ratio, is_flat.pick(q - p * ratio, p * ratio - q)
    quotient = Complex((p + q * ratio) / size, across / size)
    return quotient.unless(c.equals(0) & d.equals(0), Complex(a / abs(c), b / abs(d)))


def _reciprocal(z: Complex) -> Complex:
    return divide(_number(1, z), z)


def _exp(z: Complex) -> Complex:
    size = z.real.call("exp")
    result = Complex(size * z.imag.call("cos"), _times(size, z.imag.call("sin")))
    return result.unless(z.real.equals(-math.inf), _number(0, z))


def _expm1(z: Complex) -> Complex:
    half = (z.imag * 0.5).call("sin")
    return Complex(real.expm1(z.real) * z.imag.call("cos") - 2 * half * half, _exp(z).imag)


def _log(z: Complex) -> Complex:
    """Near the unit circle, the modulus has lost the digits that its logarithm consists of."""
    a, b = map(abs, z.parts)
    large, small, size = a.call("maximum", b), a.call("minimum", b), modulus(z)
    near = 0.5 * log1p((large - 1) * (large + 1) + small * small)
    return Complex((abs(size - 1) < 0.25).pick(near, size.call("log")), real.atan2(z.imag, z.real))


def _log1p(z: Complex) -> Complex:
    a, b = z.parts
    far = _log(Complex(a + 1, b))
    near = 0.5 * log1p(a * (a + 2) + b * b)
    return Complex((modulus(z) < 0.5).pick(near, far.real), far.imag)


def _sqrt(z: Complex) -> Complex:
    a, b = z.parts
    large = (abs(a) * 0.5 + modulus(z) * 0.5).call("sqrt")
    small = large.equals(0).pick(0, abs(b).equals(math.inf).pick(math.inf, abs(b) / large * 0.5))
    large = abs(b).equals(math.inf).pick(math.inf, large)
    return Complex((a < 0).pick(small, large), with_sign_of((a < 0).pick(large, small), b))


def power(z: Complex, w: Complex) -> Complex:
    """In float64, because the error of the logarithm grows with the result's exponent."""
    base, exponent = (Complex(*(part.to(FLOAT64) for part in x.parts)) for x in (z, w))
    return Complex(*(x.to(z.real.dtype) for x in _exp(exponent * _log(base)).parts))


def _sinh(z: Complex) -> Complex:
    a, b = z.parts
    return Complex(real.sinh(a) * b.call("cos"), _times(real.cosh(a), b.call("sin")))


def _cosh(z: Complex) -> Complex:
    a, b = z.parts
    return Complex(real.cosh(a) * b.call("cos"), _times(real.sinh(a), b.call("sin")))


def _tanh(z: Complex) -> Complex:
    a, cos = z.real.call("at_least", -_SATURATED).call("at_most", _SATURATED), z.imag.call("cos")
    sinh = real.sinh(a)
    size = sinh * sinh + cos * cos
    fading = (2 * (abs(a) - abs(z.real))).call("exp")
    return Complex(sinh * real.cosh(a) / size, z.imag.call("sin") * cos / size * fading)


FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    "reciprocal": _reciprocal,
    "sqrt": _sqrt,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "exp": _exp,
    "exp2": lambda z: _exp(z.scaled(math.log(2))),
    "expm1": _expm1,
    "sigmoid": lambda z: _reciprocal(_number(1, z) + _exp(-z)),
    "log": _log,
    "log2": lambda z: _log(z).scaled(1 / math.log(2)),
    "log10": lambda z: _log(z).scaled(1 / math.log(10)),
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _sinh(z.times_i()).over_i(),
    "cos": lambda z: _cosh(z.times_i()),
    "tan": lambda z: _tanh(z.times_i()).over_i(),
}
# Eager takes no logarithm for these exponents.
PLAIN_POWERS: dict[complex, Callable[[Complex], Complex]] = {
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: _sqrt,
    -0.5: FUNCTIONS["rsqrt"],
    -1: _reciprocal,
    -2: lambda z: _reciprocal(z * z),
}
