"""Distributions that need a search or a rejection loop. Parameters are valid, and in float64."""

import math

from tensmith.core.dtypes import FLOAT64, INT64
from tensmith.core.symbolic import Size
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.random import Generator, largest

_SMALL_RATE = 10  # PTRS is exact from here on
_MOST_EVENTS = 48  # At a smaller rate, more are rarer than the smallest uniform number.


def with_replacement(random: Generator, weights: Node, count: Size) -> Node:
    """`count` positions in each row of a matrix, by a binary search of its running sums."""
    g, (rows, length) = random.g, weights.shape
    sums = g.add(ops.Scan("add", 1), weights)
    target = random.uniform((rows, count), FLOAT64) * g.term(g.slice(sums, 1, length - 1, 1))
    found = g.term(g.full((rows, count), 0, INT64))
    for bit in reversed(range((largest(length) - 1).bit_length())):
        further = found + 2**bit
        place = further.call("at_most", length) - 1
        is_passed = g.term(g.take(sums, [g.iota(rows, 1), place.value])) <= target
        found = ((further < length) & is_passed).pick(further, found)
    positions: Node = found.value
    return positions


def without_replacement(random: Generator, weights: Node, count: Size) -> Node:
    """The first to finish, where each position takes an exponential time at its own rate."""
    speeds = random.g.term(weights) / random.exponential(weights.shape, FLOAT64)
    return random.g.add(ops.Order(True, count), speeds.value)


def gamma(random: Generator, alpha: Term) -> Term:
    """Marsaglia and Tsang (2000). A shape under 1 is raised by 1, and the result scaled down."""

    def propose(inner: Generator, d: Term) -> tuple[Term, Term]:
        x = inner.normal(d.value.shape, FLOAT64)
        root = x / (d * 9).call("sqrt") + 1
        v = root * root * root
        bound = x * x * 0.5 + d * (1 - v + v.call("log"))
        # Written so that a NaN in `d` ends the loop.
        return d * v, ~((v <= 0) | (-inner.exponential(d.value.shape, FLOAT64) >= bound))

    is_small = alpha < 1
    scale = (-random.exponential(alpha.value.shape, FLOAT64) / alpha).call("exp")
    value = random.by_rejection(propose, is_small.pick(alpha + 1, alpha) - 1 / 3)
    return is_small.pick(value * scale, value)


def poisson(random: Generator, rate: Term) -> Term:
    """By inversion for a small rate, and else by Hörmann's transformed rejection, PTRS (1993)."""
    shape = rate.value.shape

    def propose(inner: Generator, rate: Term) -> tuple[Term, Term]:
        u, v = inner.uniform(shape, FLOAT64) - 0.5, inner.uniform(shape, FLOAT64)
        b, edge = rate.call("sqrt") * 2.53 + 0.931, 0.5 - abs(u)
        a = b * 0.02483 - 0.059
        k = ((a * 2 / edge + b) * u + rate + 0.43).call("floor")
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
        is_under = height.call("log") <= k * rate.call("log") - rate - _log_factorial(k)
        is_in_box = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        return k, is_in_box | ((k >= 0) & is_under) | (rate < _SMALL_RATE)

    mass = (-rate).call("exp")
    left = random.uniform(shape, FLOAT64) - mass
    count = (left > 0).to(FLOAT64)
    for events in range(1, _MOST_EVENTS):
        mass = mass * rate * (1 / events)
        left = left - mass
        count = count + (left > 0).to(FLOAT64)
    return (rate < _SMALL_RATE).pick(count, random.by_rejection(propose, rate))


def _log_factorial(k: Term) -> Term:
    """By Stirling's series for (k + 4)!, within 1e-8."""
    n = k + 5
    tail = (1 / (n * n)).polynomial([1 / 12, -1 / 360, 1 / 1260]) / n
    excess = ((k + 1) * (k + 2) * (k + 3) * (k + 4)).call("log")
    return (n - 0.5) * n.call("log") - n + math.log(2 * math.pi) / 2 + tail - excess
