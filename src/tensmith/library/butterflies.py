"""Fourier transforms of a few points, as straight-line code."""

import cmath
import math
from collections.abc import Sequence

from tensmith.core.complex import Complex
from tensmith.core.terms import Term


def radices(length: int, registers: int) -> list[int]:
    """The factors of a length, one for each pass. A butterfly should fit in the registers."""
    factors = []
    for radix in (*[8] * (registers >= 32), 4, *range(2, length + 1)):
        while length % radix == 0:
            factors.append(radix)
            length //= radix
    if 2 in factors and (odd := next((n for n in (3, 5) if n in factors), None)):
        factors.remove(2)
        factors[factors.index(odd)] *= 2
    return factors


def butterfly(points: Sequence[Complex]) -> list[Complex]:
    """The forward transform."""
    if len(points) % 2:
        return _odd(points)
    even, odd = butterfly(points[::2]), butterfly(points[1::2])
    pairs = [
        (a, _turned(b, k, len(points))) for k, (a, b) in enumerate(zip(even, odd, strict=True))
    ]
    return [*(a + b for a, b in pairs), *(a - b for a, b in pairs)]


def _turned(z: Complex, k: int, n: int) -> Complex:
    if k == 0:
        return z
    if 4 * k == n:
        return z.over_i()
    root, (a, b) = cmath.exp(-2j * math.pi * k / n), z.parts
    return Complex(
        a.call("fma", root.real, b * -root.imag), a.call("fma", root.imag, b * root.real)
    )


def _odd(points: Sequence[Complex]) -> list[Complex]:
    """Points j and n - j meet the same cosine and opposite sines, as do bins k and n - k."""
    n, first = len(points), points[0]
    halves = range(1, n // 2 + 1)
    sums, gaps = [points[j] + points[-j] for j in halves], [points[j] - points[-j] for j in halves]
    bins = [sum(sums, first)] * n
    for k in halves:
        angles = [2 * math.pi * (j * k % n) / n for j in halves]
        cosines, sines = list(map(math.cos, angles)), list(map(math.sin, angles))
        even = _weighted(first, sums, cosines)
        odd = _weighted(gaps[0].scaled(sines[0]), gaps[1:], sines[1:]).over_i()
        bins[k], bins[-k] = even + odd, even - odd
    return bins


def _weighted(total: Complex, points: Sequence[Complex], weights: Sequence[float]) -> Complex:
    def add(x: Term, weight: float, to: Term) -> Term:
        return x.call("fma", weight, to)

    for z, weight in zip(points, weights, strict=True):
        total = Complex(add(z.real, weight, total.real), add(z.imag, weight, total.imag))
    return total
