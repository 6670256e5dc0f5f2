"""Functions that every front end offers, in terms of the primitive operators."""

import math
from collections.abc import Sequence

from tensmith.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT8
from tensmith.core.shapes import dense_strides
from tensmith.core.symbolic import product
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node

_LARGEST_UNROLLED_POWER = 64


def sigmoid(x: Term) -> Term:
    return 1 / ((-x).call("exp") + 1)


def gelu(x: Term, by_tanh: bool) -> Term:
    if by_tanh:
        factor = math.sqrt(2 / math.pi)
        step = (x * (x * x).call("fma", 0.044715 * factor, factor)).call("tanh")
    else:
        step = (x * math.sqrt(0.5)).call("erf")
    return x * step.call("fma", 0.5, 0.5)


def ceil(x: Term) -> Term:
    return -(-x).call("floor") if x.dtype in FLOATS else x


def sign(x: Term) -> Term:
    return x if x.dtype == BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def with_sign_of(size: Term, x: Term) -> Term:
    return x.call("sign_bit").pick(-abs(size), abs(size))


def rounds_up(rest: Term, b: Term) -> Term:
    """Whether the quotient that left this remainder was rounded up, towards zero."""
    return rest.differs(0) & (rest < 0).differs(b < 0)


def modulo(a: Term, b: Term) -> Term:
    """With the sign of the divisor."""
    rest = a.call("remainder", b)
    return rounds_up(rest, b).pick(rest + b, rest)


def shift(is_left: bool, x: Term, count: Term) -> Term:
    """A count that is negative, or not below the width, shifts everything out."""
    last = 8 * x.dtype.itemsize - 1
    fits = (count >= 0) & (count <= last)
    safe = fits.pick(count, last)
    if is_left or x.dtype == UINT8:
        return fits.pick(x << safe if is_left else x >> safe, 0)
    return x >> safe


def plain_power(x: Term, exponent: float) -> Term | None:
    """For the exponents that need no logarithm."""
    if abs(exponent) == 0.5:
        return x.call("sqrt") if exponent > 0 else 1 / x.call("sqrt")
    if exponent and -3 <= exponent <= _LARGEST_UNROLLED_POWER and exponent == int(exponent):
        result = _whole_power(x, abs(int(exponent)))
        return result if exponent > 0 else 1 / result
    return None


def _whole_power(x: Term, exponent: int) -> Term:
    if exponent == 1:
        return x
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def power(x: Term, y: Term) -> Term:
    if x.dtype not in FLOATS:
        result, square = (y & 1).equals(0).pick(1, x), x
        for bit in range(1, 8 * x.dtype.itemsize):
            square = square * square
            result = (y >> bit & 1).equals(0).pick(result, result * square)
        return ((y < 0) & abs(x).differs(1)).pick(0, result)
    # In float64, because the error of the logarithm grows with the result's exponent.
    size = (y.to(FLOAT64) * abs(x).to(FLOAT64).call("log")).call("exp").to(x.dtype)
    if x.dtype == FLOAT64:
        size = _exact_where_possible(abs(x), y, size)
    size = (y.equals(0) | x.equals(1) | (x.equals(-1) & y.equals(y))).pick(1, size)
    is_whole = y.call("floor").equals(y)
    is_odd = is_whole & (y * 0.5).call("floor").differs(y * 0.5)
    result = (x.call("sign_bit") & is_odd).pick(-size, size)
    return ((x < 0) & (x > -math.inf) & ~is_whole).pick(math.nan, result)


def _exact_where_possible(x: Term, y: Term, rough: Term) -> Term:
    """float64 has no wider type to round from, and `(2 ** n).long()` must not be one too few.

    So whole and half exponents are multiplied out, wherever that is as accurate as the logarithm.
    """
    left, result, squares = abs(y), x.call("at_least", 1).call("at_most", 1), [x]
    for _ in range(9):
        squares.append(squares[-1] * squares[-1])
    for bit, square in reversed(list(enumerate([x.call("sqrt"), *squares], -1))):
        has_bit = left >= 2.0**bit
        left, result = has_bit.pick(left - 2.0**bit, left), has_bit.pick(result * square, result)
    is_accurate = ((x >= 2) | (x <= 0.5) | (abs(y) < 16)) & (result > 2.0**-1022)
    is_taken = left.equals(0) & is_accurate & (result < math.inf)
    return is_taken.pick((y < 0).pick(1 / result, result), rough)


def mean(g: GraphBuilder, x: Node, axes: Sequence[int]) -> Node:
    return g.apply("divide", g.reduce("add", x, axes), product(x.shape[axis] for axis in axes))


def moments(g: GraphBuilder, x: Node, axes: Sequence[int]) -> tuple[Term, Term, Term]:
    """The deviations from the mean along the axes, the mean, and the biased variance.

    This is the corrected two-pass algorithm. A sum's rounding leaves the mean a little off, which
    is all the variance that a constant row seems to have. The mean of the deviations is that error.
    """
    rough = g.term(mean(g, x, axes))
    deviation = g.term(x) - rough
    error, square = (g.term(mean(g, y.value, axes)) for y in (deviation, deviation * deviation))
    centre = rough + error
    return g.term(x) - centre, centre, (square - error * error).call("at_least", 0)


def standardise(g: GraphBuilder, x: Node, axes: Sequence[int], epsilon: float) -> tuple[Node, ...]:
    """With zero mean and unit variance along the axes; then the mean, and what scaled it."""
    deviation, centre, variance = moments(g, x, axes)
    scale = 1 / (variance + epsilon).call("sqrt")
    return (deviation * scale).value, centre.value, scale.value


def below_peak(g: GraphBuilder, x: Node, axes: Sequence[int]) -> Node:
    return g.apply("subtract", x, g.reduce("maximum", x, axes))


def softmax(g: GraphBuilder, x: Node, axes: Sequence[int]) -> Node:
    weights = g.apply("exp", below_peak(g, x, axes))
    return g.apply("multiply", weights, g.apply("divide", 1, g.reduce("add", weights, axes)))


def extreme(g: GraphBuilder, function: str, x: Node, axis: int) -> tuple[Node, Node]:
    """The extreme along an axis, and the first place that has it. A NaN beats every number."""
    best = g.reduce(function, x, [axis])
    found = g.apply("equal", x, best)
    if x.dtype in FLOATS:
        found = g.apply("or", found, g.apply("not_equal", x, x))
    places = g.apply("select", found, g.positions(x, axis), g.literal(x.shape[axis], INT64))
    return best, g.reduce("minimum", places, [axis])


def patches(g: GraphBuilder, x: Node, window: ops.Window) -> Node:
    """`[N, C, ...]` as `[N, C, *taps, *positions]`."""
    batch, channel, *strides = dense_strides(x.shape, range(x.rank))
    steps = [
        n * s
        for factors in (window.dilation, window.stride)
        for n, s in zip(factors, strides, strict=True)
    ]
    shape = (*x.shape[:2], *window.size, *window.positions(x.shape))
    return g.add(ops.Strided(shape, (batch, channel, *steps)), x)


def per_channel(g: GraphBuilder, values: Node, rank: int) -> Node:
    """One value for each channel, shaped to broadcast along axis 1."""
    return g.reshape(values, (values.type.size, *(1,) * (rank - 2)))
