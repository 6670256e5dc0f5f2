"""Functions that follow from exp, log, tanh, sin, cos and atan without losing precision."""

import math

from tensmith.core.terms import Term
from tensmith.graph.formulas import with_sign_of
from tensmith.graph.special import log1p

_HUGE = 1e9  # beside which 1 is lost in a square


def expm1(x: Term) -> Term:
    t = (x * 0.5).call("tanh")
    return (abs(x) < 0.5).pick((t + t) / (1 - t), x.call("exp") - 1)


def logarithm(base: int, x: Term) -> Term:
    """Exact for a power of the base, so that its floor or ceiling is right."""
    result = x.call("log") * (1 / math.log(base))
    whole = result.call("round")
    size, exact = abs(whole), x.call("at_least", 1).call("at_most", 1)
    for bit in reversed(range(5 if base == 10 else 7)):
        has_bit = size >= 2**bit
        size, exact = (
            has_bit.pick(size - 2**bit, size),
            has_bit.pick(exact * float(base**2**bit), exact),
        )
    return (whole < 0).pick(1 / exact, exact).equals(x).pick(whole, result)


def tan(x: Term) -> Term:
    return x.call("sin") / x.call("cos")


def asin(x: Term) -> Term:
    return (x / ((1 - x) * (1 + x)).call("sqrt")).call("atan")


def acos(x: Term) -> Term:
    return 2 * ((1 - x) / (1 + x)).call("sqrt").call("atan")


def atanh(x: Term) -> Term:
    return with_sign_of(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def atan2(y: Term, x: Term) -> Term:
    up, across = abs(y), abs(x)
    slope = (up.equals(0) & across.equals(0)).pick(0, up.equals(across).pick(1, up / across))
    angle = slope.call("atan")
    return with_sign_of(x.call("sign_bit").pick(math.pi - angle, angle), y)


def _half_exp(x: Term) -> Term:
    """exp(x) / 2, which is finite for a little longer than exp(x)."""
    root = (x * 0.5).call("exp")
    return root * 0.5 * root


def sinh(x: Term) -> Term:
    grown, half = expm1(abs(x)), _half_exp(abs(x))
    small = 0.5 * (grown + grown / (grown + 1))
    return with_sign_of((abs(x) < 1).pick(small, half - 0.25 / half), x)


def cosh(x: Term) -> Term:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def asinh(x: Term) -> Term:
    size = abs(x)
    small = log1p(size + size * size / (1 + (1 + size * size).call("sqrt")))
    return with_sign_of((size < _HUGE).pick(small, size.call("log") + math.log(2)), x)


def acosh(x: Term) -> Term:
    small = log1p(x - 1 + (x - 1).call("sqrt") * (x + 1).call("sqrt"))
    return (x < _HUGE).pick(small, x.call("log") + math.log(2))


def hypot(a: Term, b: Term) -> Term:
    large, small = abs(a).call("maximum", abs(b)), abs(a).call("minimum", abs(b))
    ratio = large.equals(0).pick(0, small / large)
    is_infinite = abs(a).equals(math.inf) | abs(b).equals(math.inf)
    return is_infinite.pick(math.inf, large * ratio.call("fma", ratio, 1).call("sqrt"))
