"""`Quantize` and `Dequantize` for one element. They fuse no multiply-add, so all CPUs agree."""

import numpy as np

from tensmith.core.dtypes import FLOAT32, FLOATS, INT32, INT64, INTEGERS, UINT8
from tensmith.core.terms import Term
from tensmith.graph.ir import Node
from tensmith.graph.ops import Constant, Quantize, Rounding
from tensmith.kernel.builder import KernelBuilder
from tensmith.kernel.ir import Immediate
from tensmith.library.maths.bits import FORMATS, bits_of


def quantize(k: KernelBuilder, node: Node, x: Term, multiplier: Term, zero_point: Term) -> Term:
    op = node.op
    assert isinstance(op, Quantize)
    if op.rounding is not Rounding.EVEN:
        y = _in_fixed_point(k, x, multiplier, op.rounding)
        y = y.call("at_least", op.low - zero_point).call("at_most", op.high - zero_point)
        return (y + zero_point).to(op.dtype)
    y = x.to(FLOAT32) * multiplier
    if op.meets_nan and x.dtype in FLOATS:
        y = y.differs(y).pick(0, y)
    if op.dtype == UINT8 and y.value.vector and "saturate" in k.machine.extras:
        return _saturating(node, op, y, zero_point)
    # These bits are in the order of the numbers, however large. Clamping them as integers leaves
    # the multipliers free for the next tile's products.
    magic = y.like(k.immediate(FORMATS[FLOAT32].magic, FLOAT32))
    rounded, origin = bits_of(k, y + magic), bits_of(k, magic) - zero_point
    value = rounded.call("at_least", origin + op.low).call("at_most", origin + op.high) + zero_point
    return value.to(op.dtype)


def shrinks(multiplier: Node) -> bool:
    """Whether any int32 that it multiplies is sure to fit one again."""
    op = multiplier.op
    return isinstance(op, Constant) and bool(np.abs(op.data.read()).max(initial=0) <= 0.5)


def _saturating(node: Node, op: Quantize, y: Term, zero_point: Term) -> Term:
    """Quantises by a saturating narrow, with a clamp only where an int32 could overflow."""
    x, multiplier, _ = node.operands
    offset = zero_point.value.value if isinstance(zero_point.value, Immediate) else None
    is_plain = offset is not None and 0 <= offset <= 255
    if op.low > 0 or not is_plain:
        y = y.call("at_least", (op.low - zero_point).to(FLOAT32))
    if op.high < 255 or not (is_plain and shrinks(multiplier) and x.dtype == INT32):
        y = y.call("at_most", (op.high - zero_point).to(FLOAT32))
    return (y.call("nearest") + zero_point).call("saturate")


def dequantize(values: Term, scale: Term, zero_point: Term) -> Term:
    if values.dtype in INTEGERS:
        wide = INT64 if values.dtype == INT64 else INT32
        values = values.to(wide) - zero_point.to(wide)
    return values.to(FLOAT32) * scale


def _in_fixed_point(k: KernelBuilder, x: Term, multiplier: Term, rounding: Rounding) -> Term:
    """Requantises as TFLite does. Only the product has 64 bits, which compare slowly."""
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
