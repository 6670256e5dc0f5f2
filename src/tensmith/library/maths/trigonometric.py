"""sin, cos and atan, by Taylor series on a reduced argument."""

import math

from tensmith.core.dtypes import FLOAT32, FLOAT64, INT32
from tensmith.core.terms import Term
from tensmith.kernel.builder import KernelBuilder
from tensmith.library.maths.bits import FORMATS, bits_of, reinterpret, with_sign_of

_TERMS = {FLOAT32: 6, FLOAT64: 10}
_ATAN_TERMS = {FLOAT32: 10, FLOAT64: 22}

_PIECE_BITS = 26  # so that a piece of 2/pi times half of a float64 is exact
_PIECES = 8  # enough for every float32
_LARGEST_FLOAT64 = 2.0**96


def _two_over_pi(bits: int) -> int:
    """That many bits after the point, by Machin's formula."""
    one = 1 << (bits + 32)

    def arc_cotangent(n: int) -> int:
        return sum((-1) ** i * (one // n ** (2 * i + 1) // (2 * i + 1)) for i in range(bits))

    return (2 * one << bits) // (16 * arc_cotangent(5) - 4 * arc_cotangent(239))


_DIGITS = _two_over_pi(_PIECE_BITS * _PIECES)
_TWO_OVER_PI = [
    math.ldexp((_DIGITS >> _PIECE_BITS * (_PIECES - n)) % (1 << _PIECE_BITS), -_PIECE_BITS * n)
    for n in range(1, _PIECES + 1)
]


def sine(shift: int, k: KernelBuilder, x: Term) -> Term:
    """The sine of `x` plus `shift` quarter turns."""
    size = abs(x)
    if x.dtype == FLOAT64:
        too_large = (size > _LARGEST_FLOAT64) & (size < math.inf)
        k.check(too_large.value, f"{k.origin}: a float64 angle is over {_LARGEST_FLOAT64:.0e}")
    quarters, fraction = _quarter_turns(k, size)
    angle = (size < math.pi / 4).pick(size, (fraction * (math.pi / 2)).to(x.dtype))
    square, orders = angle * angle, range(_TERMS[x.dtype])
    sin = angle * square.polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in orders])
    cos = square.polynomial([(-1) ** n / math.factorial(2 * n) for n in orders])
    quarters = quarters + shift
    result = (quarters & 1).equals(0).pick(sin, cos)
    result = (quarters & 2).equals(0).pick(result, -result)
    return result if shift else with_sign_of(k, result, x)


def _quarter_turns(k: KernelBuilder, size: Term) -> tuple[Term, Term]:
    """`size * 2/pi` as an integer, of which the low two bits are right, and a fraction.

    Each partial product is exact, and loses its whole turns before it is added.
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
    return bits_of(k, whole + magic).to(INT32), fraction


def atan(k: KernelBuilder, x: Term) -> Term:
    size = abs(x)
    is_large, is_small = size > math.tan(3 * math.pi / 8), size < math.tan(math.pi / 8)
    above = is_large.pick(-1, is_small.pick(size, size - 1))
    t = above / is_large.pick(size, is_small.pick(1, size + 1))
    rest = t * (t * t).polynomial([(-1) ** n / (2 * n + 1) for n in range(_ATAN_TERMS[x.dtype])])
    return with_sign_of(
        k, is_large.pick(rest + math.pi / 2, is_small.pick(rest, rest + math.pi / 4)), x
    )
