"""Affine quantisation: `real = (q - zero) * scale`, where `zero` is the zero point."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from tensmith.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, INTEGERS, Array, DType
from tensmith.core.shapes import broadcast_shapes
from tensmith.graph.ir import Op, Resolve, TensorType, require


class Rounding(Enum):
    """How a number is multiplied, and made an integer."""

    EVEN = "even"  # One float32 multiplication; a tie goes to the even neighbour.
    # TFLite's two, of an int32 by a float64 that is first cut to 31 bits.
    TFLITE_ONCE = "once"  # One shift of the exact product; a tie goes up.
    TFLITE_TWICE = "twice"  # As gemmlowp: the product's high half, and then a shift away from zero.


@dataclass(frozen=True)
class Quantize(Op):
    """`clamp(round(x * multiplier) + zero, low, high)`. Of integer sums, it requantises them.

    A NaN counts as 0, and an infinity gives an end of the range.
    """

    dtype: DType
    low: int
    high: int
    rounding: Rounding = Rounding.EVEN
    meets_nan: bool = True  # If not, the code of a NaN is left open.

    def infer(self, *operands: TensorType) -> TensorType:
        x, multiplier, zero = operands
        if self.rounding is Rounding.EVEN:
            fits = x.dtype in (FLOAT32, *INTEGERS) and multiplier.dtype == FLOAT32
        else:
            fits = (x.dtype, multiplier.dtype) == (INT32, FLOAT64)
        require(fits and zero.dtype == INT32, "the types must suit the rounding")
        require(self.dtype in INTEGERS and self.dtype.itemsize <= 2, "codes have 8 or 16 bits")
        _require_broadcast(x, multiplier, zero)
        return TensorType(self.dtype, x.shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, multiplier, zero = operands
        if self.rounding is Rounding.EVEN:
            rounded = np.rint(np.nan_to_num(x.astype(FLOAT32, copy=False) * multiplier))
        else:
            rounded = _in_fixed_point(x.astype(INT64), multiplier, self.rounding)
        return (
            np.asarray(rounded + zero.astype(rounded.dtype))
            .clip(self.low, self.high)
            .astype(self.dtype)
        )


@dataclass(frozen=True)
class Dequantize(Op):
    """`(q - zero) * scale` in float32. Where `q` is a narrow float, the zero point is 0."""

    def infer(self, *operands: TensorType) -> TensorType:
        q, scale, zero = operands
        require(
            (scale.dtype, zero.dtype) == (FLOAT32, INT32), "the scale is float32, the zero int32"
        )
        _require_broadcast(q, scale, zero)
        return TensorType(FLOAT32, q.shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        q, scale, zero = operands
        centred = q - zero if q.dtype in INTEGERS and zero.any() else q
        return np.asarray(centred.astype(FLOAT32) * scale)


def _require_broadcast(x: TensorType, *settings: TensorType) -> None:
    shape = broadcast_shapes(x.shape, *(setting.shape for setting in settings))
    require(shape == x.shape, "the scale and the zero must broadcast to the codes")


def _in_fixed_point(x: Array, multiplier: Array, rounding: Rounding) -> Array:
    fraction, exponent = np.frexp(multiplier)
    mantissa = np.floor(fraction * 2**31 + 0.5).astype(INT64)
    carry = mantissa >> 31
    mantissa, exponent = mantissa >> carry, exponent + carry
    mantissa, exponent = mantissa * (exponent >= -31), np.maximum(exponent, -31)
    if rounding is Rounding.TFLITE_ONCE:
        return np.asarray(x * mantissa + (1 << 30 - exponent) >> 31 - exponent)
    high = (x << np.maximum(exponent, 0)) * mantissa + (1 << 30) >> 31
    shift = np.maximum(-exponent, 0)
    return np.asarray(np.sign(high) * (np.abs(high) + (1 << shift >> 1) >> shift))
