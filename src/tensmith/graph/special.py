"""Special functions of float32 and float64, in terms of the primitive functions.

Each has no branch, so it vectorises. No coefficient is written down: they are those of known
series, or of Chebyshev interpolants that are computed here.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, reduce
from itertools import accumulate
from operator import mul
from statistics import NormalDist
from typing import TypeVar

from numpy.polynomial import Polynomial, legendre

from tensmith.core.dtypes import FLOAT32, FLOAT64
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.formulas import power

Real = TypeVar("Real", Term, float)

_EULER = 0.5772156649015329


def _by_type(x: Term, single: int, double: int) -> int:
    return single if x.dtype == FLOAT32 else double


def log1p(x: Term) -> Term:
    """The quotient makes up for what the addition rounded away."""
    whole = x + 1
    kept = whole - 1
    return whole.equals(1).pick(x, whole.call("log") * kept.equals(x).pick(1, x / kept))


def _interpolant(
    function: Callable[[float], float], low: float, high: float, count: int, x: Term
) -> Term:
    """The polynomial through `function` at `count` Chebyshev nodes, by Clenshaw's recurrence."""

    def cosine(degree: int, node: int) -> float:
        return math.cos(math.pi * (degree * (2 * node + 1) % (4 * count)) / (2 * count))

    middle, half = (high + low) / 2, (high - low) / 2
    values = [function(middle + half * cosine(1, node)) for node in range(count)]
    first, *rest, last = (
        math.fsum(y * cosine(degree, node) for node, y in enumerate(values)) * 2 / count
        for degree in range(count)
    )
    twice = (x - middle) * (2 / half)
    later: Term | float = last
    current = twice.call("fma", last, rest.pop())
    for coefficient in reversed(rest):
        current, later = twice.call("fma", current, coefficient - later), current
    return (twice * 0.5).call("fma", current, first / 2 - later)


# The error function and its relatives


def _erfcx_of_size(x: Term) -> Term:
    """`(x + 1/2) erfcx(x)` is smooth from 0 to infinity, which `3 / (x + 3)` maps to 1 and 0."""

    def exact(u: float) -> float:
        x = fraction = 3 / u - 3
        if x < 2:
            return math.erfc(x) * math.exp(x * x) * (x + 0.5)
        for n in range(200, 0, -1):  # Laplace's continued fraction
            fraction = x + n / 2 / fraction
        return (x + 0.5) / (fraction * math.sqrt(math.pi))

    return _interpolant(exact, 0, 1, _by_type(x, 12, 25), 3 / (abs(x) + 3)) / (abs(x) + 0.5)


def _exp_of_square(x: Term, factor: float) -> Term:
    """`exp(factor * x * x)`. The square of the leading bits is exact, and the rest is small."""
    size = abs(x).call("at_most", 40)
    high = (size * 64).call("floor") * (1 / 64)
    return (high * high * factor).call("exp") * ((size - high) * (size + high) * factor).call("exp")


def erfc(x: Term) -> Term:
    tail = _erfcx_of_size(x) * _exp_of_square(x, -1)
    return (x < 0).pick(2 - tail, tail)


def erfcx(x: Term) -> Term:
    scaled = _erfcx_of_size(x)
    return (x < 0).pick(2 * _exp_of_square(x, 1) - scaled, scaled)


def log_ndtr(x: Term) -> Term:
    scaled = 0.5 * _erfcx_of_size(x * math.sqrt(0.5))
    return (x < 0).pick(scaled.call("log") - 0.5 * x * x, log1p(-scaled * _exp_of_square(x, -0.5)))


def _erfinv(x: Term, rest: Term) -> Term:
    """`rest` is `1 - x * x`. Over `x`, the result grows as the root of minus its logarithm."""

    def exact(u: float) -> float:
        x = math.sqrt(-math.expm1(8 - u**-2))
        if x < 0.5:  # Newton's method, since the tail's probability would round `x`
            y = x
            for _ in range(8):
                y -= (math.erf(y) - x) * math.exp(y * y) * math.sqrt(math.pi) / 2
            return y * u / x
        return -NormalDist().inv_cdf(math.exp(8 - u**-2) / (2 + 2 * x)) * math.sqrt(0.5) * u / x

    root = (8 - rest.call("log")).call("sqrt")
    ends = _by_type(x, 112, 730) ** -0.5, 8**-0.5
    ratio = _interpolant(exact, *ends, _by_type(x, 20, 50), 1 / root)
    return x * rest.equals(0).pick(root, ratio * root)


def erfinv(x: Term) -> Term:
    return _erfinv(x, (1 - x) * (1 + x))


def ndtri(p: Term) -> Term:
    return math.sqrt(2) * _erfinv(2 * p - 1, 4 * p * (1 - p))


# The gamma function and its relatives


@cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum((math.comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction())
    return -earlier / (n + 1) if n else Fraction(1)


def _zeta_corrections(s: Real, count: int) -> list[Real]:
    """Euler-Maclaurin: `zeta(s, q) q**s` is `q / (s - 1) + 1/2` plus these over `q`, `q**3`..."""
    rising = list(accumulate((s + n for n in range(2 * count)), mul))
    return [
        rising[n - 2] * float(_bernoulli(n) / math.factorial(n)) for n in range(2, 2 * count + 1, 2)
    ]


def _zeta_tail(s: Real, q: Real, count: int) -> Real:
    """`zeta(s, q) q**s`, for a large `q`."""
    corrections = reversed(_zeta_corrections(s, count))
    total = reduce(lambda later, term: later / (q * q) + term, corrections)
    return q / (s - 1) + 0.5 + total / q


def _sin_pi(x: Term) -> Term:
    """`sin(pi * x)`, for `|x| <= 1/2`."""
    odd = range(1, _by_type(x, 14, 24), 2)
    return x * (x * x).polynomial([(-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in odd])


def _cot_pi(x: Term) -> Term:
    rest = x - x.call("round")
    return _sin_pi(0.5 - abs(rest)) / _sin_pi(rest)


def _stirling(x: Term) -> Term:
    """`lgamma(x) - (x - 1/2) log(x) + x`, from 8 up."""
    even, inverse = range(2, _by_type(x, 7, 21), 2), 1 / x
    series = (inverse * inverse).polynomial([float(_bernoulli(n) / (n * n - n)) for n in even])
    return series.call("fma", inverse, math.log(2 * math.pi) / 2)


def lgamma(x: Term) -> Term:
    """Below 8, by whole steps to Taylor's series at 2, which keeps the zeros at 1 and 2 exact."""
    size = (x < -0.5).pick(-x, x)
    whole = size.call("round")
    z = size - whole
    zetas = {
        k: math.fsum(n**-k for n in range(2, 16)) + _zeta_tail(float(k), 16.0, 8) * 16.0**-k
        for k in range(2, _by_type(x, 13, 28))
    }
    series = z * z.polynomial([1 - _EULER, *((-1) ** k * y / k for k, y in zetas.items())])
    factor = (whole < 1).pick(abs(z) * (1 + z), (whole < 2).pick(size, 1))
    for k in range(2, 8):
        factor = (whole > k).pick(factor * (z + k), factor)
    log = (size < 8).pick(factor, size).call("log")
    large = (size - 0.5).call("fma", log - 1, _stirling(size) - 0.5)
    result = (size < 8).pick((whole < 2).pick(series - log, series + log), large)
    reflected = -abs(size * _sin_pi(z) / math.pi).call("log") - result
    is_pole = (x <= 0) & x.equals(x.call("round"))
    return (is_pole | x.equals(math.inf)).pick(math.inf, (x < -0.5).pick(reflected, result))


def digamma(x: Term) -> Term:
    size, steps = (x < 0).pick(1 - x, x), _by_type(x, 4, 9)
    far = size + steps
    inverse, even = 1 / far, range(2, _by_type(x, 11, 19), 2)
    series = (inverse * inverse).polynomial([0, *(float(_bernoulli(n) / n) for n in even)])
    result = far.call("log") - inverse.call("fma", 0.5, series)
    for k in reversed(range(steps)):
        result = result - 1 / (size + k if k else size)
    is_pole = x.equals(x.call("round"))
    return (x < 0).pick(is_pole.pick(math.nan, result - math.pi * _cot_pi(x)), result)


def polygamma(n: int, x: Term) -> Term:
    """`n! zeta(n + 1, x)` but for its sign. Derivatives of the cotangent reflect it."""
    if n == 0:
        return digamma(x)
    size, steps = (x < 0).pick(1 - x, x), _by_type(x, 4, 9) + n // 2

    def scaled_power(q: Term, lowered: bool = False) -> Term:
        """`n! / q**(n + 1)`, or `q` times that. Neither part may overflow on its own."""
        factors = [k / q for k in range(1, n + 1)] + [1 / q] * (not lowered)
        return math.prod(factors[1:], start=factors[0])

    inverse = 1 / (size + steps)
    series = (inverse * inverse).polynomial([0, *_zeta_corrections(n + 1.0, _by_type(x, 6, 12))])
    result = scaled_power(size + steps, lowered=True) * inverse.call("fma", 0.5, series + 1 / n)
    for k in reversed(range(steps)):
        result = result + scaled_power(size + k)
    derivative = Polynomial([0, math.pi])
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([math.pi, 0, math.pi])
    periodic = _cot_pi(x).polynomial([float(c.real) for c in derivative.coef])
    result = (x < 0).pick(periodic - result if n % 2 else periodic + result, result)
    result = ((x <= 0) & x.equals(x.call("round"))).pick(math.inf, result)
    return result if n % 2 else -result


# Sums with a term for each place along a new first axis, in float64


def _total(g: GraphBuilder, terms: Term, axes: int = 1) -> Term:
    total = g.reduce("add", terms.value, range(axes))
    return g.term(g.reshape(total, total.shape[axes:]))


def zeta(g: GraphBuilder, s: Term, q: Term) -> Term:
    """Hurwitz's. The terms of a negative `q` are the difference of two more such sums."""
    dtype, rank, count = s.dtype, max(s.value.rank, q.value.rank), _by_type(s, 5, 11)
    s, q = s.to(FLOAT64), q.to(FLOAT64)
    fraction, part = q - q.call("floor"), g.term(g.iota(3, rank + 1))
    starts = part.equals(0).pick((q < 0).pick(fraction, q), 1 - part.equals(1).pick(fraction, q))
    step = g.term(g.iota(count + 1, rank)).to(FLOAT64)
    terms, tails = power(starts + step, -s), _zeta_tail(s, starts + count, count)
    terms = ((step < count) | terms.equals(0)).pick(terms, terms * tails)
    is_flipped = part.equals(2).differs((s * 0.5).call("floor").differs(s * 0.5))
    terms = part.equals(0).pick(terms, (q < 0).pick(is_flipped.pick(-terms, terms), 0))
    total = ((q < 0) & s.call("floor").differs(s)).pick(math.nan, _total(g, terms, 2))
    total = ((q <= 0) & q.call("floor").equals(q)).pick(math.inf, total)
    return (s < 1).pick(math.nan, s.equals(1).pick(math.inf, total)).to(dtype)


def incomplete_gamma(g: GraphBuilder, is_upper: bool, a: Term, x: Term) -> Term:
    """Regularised. Below 4 it is a power series, and from there the smaller tail is integrated.

    With `t = x exp(u)` the integrand falls from 1 at `u = 0`, so that one Gauss-Legendre rule, up
    to where it is negligible, serves every `a`.
    """
    dtype, rank, count = a.dtype, max(a.value.rank, x.value.rank), _by_type(a, 22, 34)
    a, x, depth = a.to(FLOAT64), x.to(FLOAT64), _by_type(a, 20, 37)

    def bend(u: Term) -> Term:
        """`exp(u) - 1 - u`."""
        series = u * u * u.polynomial([1 / math.factorial(n) for n in range(2, 16)])
        return (abs(u) < 0.5).pick(series, u.call("exp") - 1 - u)

    def fall(u: Term) -> Term:
        return (x - a) * u + x * bend(u)

    gap = abs(x - a)
    end = 2 * depth / (gap + (gap * gap + 2 * depth * x).call("sqrt"))
    end = (x < a).pick(-end, end)
    for _ in range(2):  # Newton's method
        end = end - (fall(end) - depth) / (x - a + x * (bend(end) + end))
    nodes, weights = (
        g.term(g.constant(y.reshape(-1, *(1,) * rank))) for y in legendre.leggauss(count)
    )
    integral = _total(g, (-fall(end * ((nodes + 1) * 0.5))).call("exp") * weights) * abs(end) * 0.5
    ratios = x / (a + (g.term(g.iota(count, rank)) + 1).to(FLOAT64))
    series = (1 + _total(g, g.term(g.add(ops.Scan("multiply", 0), ratios.value)))) / a
    # The logarithm of `x**a exp(-x) / gamma(a)`, whose terms cancel for a large `a`.
    excess = (x - a) / a
    log_ratio = (abs(excess) < 0.5).pick(log1p(excess), (x / a).call("log"))
    large = 0.5 * a.call("log") - a * bend(log_ratio) - _stirling(a)
    scale = (a < 8).pick(a * x.call("log") - x - lgamma(a), large).call("exp")
    tail = (scale * (x < 4).pick(series, integral)).call("at_most", 1)
    tail = scale.equals(0).pick(0, tail)
    result = ((x < a) | (x < 4)).equals(is_upper).pick(1 - tail, tail)
    for holds, lower in (  # The later of these win.
        (x.equals(math.inf), 1),
        (a.equals(math.inf), 0),
        (x.equals(0), 0),
        (a.equals(0), 1),
        ((a.equals(0) & ~(x > 0)) | (a.equals(math.inf) & a.equals(x)), math.nan),
        ((a < 0) | (x < 0), math.nan),
    ):
        result = holds.pick(1 - lower if is_upper else lower, result)
    return result.to(dtype)


# Modified Bessel functions


def bessel_i(order: int, is_scaled: bool, x: Term) -> Term:
    """Of order 0 or 1, perhaps times `exp(-|x|)`: by the power series, or the asymptotic one."""
    size, limit = abs(x), _by_type(x, 9, 19)
    # In these variables no coefficient overflows or underflows.
    near = ((limit / 2) ** 2 / (k * (k + order)) for k in range(1, _by_type(x, 18, 38)))
    far = (((2 * k - 1) ** 2 - 4 * order) / (8 * k * limit) for k in range(1, _by_type(x, 12, 30)))
    small = (size * size * limit**-2.0).polynomial([*accumulate(near, mul, initial=1.0)])
    small = small * (size * 0.5) if order else small
    large = (limit / size).polynomial([*accumulate(far, mul, initial=(2 * math.pi) ** -0.5)])
    large = large / size.call("sqrt")
    if is_scaled:
        result = (size < limit).pick(small * (-size).call("exp"), large)
    else:
        root = (size * 0.5).call("exp")
        result = (size < limit).pick(small, root * large * root)
    return x.call("sign_bit").pick(-result, result) if order else result
