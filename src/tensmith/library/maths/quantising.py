"""`Quantize` and `Dequantize` for one element. They fuse no multiply-add, so all CPUs agree."""

import numpy as np

from tensmith.core.dtypes import FLOAT32, FLOATS, INT32, INT64, INTEGERS, UINT8
from tensmith.core.terms import Term
from tensmith.graph.ir import Node
from tensmith.graph.ops import Constant, Quantize, Rounding
from tensmith.kernel.builder import KernelBuilder
from tensmith.kernel.ir import Immediate
from tensmith.library.maths.bits import FORMATS, bits_of


def quantize(k: KernelBuilder, node: Node, x: Term, multiplier: Term, zero: Term) -> Term:
    op = node.op
    assert isinstance(op, Quantize)
    if op.rounding is not Rounding.EVEN:
        y = _in_fixed_point(k, x, multiplier, op.rounding)
        return (y.call("at_least", op.low - zero).call("at_most", op.high - zero) + zero).to(
            op.dtype
        )
    y = x.to(FLOAT32) * multiplier
    if op.meets_nan and x.dtype in FLOATS:
        y = y.differs(y).pick(0, y)
    if op.dtype == UINT8 and y.value.vector and "saturate" in k.machine.extras:
        return _saturating(node, op, y, zero)
    # These bits are in the order of the numbers, however large. Clamping them as integers leaves
    # the multipliers free for the next tile's products.
    magic = y.like(k.immediate(FORMATS[FLOAT32].magic, FLOAT32))
    rounded, origin = bits_of(k, y + magic), bits_of(k, magic) - zero
    code = rounded.call("at_least", origin + op.low).call("at_most", origin + op.high) + zero
    return code.to(op.dtype)


def _saturating(node: Node, op: Quantize, y: Term, zero: Term) -> Term:
    """Narrowing clamps for nothing. So a clamp is left only where an int32 could overflow."""
    x, multiplier, _ = node.operands
    offset = zero.value.value if isinstance(zero.value, Immediate) else None
    is_plain = offset is not None and 0 <= offset <= 255
    shrinks = isinstance(multiplier.op, Constant) and np.abs(multiplier.op.array).max() <= 0.5
    if op.low > 0 or not is_plain:
        y = y.call("at_least", (op.low - zero).to(FLOAT32))
    if op.high < 255 or not (is_plain and shrinks and x.dtype == INT32):
        y = y.call("at_most", (op.high - zero).to(FLOAT32))
    return (y.call("nearest") + zero).call("saturate")


def dequantize(codes: Term, scale: Term, zero: Term) -> Term:
    if codes.dtype in INTEGERS:
        wide = INT64 if codes.dtype == INT64 else INT32
        codes = codes.to(wide) - zero.to(wide)
    return codes.to(FLOAT32) * scale


def _in_fixed_point(k: KernelBuilder, x: Term, multiplier: Term, rounding: Rounding) -> Term:
    """Only the product has 64 bits: compilers compare such vectors one lane at a time."""
    # Adding half of the last place that is kept rounds the mantissa, and carries if it must.
    bits = bits_of(k, multiplier) + (1 << 21)
    exponent = (bits >> 52).to(INT32) - 1022
    mantissa = (exponent < -31).pick(0, ((bits >> 22).to(INT32) & (1 << 30) - 1) | 1 << 30)
    up, down = exponent.call("at_least", 0), (-exponent).call("at_least", 0).call("at_most", 31)
    # What could not be shifted up would give an end of the range anyway.
    most = exponent.like(k.immediate((1 << 31) - 1, INT32)) >> up
    product = (x.call("at_least", ~most).call("at_most", most) << up).to(INT64) * mantissa.to(INT64)
    if rounding is Rounding.TFLITE_ONCE:
        return ((product >> (down + 30).to(INT64)) + 1 >> 1).to(INT32)
    high = (product + (1 << 30) >> 31).to(INT32)
    mask = ~(down.like(k.immediate(-1, INT32)) << down)
    return (high >> down) + ((high & mask) > (mask >> 1) - (high >> 31)).to(INT32)
