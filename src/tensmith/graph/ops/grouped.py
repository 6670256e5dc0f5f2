"""Matrix products of operands that are quantised in groups, each with a scale of its own.

A group is 32 neighbouring steps of the reduction, taken as 8 words of 4 bytes. Byte `b` of word `w`
holds step `8 * b + w`, so that vectors of activations become words with no shuffle.

A weight is a code of 4 to 8 bits, counted from the middle of its range. Codes are cut into bit
planes, as 6 bits into 4 and 2, and the planes of several words share one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensmith.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8, Array
from tensmith.core.symbolic import Size
from tensmith.graph.ir import Op, Resolve, TensorType, require
from tensmith.graph.ops.packed import PANEL

GROUP, WORDS = 32, 8
SCALE, CORRECTION = WORDS, WORDS + 1  # the places of these in a group of activations
LARGEST = 127  # of an activation
SMALLEST_PEAK = 1e-30  # so that the reciprocal of a scale is finite


class Field(NamedTuple):
    """Where some bits of a word's four codes lie."""

    word: int  # among the group's packed ones
    shift: int  # within each byte of that
    width: int
    place: int  # of its lowest bit in the code


def fields(bits: int, word: int) -> Iterator[Field]:
    place = 0
    for width in (x for x in (8, 4, 2, 1) if bits & x):
        number, part = divmod(word, 8 // width)
        yield Field(place + number, part * width, width, place)
        place += width


def pack_codes(codes: Array, bits: int) -> Array:
    """From bytes of `[panels * PANEL, groups, GROUP]`, words of `[panels, groups, bits, PANEL]`."""
    columns, groups, _ = codes.shape
    steps = codes.reshape(columns // PANEL, PANEL, groups, 4, WORDS).transpose(4, 0, 2, 1, 3)
    words = np.ascontiguousarray(steps).view(np.uint32)[..., 0]
    packed = np.zeros((columns // PANEL, groups, bits, PANEL), np.uint32)
    for word in range(WORDS):
        for x in fields(bits, word):
            packed[:, :, x.word] |= (words[word] >> x.place & each_byte(x.width)) << x.shift
    return packed.view(INT32)


def unpack_codes(packed: Array) -> Array:
    panels, groups, bits, _ = packed.shape
    words, packed = np.zeros((panels, PANEL, groups, WORDS), np.uint32), packed.view(np.uint32)
    for word in range(WORDS):
        for x in fields(bits, word):
            plane = (packed[:, :, x.word] >> x.shift & each_byte(x.width)) << x.place
            words[..., word] |= plane.swapaxes(1, 2)
    return _in_order(words, UINT8).reshape(panels * PANEL, groups, GROUP)


def each_byte(width: int) -> int:
    """A mask of so many low bits."""
    return 0x01010101 * ((1 << width) - 1)


def _in_order(words: Array, dtype: np.dtype) -> Array:
    steps = np.ascontiguousarray(words)[..., None].view(dtype).swapaxes(-1, -2)
    return steps.reshape(*words.shape[:-1], GROUP)


@dataclass(frozen=True)
class QuantizeGroups(Op):
    """`[..., K]` as `[..., groups, 10]`: the words of int8s, the scale's bits, and a correction.

    That is what their products with codes of `bits` bits lack, for being counted from 0.
    """

    bits: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(x.dtype == FLOAT32 and x.shape[-1] % GROUP == 0, "float32s must fill their groups")
        return TensorType(INT32, (*x.shape[:-1], x.shape[-1] // GROUP, WORDS + 2))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        (x,) = operands
        x = x.reshape(*x.shape[:-1], x.shape[-1] // GROUP, GROUP)
        peak = np.maximum(np.abs(x).max(-1, keepdims=True), FLOAT32.type(SMALLEST_PEAK))
        with np.errstate(invalid="ignore"):
            q = np.nan_to_num(np.rint(x * (LARGEST / peak))).astype(INT8)
            scale = (peak * FLOAT32.type(1 / LARGEST) + peak * 0).view(INT32)
        words = q.reshape(*x.shape[:-1], 4, WORDS).swapaxes(-1, -2).copy().view(INT32)[..., 0]
        correction = -q.sum(-1, INT32, keepdims=True) << self.bits - 1
        return np.concatenate([words, scale, correction], -1)


@dataclass(frozen=True)
class GroupedMatMul(Op):
    """The result of `QuantizeGroups`, by packed codes with scales of `[panels, groups, PANEL]`.

    The last operand has a further factor for each column.
    """

    columns: int
    bits: int

    def infer(self, *operands: TensorType) -> TensorType:
        x, codes, scales, factors = operands
        require(factors == TensorType(FLOAT32, (self.columns,)), "each column needs a factor")
        panels, groups = -(-self.columns // PANEL), x.shape[-2]
        require(x.dtype == INT32 and x.shape[-1] == WORDS + 2, "activations must be in groups")
        require(codes == TensorType(INT32, (panels, groups, self.bits, PANEL)), "codes must fit")
        require(scales == TensorType(FLOAT16, (panels, groups, PANEL)), "each group needs a scale")
        return TensorType(FLOAT32, (*x.shape[:-2], self.columns))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, codes, scales, factors = operands
        steps = scales.swapaxes(1, 2).reshape(-1, scales.shape[1], 1).astype(FLOAT64)
        weights = ((unpack_codes(codes) - 2.0 ** (self.bits - 1)) * steps)[: self.columns]
        values = _in_order(x[..., :WORDS], INT8) * x[..., [SCALE]].view(FLOAT32).astype(FLOAT64)
        return np.asarray(np.tensordot(values, weights, ((-2, -1), (1, 2))) * factors, FLOAT32)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return 2 * result.size * operands[0].shape[-2] * GROUP
