"""Random numbers, as a pure function of a key that the caller draws for each call.

    element n of the graph's draw number s  =  threefry(key, s * 2**44 + n)

So no pass can merge or freeze two draws, calls share no state, and neither threads nor layouts
change a result. A loop or a branch gets a key of its own from the graph around it.
"""

import math
from collections.abc import Callable, Sequence

from tensmith.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Size, bounds, capacity, product
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node

_STREAM_BITS = 12  # of the counter's high word, which number the elements too
_SINE_TERMS = {FLOAT32: 7, FLOAT64: 11}
_LOW_31 = 2**31 - 1
_LOW_32 = 2**32 - 1


class Generator:
    """Adds draws to a graph. With no key, the first adds one, as the graph's last input."""

    def __init__(self, g: GraphBuilder, key: Node | None = None) -> None:
        self.g, self.streams = g, 0
        self.iteration: Node | None = None  # in a loop's body, its count
        self._key = key

    def take_key(self) -> Node:
        if self._key is None:
            self._key = self.g.add(ops.Key())
            if self.iteration:
                self._key = _joined(*self._hash(self.g.term(self.iteration))).value
        return self._key

    def split(self) -> Node:
        """The key for an inner graph."""
        key: Node = self.bits(()).value
        return key

    def words(self, shape: Shape) -> tuple[Term, Term]:
        """Two int32s of random bits for each element, from a new stream."""
        g = self.g
        self.take_key()
        return self._hash(g.term(g.reshape(g.add(ops.Iota(product(shape))), shape)))

    def uniform(self, shape: Shape, dtype: DType) -> Term:
        """Between 0 and 1, and never either."""
        return _fraction(dtype, *self.words(shape))

    def normal(self, shape: Shape, dtype: DType) -> Term:
        """By the Box-Muller transform."""
        if dtype == FLOAT32:
            u, v = (_fraction(dtype, word) for word in self.words(shape))
        else:
            u, v = self.uniform(shape, dtype), self.uniform(shape, dtype)
        return (u.call("log") * -2).call("sqrt") * _sine(v - 0.5)

    def exponential(self, shape: Shape, dtype: DType) -> Term:
        return -self.uniform(shape, dtype).call("log")

    def cauchy(self, shape: Shape, dtype: DType) -> Term:
        u = self.uniform(shape, dtype)
        return _sine(u - 0.5) / _sine(u.call("at_most", 1 - u))

    def below(self, shape: Shape, limit: Size | Node) -> Term:
        """An int64 from 0 up to a positive `limit`."""
        low, high = self.words(shape)
        bound = self.g.term(limit if isinstance(limit, Node) else self.g.literal(limit, INT64))
        if isinstance(limit, Node) or largest(limit) > _LOW_31:
            return (_joined(low, high) & 2**63 - 1).call("remainder", bound)
        # The whole part of `limit` times a fraction of 64 bits, which needs no division.
        carry = (low.to(INT64) & _LOW_32) * bound >> 32
        return (high.to(INT64) & _LOW_32) * bound + carry >> 32

    def bits(self, shape: Shape) -> Term:
        """Any int64."""
        return _joined(*self.words(shape))

    def permutation(self, count: Size) -> Node:
        choices = self.g.term(self.g.iota(count)).to(FLOAT64) + 1
        picks = (self.uniform((count,), FLOAT64) * choices).to(INT64)
        return self.g.add(ops.Shuffle(), picks.value)

    def by_rejection(self, propose: Callable[..., tuple[Term, Term]], *parameters: Term) -> Term:
        """For each element, the first accepted value of `propose(generator, *parameters)`."""
        g, first, body = self.g, parameters[0].value, GraphBuilder()
        body.origins, inner = g.origins, Generator(body)
        inner.iteration = body.input("", INT64, ())
        start = [first, g.full(first.shape, False, BOOL), *(x.value for x in parameters)]
        old, was_done, *given = (body.term(body.input("", x.dtype, x.shape)) for x in start)
        value, is_accepted = propose(inner, *given)
        is_done = was_done | is_accepted
        is_open = body.reduce("maximum", (~is_done).value, range(first.rank))
        results = body.reshape(is_open, ()), was_done.pick(old, value).value, is_done.value
        loop = ops.Loop((body.finish(results),), 2, None)
        return g.term(g.results(loop, g.literal(True, BOOL), *start, self.split())[0])

    def _hash(self, position: Term) -> tuple[Term, Term]:
        assert self._key is not None
        key, stream = self.g.term(self._key), self.streams << 32 + _STREAM_BITS
        self.streams += 1
        return key.call("threefry_0", stream, position), key.call("threefry_1", stream, position)


def inner_keys(outer: Generator, inner: Sequence[Generator]) -> list[Node]:
    """The last operand of a loop or a branch, if any of its graphs draws. Then all take a key."""
    if not any(x.streams for x in inner):
        return []
    for x in inner:
        x.take_key()
    return [outer.split()]


def largest(size: Size) -> int:
    return bounds(capacity(size))[1]


def _joined(low: Term, high: Term) -> Term:
    return high.to(INT64) << 32 | (low.to(INT64) & _LOW_32)


def _fraction(dtype: DType, word: Term, more: Term | None = None) -> Term:
    """The middle of one of 2**31 equal parts of (0, 1), or in float64 of 2**52."""
    assert word.dtype == INT32
    whole = (word & _LOW_31).to(dtype)
    if dtype == FLOAT32:
        return ((whole + 0.5) * 2.0**-31).call("at_most", 1 - 2.0**-24)
    assert more is not None
    return (whole + ((more & 2**21 - 1).to(dtype) + 0.5) * 2.0**-21) * 2.0**-31


def _sine(x: Term) -> Term:
    """sin(pi * x) up to |x| = 1/2. It saves the costly reduction of the argument in "sin"."""
    orders = range(1, 2 * _SINE_TERMS[x.dtype], 2)
    series = [(-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in orders]
    return x * (x * x).polynomial(series)
