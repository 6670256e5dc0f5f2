"""Conversions between float32 and the narrower formats, in which nothing is computed."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    DType,
    finfo,
    unsigned,
)
from tensmith.core.terms import Term
from tensmith.kernel.builder import KernelBuilder
from tensmith.library.maths.bits import bits_of, reinterpret

_SIGN = -(2**31)


@dataclass(frozen=True)
class _Format:
    integer: DType  # of the same width
    mantissa_bits: int
    lowest_exponent: int  # of a normal number
    overflow: int  # the bit pattern after that of the largest number
    nan: int

    @property
    def sign(self) -> int:
        return 1 << 8 * self.integer.itemsize - 1

    @property
    def dropped(self) -> int:
        """The bits of a float32's mantissa that it lacks."""
        return 23 - self.mantissa_bits

    @property
    def rebias(self) -> int:
        return 126 + self.lowest_exponent << 23

    @property
    def smallest(self) -> float:
        return 2.0 ** (self.lowest_exponent - self.mantissa_bits)


@functools.cache
def _format_of(dtype: DType) -> _Format:
    info = finfo(dtype)
    overflow, nan = np.array([math.inf, math.nan]).astype(dtype).view(unsigned(dtype)).tolist()
    return _Format(INT8 if dtype.itemsize == 1 else INT16, info.nmant, info.minexp, overflow, nan)


def widen(k: KernelBuilder, x: Term) -> Term:
    if x.dtype == FLOAT16 and x.value.vector and "from_half" in k.machine.extras:
        return x.like(k.apply("from_half", x.value))
    form = _format_of(x.dtype)
    bits = reinterpret(k, x, form.integer).to(INT32)
    if x.dtype == BFLOAT16:
        return reinterpret(k, bits << 16, FLOAT32)
    size = bits & form.sign - 1
    subnormal = bits_of(k, size.to(FLOAT32) * form.smallest)
    wide = (size < 1 << form.mantissa_bits).pick(subnormal, (size << form.dropped) + form.rebias)
    if form.nan == form.sign:  # It takes the place of the negative zero.
        wide = bits.equals(-form.sign).pick(0x7FC00000, wide)
    else:
        special = 0x7FC00000 if form.nan == form.overflow else wide | 0x7F800000
        wide = (size < form.overflow).pick(wide, special)
    return reinterpret(k, wide | (bits & _SIGN), FLOAT32)


def narrow(k: KernelBuilder, x: Term, dtype: DType) -> Term:
    """Rounds a float32 to a narrow format: to the nearest, with ties to even."""
    if dtype == FLOAT16 and x.value.vector and "to_half" in k.machine.extras:
        return x.like(k.apply("to_half", x.value))
    form, bits = _format_of(dtype), bits_of(k, x)
    if dtype == BFLOAT16:
        result = x.differs(x).pick(form.nan, _shift_rounding(bits, 16))
        return reinterpret(k, result.to(INT16), dtype)
    size = abs(x)
    normal = _shift_rounding((bits & 0x7FFFFFFF) - form.rebias, form.dropped)
    # Beside this, the last place of a float32 is worth the smallest subnormal.
    subnormal = bits_of(k, size + form.smallest * 2**23) & form.sign - 1
    raw = (size < 2.0**form.lowest_exponent).pick(subnormal, normal.call("at_most", form.overflow))
    raw = x.differs(x).pick(form.nan, raw)
    signed = raw | ((bits >> 31) & form.sign)
    result = raw.equals(0).pick(0, signed) if form.nan == form.sign else signed
    return reinterpret(k, result.to(form.integer), dtype)


def to_bf16(k: KernelBuilder, x: Term) -> Term:
    if x.value.vector and "to_bf16" in k.machine.extras:
        return x.like(k.apply("to_bf16", x.value))
    return narrow(k, (abs(x) < float(np.finfo(FLOAT32).tiny)).pick(x * 0, x), BFLOAT16)


def _shift_rounding(bits: Term, count: int) -> Term:
    return bits + ((1 << count - 1) - 1) + ((bits >> count) & 1) >> count


def from_word(k: KernelBuilder, word: Term, dtype: DType, part: int) -> Term:
    """One of the numbers in an int32, as a float32. It must be finite."""
    # The way below multiplies subnormal numbers, which costs some CPUs a hundred cycles each.
    if dtype == FLOAT16 and word.value.vector and "low_half" in k.machine.extras:
        return word.like(k.apply("low_half", (word >> 16 if part else word).value))
    width = 8 * dtype.itemsize
    top = word << 32 - width * (part + 1)
    if dtype == INT8:
        return (top >> 24).to(FLOAT32)
    if dtype == BFLOAT16:
        return reinterpret(k, top & -(1 << 16) if part else top, FLOAT32)
    # With its fields in a float32's places, it lacks only a power of two, subnormal or not.
    form = _format_of(dtype)
    fields = top >> 32 - width - form.dropped & (_SIGN | form.sign - 1 << form.dropped)
    return reinterpret(k, fields, FLOAT32) * 2.0 ** (126 + form.lowest_exponent)
