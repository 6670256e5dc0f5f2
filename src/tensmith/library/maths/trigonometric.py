"""sin, cos and atan, by Taylor series on a reduced argument."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from tensmith.core.dtypes import FLOAT32, FLOAT64, INT32
from tensmith.core.terms import Term
from tensmith.kernel.builder import KernelBuilder
from tensmith.library.maths.bits import FORMATS, bits_of, reinterpret, with_sign_of
from tensmith.library.maths.exact import across

_TERMS = {FLOAT32: 6, FLOAT64: 10}
_ATAN_TERMS = {FLOAT32: 10, FLOAT64: 22}

_PIECE_BITS = 26  # so that a piece of 2/pi times half of a float64 is exact
_PIECES = 8  # enough for every float32
_LARGEST_FLOAT64 = 2.0**96
_NEAR = 6400  # under 2**12 quarter turns, whose product with a piece of 12 bits is exact


def _two_over_pi(bits: int) -> int:
    """That many bits after the point, by Machin's formula."""
    one = 1 << (bits + 32)

    def arc_cotangent(n: int) -> int:
        return sum((-1) ** i * (one // n ** (2 * i + 1) // (2 * i + 1)) for i in range(bits))

    return (2 * one << bits) // (16 * arc_cotangent(5) - 4 * arc_cotangent(239))


def _pieces(number: Fraction, widths: Sequence[int]) -> list[float]:
    """Floats of so many bits each, which add up to a number near 1."""
    pieces: list[float] = []
    for bits in accumulate(widths):
        pieces.append(math.ldexp(math.floor(number * 2**bits), -bits))
        number -= Fraction(pieces[-1])
    return pieces


_EXACT = Fraction(_two_over_pi(_PIECE_BITS * _PIECES), 1 << _PIECE_BITS * _PIECES)
_TWO_OVER_PI = _pieces(_EXACT, [_PIECE_BITS] * _PIECES)
_HALF_PI = _pieces(1 / _EXACT, (11, 12, 12, 12, 24))


def sine(shift: int, k: KernelBuilder, x: Term) -> Term:
    """The sine of `x` plus `shift` quarter turns."""
    size = abs(x)
    if x.dtype == FLOAT64:
        too_large = (size > _LARGEST_FLOAT64) & (size < math.inf)
        k.check(too_large.value, f"{k.origin}: a float64 angle is over {_LARGEST_FLOAT64:.0e}")
    quarters, angle = (_reduced_if_near if x.dtype == FLOAT32 else _reduced)(k, size)
    square, orders = angle * angle, range(_TERMS[x.dtype])
    sin = angle * square.polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in orders])
    cos = square.polynomial([(-1) ** n / math.factorial(2 * n) for n in orders])
    quarters = quarters + shift
    result = (quarters & 1).equals(0).pick(sin, cos)
    result = (quarters & 2).equals(0).pick(result, -result)
    return result if shift else with_sign_of(k, result, x)


def _reduced_if_near(k: KernelBuilder, size: Term) -> tuple[Term, Term]:
    """Cody and Waite's reduction, in float32. `_reduced` runs only if some lane needs it."""
    magic = FORMATS[FLOAT32].magic
    shifted, angle = size * (2 / math.pi) + magic, size
    for piece in _HALF_PI:
        angle = (shifted - magic).call("fma", -piece, angle)
    results = [
        size.like(k.variable(x.value, size.value.vector)) for x in (bits_of(k, shifted), angle)
    ]
    is_far = size > _NEAR
    for _ in k.provided((across(k, "or", is_far) if size.value.vector else is_far).value):
        for result, far in zip(results, _reduced(k, size), strict=True):
            k.assign(result.value, is_far.pick(far, result).value)
    return results[0], results[1]


def _reduced(k: KernelBuilder, size: Term) -> tuple[Term, Term]:
    """The nearest count of quarter turns, of which the low two bits are right, and the rest.

    Each partial product of `size * 2/pi` is exact, and loses its whole turns before it is added.
    """
    parts = [size.to(FLOAT64)]
    if size.dtype == FLOAT64:
        high = reinterpret(k, bits_of(k, size) & -(1 << _PIECE_BITS), FLOAT64)
        parts = [high, size - high]
    magic = FORMATS[FLOAT64].magic
    whole = fraction = size.like(k.immediate(0, FLOAT64))
    for piece in _TWO_OVER_PI:
        for part in parts:
            product = part * piece
            for _ in range(2):  # Of a huge product, the first round may leave a multiple of 4.
                product = product - (product + 4 * magic - 4 * magic)
            nearest = fraction + product + magic - magic
            whole, fraction = whole + nearest, fraction + (product - nearest)
    angle = (size < math.pi / 4).pick(size, (fraction * (math.pi / 2)).to(size.dtype))
    return bits_of(k, whole + magic).to(INT32), angle


def atan(k: KernelBuilder, x: Term) -> Term:
    size = abs(x)
    is_large, is_small = size > math.tan(3 * math.pi / 8), size < math.tan(math.pi / 8)
    above = is_large.pick(-1, is_small.pick(size, size - 1))
    t = above / is_large.pick(size, is_small.pick(1, size + 1))
    rest = t * (t * t).polynomial([(-1) ** n / (2 * n + 1) for n in range(_ATAN_TERMS[x.dtype])])
    return with_sign_of(
        k, is_large.pick(rest + math.pi / 2, is_small.pick(rest, rest + math.pi / 4)), x
    )
