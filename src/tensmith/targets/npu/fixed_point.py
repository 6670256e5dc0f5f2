"""The integer arithmetic of TFLite's reference kernels, to the last bit.

Numbers are int64, in arrays or in terms of a graph. A fraction usually has 31 bits.
"""

import math
from typing import Any, SupportsFloat

import numpy as np

from tensmith.core.dtypes import FLOAT32, FLOAT64, INT8, INT64, Array
from tensmith.targets.npu.activations import TABULATED
from tensmith.targets.npu.network import Operator

ONE = (1 << 31) - 1


def split(multiplier: SupportsFloat) -> tuple[int, int]:
    """A multiplier as a 31-bit fraction and a power of two."""
    fraction, exponent = math.frexp(multiplier)
    mantissa = math.floor(fraction * 2**31 + 0.5)
    carry = mantissa >> 31
    return (mantissa >> carry, exponent + carry) if exponent + carry >= -31 else (0, 0)


def times(x: Any, fraction: Any, bits: int = 31) -> Any:
    return x * fraction + (1 << bits - 1) >> bits


def halved(x: Any, count: int) -> Any:
    """A rounding right shift, with ties away from zero."""
    return x + (1 << count - 1) + (x >> 63) >> count if count > 0 else x


def scaled(x: Any, mantissa: int, exponent: int) -> Any:
    return halved(times(x * (1 << max(exponent, 0)), mantissa), -exponent)


def table_of(op: Operator) -> Array:
    """The lookup table of a unary operator: its result for each int8 value, from -128."""
    (x,), y = op.inputs, op.output
    centred = np.arange(-128, 128, dtype=INT64) - x.zero_point
    if op.kind == "HARD_SWISH":
        result = _hard_swish(centred, x.step, y.step)
    elif op.kind == "LEAKY_RELU":
        slope = x.step * np.float32(op.options["alpha"])
        below, above = (scaled(centred, *split(step / y.step)) for step in (slope, x.step))
        result = np.where(centred < 0, below, above)
    elif op.kind == "ABS":
        result = scaled(np.abs(centred), *split(x.step / y.step))
    elif op.kind in TABULATED:
        with np.errstate(over="ignore", divide="ignore"):
            values = TABULATED[op.kind](centred.astype(FLOAT32) * x.step, **op.options)
            steps = (values * (1 / y.step)).astype(FLOAT64)
        result = np.trunc(steps + np.copysign(0.5, steps))
    else:
        ratio = float(x.step) / float(y.step) if op.kind == "QUANTIZE" else x.step / y.step
        result = scaled(centred, *split(ratio))
    return np.asarray((result + y.zero_point).clip(*op.value_range), INT8)


def _hard_swish(centred: Array, step: np.float32, output_step: np.float32) -> Array:
    """TFLite's hard swish, which works in fractions of 15 bits."""

    def narrow(multiplier: np.float32) -> tuple[int, int]:
        mantissa, exponent = split(multiplier)
        return min(mantissa + (1 << 15) >> 16, (1 << 15) - 1), exponent

    def doubled(x: Array, count: int) -> Array:
        return (x << min(count, 32)).clip(-(1 << 15), (1 << 15) - 1) if count > 0 else x

    fine, fine_step = centred << 7, step / 128
    mantissa, exponent = narrow(fine_step / np.float32(3 / 32768))
    ramp = doubled(times(doubled(fine, exponent - 1), mantissa, 15), min(exponent, 1))
    ramp = halved(ramp, -exponent) + (1 << 15) >> 1
    mantissa, exponent = narrow(fine_step / output_step)
    product = ramp * times(fine, mantissa, 15)
    return np.asarray(halved(np.sign(product) * (np.abs(product) >> 15), -exponent))


def exponentials(step: np.float32) -> Array:
    """Softmax's weight for a value that lies 0, 1, 2 and so on below the peak of its row."""
    mantissa, exponent = split(min(float(step) * 2**26, ONE))
    gaps = np.arange(256, dtype=INT64)
    is_near = gaps <= (31 << 26) >> exponent
    powers = times(-gaps * is_near << exponent, mantissa)  # with 26 bits of fraction
    # A series about -1/8 serves the last quarter, and each higher bit is a factor.
    last = (powers & (1 << 24) - 1) - (1 << 24)
    x = (last << 5) + (1 << 28)
    square = times(x, x)
    higher = times(halved(times(square, square), 2) + times(square, x), _fraction(1 / 3))
    centre = _fraction(math.exp(-1 / 8))
    result = centre + times(centre, x + halved(higher + square, 1))
    for bit in range(24, 31):
        factor = _fraction(math.exp(-(2.0 ** (bit - 26))))
        result = np.where(last - powers >> bit & 1, times(result, factor), result)
    return np.asarray(np.where(powers == 0, ONE, result) * is_near)


def reciprocal(x: Any) -> Any:
    """The reciprocal, with 29 fraction bits, of a fraction from 1/2 to 1, by Newton's method."""
    guess = times(x, -_fraction(32 / 17 / 4)) + _fraction(48 / 17 / 4)
    for _ in range(3):
        guess = guess + times(guess, (1 << 29) - times(x, guess)) * 4
    return guess


def _fraction(value: float) -> int:
    return round(value * 2**31)
