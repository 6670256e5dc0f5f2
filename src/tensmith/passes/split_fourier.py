"""Reduces any Fourier transform to short ones, of which the kernel does one in each lane.

a long one, or too few     ->   Cooley and Tukey's: columns, twiddle factors, rows
a large prime, or dynamic  ->   Bluestein's: a convolution with a chirp, at a handier length
a real one of those kinds  ->   a complex one, of half the length if that is whole
"""

import functools
import itertools
import math
from dataclasses import replace

from tensmith.core.complex import Complex, untangled
from tensmith.core.dtypes import FLOAT32, FLOAT64, DType
from tensmith.core.machine import Machine
from tensmith.core.shapes import replaced
from tensmith.core.symbolic import Size, at_most, bounds, maximum, minimum, product, typical
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.pairs import interleave, paired, unpaired
from tensmith.graph.rewrite import rewrite

_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)  # The code for a radix grows as its square.
_NEVER_SPLIT = 128  # points
_ROUNDING = 1.5 * 2**52  # A float64 of this size has no bits after the point.
_TAYLOR_TERMS = {FLOAT32: 7, FLOAT64: 12}


def split_fourier(graph: Graph, machine: Machine) -> Graph:
    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if type(node.op) is not ops.Fourier:
            return None
        return _Splitter(g, machine, node.dtype).transform(node.op, *operands)

    return rewrite(graph, rule)


