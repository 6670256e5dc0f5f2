"""Conversions between float32 and the two 16-bit formats, in which nothing is computed."""

from tensmith.core.dtypes import BFLOAT16, FLOAT32, INT16, INT32, DType
from tensmith.core.terms import Term
from tensmith.kernel.builder import KernelBuilder
from tensmith.library.maths.bits import bits_of, reinterpret

_DROPPED = 13  # bits of a float32's mantissa that a float16 lacks
_REBIAS = (127 - 15) << 23
_INFINITY = 0x7C00


def widen(k: KernelBuilder, x: Term) -> Term:
    bits = reinterpret(k, x, INT16).to(INT32)
    if x.dtype == BFLOAT16:
        return reinterpret(k, bits << 16, FLOAT32)
    size = bits & 0x7FFF
    normal = (size << _DROPPED) + _REBIAS
    subnormal = bits_of(k, size.to(FLOAT32) * 2.0**-24)
    wide = (size < 0x400).pick(subnormal, (size < _INFINITY).pick(normal, normal + _REBIAS))
    return reinterpret(k, wide | (bits & -(2**31)), FLOAT32)


def narrow(k: KernelBuilder, x: Term, dtype: DType) -> Term:
    """To the nearest, with ties to even."""
    bits = bits_of(k, x)
    if dtype == BFLOAT16:
        result = x.differs(x).pick(0x7FC0, _shift_rounding(bits, 16))
    else:
        size = abs(x)
        normal = _shift_rounding((bits & 0x7FFFFFFF) - _REBIAS, _DROPPED).call("at_most", _INFINITY)
        subnormal = bits_of(k, size + 0.5) & 0x7FF  # beside 0.5, the last place is worth 2**-24
        unsigned = x.differs(x).pick(0x7E00, (size < 2.0**-14).pick(subnormal, normal))
        result = unsigned | ((bits >> 16) & 0x8000)
    return reinterpret(k, result.to(INT16), dtype)


def _shift_rounding(bits: Term, count: int) -> Term:
    return bits + ((1 << count - 1) - 1) + ((bits >> count) & 1) >> count
