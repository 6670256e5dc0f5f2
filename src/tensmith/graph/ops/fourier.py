"""Fourier transforms, and complex tensors.

Only an entry's inputs, outputs and constants need a complex type. All arithmetic is on reals, and
`passes/as_pairs.py` removes the type before a target schedules anything.
"""

from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import COMPLEX, FLOAT64, FLOATS, PART, Array
from tensmith.core.shapes import replaced
from tensmith.core.symbolic import Size, typical
from tensmith.graph.ir import Op, Resolve, TensorType, require


@dataclass(frozen=True)
class AsReal(Op):
    """The real and the imaginary parts, along a new last axis."""

    def infer(self, *operands: TensorType) -> TensorType:
        (z,) = operands
        require(z.dtype in PART, "only a complex number has parts")
        return TensorType(PART[z.dtype], (*z.shape, 2))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return np.stack([operands[0].real, operands[0].imag], -1)


@dataclass(frozen=True)
class AsComplex(Op):
    """The inverse of `AsReal`."""

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(x.dtype in COMPLEX and x.shape[-1:] == (2,), "it takes pairs of floats")
        return TensorType(COMPLEX[x.dtype], x.shape[:-1])

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return np.ascontiguousarray(operands[0]).view(COMPLEX[operands[0].dtype])[..., 0]


@dataclass(frozen=True)
class Fourier(Op):
    """The discrete Fourier transform along one axis, with no scaling in either direction.

    A complex operand is two, its real and its imaginary parts. A complex result has them along a
    new last axis. The spectrum of a real signal has only its first `length // 2 + 1` bins. The
    imaginary parts of its bins 0 and `length / 2` are +0 in a result, and ignored in an operand.
    """

    axis: int
    length: Size  # of the signal
    is_inverse: bool = False
    is_real: bool = False  # the signal

    @property
    def bins(self) -> Size:
        return self.length // 2 + 1 if self.is_real else self.length

    def infer(self, *operands: TensorType) -> TensorType:
        x, takes_real = operands[0], self.is_real and not self.is_inverse
        require(x.dtype in FLOATS and operands == (x,) * (2 - takes_real), "it takes like floats")
        given, made = (self.bins, self.length) if self.is_inverse else (self.length, self.bins)
        require(x.shape[self.axis] == given, "the axis must have the transform's length")
        parts = () if self.is_real and self.is_inverse else (2,)
        return TensorType(x.dtype, (*replaced(x.shape, self.axis, made), *parts))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        dtype, settings = operands[0].dtype, (resolve(self.length), self.axis)
        x = np.stack(operands, -1).astype(FLOAT64)
        x = x[..., 0] if len(operands) == 1 else AsComplex().evaluate(resolve, x)
        if self.is_inverse and self.is_real:
            return np.fft.irfft(x, *settings, norm="forward").astype(dtype)
        if self.is_inverse:
            result = np.fft.ifft(x, *settings, norm="forward")
        else:
            result = (np.fft.rfft if self.is_real else np.fft.fft)(x, *settings)
        return AsReal().evaluate(resolve, result).astype(dtype)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        """By custom, 5 n log2(n) for a complex transform, and half of that for a real one."""
        return 5 * result.size * max(0, typical(self.length) - 1).bit_length() // 2


@dataclass(frozen=True)
class ShortFourier(Fourier):
    """One that a CPU's kernel takes whole. A last operand has exp(-2 pi i k / length) for each k.

    The length has only small prime factors, and is even if the signal is real. A dynamic length is
    a power of two.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        *parts, roots = operands
        require(roots == TensorType(parts[0].dtype, (self.length, 2)), "it takes its roots")
        return super().infer(*parts)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return super().evaluate(resolve, *operands[:-1])
