"""`Quantize` and `Dequantize` for one element. They fuse no multiply-add, so all CPUs agree."""

from tensmith.core.dtypes import FLOAT32, FLOATS, INT32, INT64, INTEGERS
from tensmith.core.terms import Term
from tensmith.graph.ops import Quantize, Rounding
from tensmith.kernel.builder import KernelBuilder
from tensmith.library.maths.bits import FORMATS, bits_of


def quantize(k: KernelBuilder, op: Quantize, x: Term, multiplier: Term, zero: Term) -> Term:
    if op.rounding is not Rounding.EVEN:
        code = _in_fixed_point(k, x.to(INT64), multiplier, op.rounding) + zero.to(INT64)
        return code.call("at_least", op.low).call("at_most", op.high).to(op.dtype)
    y = x.to(FLOAT32) * multiplier
    if op.meets_nan and x.dtype in FLOATS:
        y = y.differs(y).pick(0, y)
    # These bits are in the order of the numbers, however large. Clamping them as integers leaves
    # the multipliers free for the next tile's products.
    magic = y.like(k.immediate(FORMATS[FLOAT32].magic, FLOAT32))
    rounded, origin = bits_of(k, y + magic), bits_of(k, magic) - zero
    code = rounded.call("at_least", origin + op.low).call("at_most", origin + op.high) + zero
    return code.to(op.dtype)


def dequantize(codes: Term, scale: Term, zero: Term) -> Term:
    if codes.dtype in INTEGERS:
        wide = INT64 if codes.dtype == INT64 else INT32
        codes = codes.to(wide) - zero.to(wide)
    return codes.to(FLOAT32) * scale


def _in_fixed_point(k: KernelBuilder, x: Term, multiplier: Term, rounding: Rounding) -> Term:
    # Adding half of the last place that is kept rounds the mantissa, and carries if it must.
    bits = bits_of(k, multiplier) + (1 << 21)
    exponent = (bits >> 52) - 1022
    mantissa = (exponent < -31).pick(0, (bits >> 22 & (1 << 30) - 1) | 1 << 30)
    exponent = exponent.call("at_least", -31)
    one = exponent.like(k.immediate(1, INT64))
    if rounding is Rounding.TFLITE_ONCE:
        return x * mantissa + (one << 30 - exponent) >> 31 - exponent
    high = (x << exponent.call("at_least", 0)) * mantissa + (1 << 30) >> 31
    shift = (-exponent).call("at_least", 0)
    size = abs(high) + (one << shift >> 1) >> shift
    return (high < 0).pick(-size, size)
