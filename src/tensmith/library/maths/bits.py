"""The parts of a floating-point number."""

from dataclasses import dataclass

from tensmith.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from tensmith.core.terms import Term
from tensmith.kernel.builder import KernelBuilder


@dataclass(frozen=True)
class Format:
    mantissa_bits: int
    bias: int
    integer: DType  # of the same width

    @property
    def magic(self) -> float:
        """Adding this to a small number leaves it no fraction, and an integer in its low bits."""
        return 1.5 * 2.0**self.mantissa_bits


FORMATS = {FLOAT32: Format(23, 127, INT32), FLOAT64: Format(52, 1023, INT64)}


def reinterpret(k: KernelBuilder, x: Term, dtype: DType) -> Term:
    return x.like(k.bitcast(x.value, dtype))


def bits_of(k: KernelBuilder, x: Term) -> Term:
    return reinterpret(k, x, FORMATS[x.dtype].integer)


def with_sign_of(k: KernelBuilder, size: Term, x: Term) -> Term:
    """`size`, negated if the sign bit of `x` is set."""
    sign = bits_of(k, x) & -(2 ** (8 * x.dtype.itemsize - 1))
    return reinterpret(k, bits_of(k, size) ^ sign, x.dtype)