class _Splitter:
    def __init__(self, g: GraphBuilder, machine: Machine, dtype: DType) -> None:
        self.g, self.machine, self.dtype = g, machine, dtype
        self._powers, self._twiddles = map(functools.cache, (self._new_powers, self._new_twiddles))

    def transform(self, op: ops.Fourier, *parts: Node) -> Node:
        g, length = self.g, op.length
        if self._is_short(op, parts[0]):
            return self._short(op, *parts)
        if op.is_real and length % 2 == 0 and at_most(4, length):
            return (self._to_halves if op.is_inverse else self._from_halves)(op, *parts)
        if op.is_real:
            return (self._to_real if op.is_inverse else self._from_real)(op, *parts)
        z = Complex(*map(g.term, parts))
        if not (isinstance(length, int) and _is_smooth(length, _PRIMES)):
            return self._bluestein(op, z)
        columns = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        return self._in_two_steps(op, z, length // columns, columns)

    def _is_short(self, op: ops.Fourier, x: Node) -> bool:
        if not isinstance(op.length, int) or (op.is_real and op.length % 2):
            return False
        points, lanes = op.length // (1 + op.is_real), self.machine.lanes
        fills_lanes = 2 * typical(product(replaced(x.shape, op.axis, 1))) >= lanes
        fits = 4 * points * lanes * self.dtype.itemsize <= self.machine.cache_bytes
        return _is_smooth(points, _PRIMES) and (points <= _NEVER_SPLIT or (fills_lanes and fits))

    def _short(self, op: ops.Fourier, *parts: Node) -> Node:
        g = self.g
        return g.add(ops.ShortFourier(**vars(op)), *parts, self._powers(op.length, op.length, 0))

    def _in_two_steps(self, op: ops.Fourier, z: Complex, rows: Size, columns: Size) -> Node:
        """Dynamic factors are powers of two."""
        g, axis, shape = self.g, op.axis, z.real.value.shape
        step = self.transform if isinstance(op.length, int) else self._short
        trailing, matrix = len(shape) - axis - 1, (*shape[:axis], rows, columns, *shape[axis + 1 :])
        first = step(replace(op, length=rows), *(g.reshape(x.value, matrix) for x in z.parts))
        is_shared = product(shape) != op.length or not isinstance(op.length, int)
        twiddles = self._twiddles(rows, columns, trailing, is_shared)
        z = unpaired(g, first).rotated(twiddles.conjugate() if op.is_inverse else twiddles)
        second = step(replace(op, axis=axis + 1, length=columns), *(x.value for x in z.parts))
        return g.reshape(g.move_axis(second, axis, axis + 1), (*shape, 2))

    def _bluestein(self, op: ops.Fourier, z: Complex) -> Node:
        """As 2jk = j^2 + k^2 - (k - j)^2, the sum over j is a convolution."""
        g, axis, n = self.g, op.axis, op.length
        trailing = z.real.value.rank - axis - 1
        if isinstance(n, int):
            factors, room = None, next(m for m in itertools.count(2 * n - 1) if _is_handy(m))
        else:
            factors = _powers_of_two(2 * n - 1)
            room = product(factors)

        def spectrum(x: Complex, along: int, is_inverse: bool = False) -> Complex:
            whole = ops.Fourier(along, room, is_inverse)
            if factors:
                return unpaired(g, self._in_two_steps(whole, x, *factors))
            return unpaired(g, self.transform(whole, x.real.value, x.imag.value))

        def chirp(j: Term) -> Complex:
            roots = self._roots((j * j).call("remainder", 2 * n).to(FLOAT64), 2 * n)
            return unpaired(g, interleave(g, roots.conjugate() if op.is_inverse else roots))

        short, place = chirp(g.term(g.iota(n, trailing))), g.term(g.iota(room, trailing))
        taps = spectrum(chirp(place.call("minimum", room - place)).conjugate(), 0)
        taps = taps.scaled(1 / g.term(g.literal(room, self.dtype)))
        margins = [(0, room - n), *[(0, 0)] * trailing]
        z = Complex(*(g.term(g.pad(x.value, margins)) for x in z.rotated(short).parts))
        z = spectrum(spectrum(z, axis).rotated(taps), axis, True)
        return paired(g, self._slice(z, axis, 0, n).rotated(short))

    def _from_halves(self, op: ops.Fourier, x: Node) -> Node:
        g, axis, half = self.g, op.axis, op.length // 2
        samples = (g.slice(x, axis, start, half, 2) for start in range(2))
        z = unpaired(g, self.transform(ops.Fourier(axis, half), *samples))
        a, b = self._slice(z, axis, 0, 1).parts
        zero = g.term(g.literal(0, self.dtype))
        roots = self._slice(self._half_turn(op, x.rank), 0, 1, half - 1)
        low, high = self._slice(z, axis, 1, half - 1), self._slice(z, axis, half - 1, half - 1, -1)
        bins = Complex(a + b, zero), untangled(low, high, roots, False)[0], Complex(a - b, zero)
        return g.concat([paired(g, y) for y in bins], axis)

    def _to_halves(self, op: ops.Fourier, *parts: Node) -> Node:
        g, axis, half, shape = self.g, op.axis, op.length // 2, parts[0].shape
        z, is_first = Complex(*map(g.term, parts)), self._count(half, len(shape) - axis - 1) < 1
        ends = self._slice(z, axis, 0, half), self._slice(z, axis, half, half, -1)
        low, high = (Complex(y.real, is_first.pick(0, y.imag)) for y in ends)
        z = untangled(low, high, self._half_turn(op, len(shape)), True)[0]
        pairs = self.transform(ops.Fourier(axis, half, True), z.real.value, z.imag.value)
        return g.reshape(g.move_axis(pairs, -1, axis + 1), replaced(shape, axis, op.length))

    def _from_real(self, op: ops.Fourier, x: Node) -> Node:
        g, zero = self.g, self.g.full(x.shape, 0, self.dtype)
        whole = self.transform(replace(op, is_real=False), x, zero)
        z = self._slice(unpaired(g, whole), op.axis, 0, op.bins)
        return paired(g, Complex(z.real, self._is_real_bin(op, x.rank).pick(0, z.imag)))

    def _to_real(self, op: ops.Fourier, real: Node, imag: Node) -> Node:
        """A bin and its mirror image add up to twice the real part of either."""
        g, is_alone = self.g, self._is_real_bin(op, real.rank)
        a, b = g.term(real), g.term(imag)
        margins = [(0, op.length - op.bins), *[(0, 0)] * (real.rank - op.axis - 1)]
        parts = (
            g.pad(x.value, margins) for x in (is_alone.pick(a, a + a), is_alone.pick(0, b + b))
        )
        result: Node = unpaired(g, self.transform(replace(op, is_real=False), *parts)).real.value
        return result

    def _is_real_bin(self, op: ops.Fourier, rank: int) -> Term:
        k = self._count(op.bins, rank - op.axis - 1)
        return k.equals(0) | (k + k).equals(op.length)

    def _count(self, extent: Size, trailing: int) -> Term:
        return self.g.term(self.g.iota(extent, trailing)).to(FLOAT64)

    def _slice(self, z: Complex, axis: int, start: Size, length: Size, step: int = 1) -> Complex:
        return Complex(*(x.like(self.g.slice(x.value, axis, start, length, step)) for x in z.parts))

    def _half_turn(self, op: ops.Fourier, rank: int) -> Complex:
        return unpaired(self.g, self._powers(op.length // 2, op.length, rank - op.axis - 1))

    def _new_powers(self, count: Size, whole: Size, trailing: int) -> Node:
        return interleave(self.g, self._roots(self._count(count, trailing), whole))

    def _new_twiddles(self, rows: Size, columns: Size, trailing: int, is_shared: bool) -> Complex:
        """Those that serve one transform are better computed as it reads them than stored."""
        turns = self._count(rows, trailing + 1) * self._count(columns, trailing)
        roots = self._roots(turns, rows * columns)
        return unpaired(self.g, interleave(self.g, roots)) if is_shared else roots

    def _roots(self, turns: Term, whole: Size) -> Complex:
        """exp(-2 pi i turns / whole), for `turns` from 0 to `whole`.

        With no range to reduce, a Taylor series in half the angle costs a tenth of `sin` and `cos`.
        That matters where a table would be too large to fold.
        """
        step = 1 / turns.like(self.g.literal(whole, FLOAT64))
        nearest = turns * step + _ROUNDING - _ROUNDING
        half = (turns - nearest * whole) * (step * -math.pi)
        square, orders = half * half, range(_TAYLOR_TERMS[self.dtype])
        sin = half * square.polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in orders])
        cos = square.polynomial([(-1) ** n / math.factorial(2 * n) for n in orders])
        return Complex((1 - 2 * sin * sin).to(self.dtype), (2 * sin * cos).to(self.dtype))


def _is_smooth(n: int, primes: tuple[int, ...]) -> bool:
    return math.prod(primes) ** n.bit_length() % n == 0


def _is_handy(n: int) -> bool:
    return n % 8 == 0 and _is_smooth(n, (2, 3, 5))


def _powers_of_two(least: Size) -> tuple[Size, Size]:
    """Two that are nearly equal, whose product is the first that is not below `least`."""

    def power(start: int) -> Size:
        bits = range(start, bounds(least)[1].bit_length(), 2)
        steps = (minimum((least - 1) // 2**bit, 1) * 2 ** (bit // 2 + 1) for bit in bits)
        return functools.reduce(maximum, steps, 1)

    return power(0), power(1)
