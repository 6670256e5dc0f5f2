"""Matrix products and convolutions whose weights are in the order that kernels read them.

Output channels are cut into panels, the last one filled up with zeros. Within a panel, the
weights of one step of the reduction are adjacent: one cache line. Every instruction set reads
this one format, and a wider tile reads several panels.

Narrow weights of neighbouring steps share a 32-bit word, and so a lane of a vector.
"""

from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import BYTES, FLOAT32, INT32, Array, DType
from tensmith.core.shapes import Shape, replaced
from tensmith.core.symbolic import Size, ceil_divide
from tensmith.graph.ir import Op, Resolve, TensorType, require
from tensmith.graph.ops.products import MatMul
from tensmith.graph.ops.windows import Conv, Window

PANEL = 16


@dataclass(frozen=True)
class Narrow:
    """What a product's words hold. A left operand that is not float32 is read in words too."""

    left: DType
    right: DType
    # Whatever the left operand is, two neighbouring products add up within 16 bits.
    pairs_fit: bool = False

    @property
    def steps(self) -> int:
        """Of the reduction, in each word."""
        return 4 // self.right.itemsize

    @property
    def sums(self) -> DType:
        return INT32 if self.left in BYTES else FLOAT32

    def opened(self, x: TensorType, axis: int, dtype: DType) -> TensorType:
        """With any words along an axis as the numbers that they hold."""
        shape = replaced(x.shape, axis, x.shape[axis] * self.steps)
        return TensorType(dtype, shape) if x.dtype == INT32 else x


@dataclass(frozen=True)
class Words(Op):
    """Joins neighbours along an axis into int32s, the last one filled up with zeros."""

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(x.dtype.itemsize < 4, "only narrow numbers share a word")
        count = ceil_divide(x.shape[self.axis], 4 // x.dtype.itemsize)
        return TensorType(INT32, replaced(x.shape, self.axis, count))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        rows = np.moveaxis(operands[0], self.axis, -1)
        count = rows.shape[-1]
        whole = np.zeros((*rows.shape[:-1], count + -count % (4 // rows.itemsize)), rows.dtype)
        whole[..., :count] = rows
        return np.moveaxis(whole.view(INT32), -1, self.axis)


@dataclass(frozen=True)
class PackedMatMul(Op):
    """`MatMul` with a right operand of `[..., panels, K, PANEL]`."""

    columns: Size
    narrow: Narrow | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        a, packed = operands
        _require_panels(packed.shape, -3, self.columns)
        b = TensorType(packed.dtype, (*packed.shape[:-3], packed.shape[-2], self.columns))
        if narrow := self.narrow:
            a, b = narrow.opened(a, -1, narrow.left), narrow.opened(b, -2, narrow.right)
        return MatMul(_sums(self.narrow)).infer(a, b)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        a, b = operands
        b = _unpack(b, b.ndim - 3, resolve(self.columns))
        if narrow := self.narrow:
            a, b = _opened(a, -1, narrow.left), _opened(b, -2, narrow.right)
        return MatMul(_sums(self.narrow)).evaluate(resolve, a, b)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        a = self.narrow.opened(operands[0], -1, self.narrow.left) if self.narrow else operands[0]
        return MatMul().flops(result, a)


@dataclass(frozen=True)
class PackedConv(Op):
    """`Conv` with weights of `[groups, panels, *window, C / groups, PANEL]`."""

    window: Window
    groups: int
    columns: int  # output channels in each group
    narrow: Narrow | None = None

    @property
    def _plain(self) -> Conv:
        return Conv(self.window, self.groups, _sums(self.narrow))

    def infer(self, *operands: TensorType) -> TensorType:
        x, packed = operands
        _require_panels(packed.shape, 1, self.columns)
        shape = (self.groups * self.columns, packed.shape[-2], *packed.shape[2:-2])
        weights = TensorType(packed.dtype, shape)
        if narrow := self.narrow:
            x, weights = narrow.opened(x, 1, narrow.left), narrow.opened(weights, 1, narrow.right)
        return self._plain.infer(x, weights)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, packed = operands
        weights = np.moveaxis(_unpack(packed, 1, self.columns), (-1, -2), (1, 2))
        weights = weights.reshape(self.groups * self.columns, *weights.shape[2:])
        if narrow := self.narrow:
            x, weights = _opened(x, 1, narrow.left), _opened(weights, 1, narrow.right)
        return self._plain.evaluate(resolve, x, weights)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        x = self.narrow.opened(operands[0], 1, self.narrow.left) if self.narrow else operands[0]
        return self._plain.flops(result, x)


@dataclass(frozen=True)
class WinogradConv(PackedConv):
    """A 3x3 `Conv` by Winograd's F(2x2, 3x3), with weights of `[4, 4, panels, C, PANEL]`.

    Those are `SPREAD @ w @ SPREAD.T`, for the taps `w` of each pair of channels. The panels run
    through all the groups.
    """

    SPREAD = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2

    def infer(self, *operands: TensorType) -> TensorType:
        x, packed = operands
        _require_panels(packed.shape, 2, outputs := self.groups * self.columns)
        return self._plain.infer(x, TensorType(packed.dtype, (outputs, packed.shape[3], 3, 3)))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, packed = operands
        back = np.array([[1, 0, 0, 0], [0, 1, -1, 0], [0, 0, 0, 1]])
        spread = _unpack(packed, 2, self.groups * self.columns)
        weights = np.einsum("ia,jb,abck->kcij", back, back, spread, optimize=True)
        return self._plain.evaluate(resolve, x, weights.astype(x.dtype))


@dataclass(frozen=True)
class IntegerWinogradConv(PackedConv):
    """A 3x3 `PackedConv` of bytes, to be computed by Winograd's F(4x4, 3x3).

    Before any bias, no sum may be beyond `LARGEST_SUM`.
    """

    LARGEST_SUM = (1 << 25) - 1


@dataclass(frozen=True)
class DepthwiseConv(Op):
    """`Conv` with a group for each channel, and weights of `[panels, *window, PANEL]`.

    An input that is narrower than the weights is widened to their type. Narrow weights share a
    word along the first axis of the window.
    """

    window: Window
    channels: int
    narrow: Narrow | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        x, weights = operands
        _require_panels(weights.shape, 0, self.channels)
        rows = ceil_divide(self.window.size[0], self.narrow.steps if self.narrow else 1)
        require(weights.shape[1:-1] == (rows, *self.window.size[1:]), "the window must be filled")
        plain = (self.channels, 1, *self.window.size)
        wide = TensorType(weights.dtype, x.shape)
        return Conv(self.window, self.channels).infer(wide, TensorType(weights.dtype, plain))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, weights = operands
        plain = np.moveaxis(_unpack(weights, 0, self.channels), -1, 0)[:, None]
        if self.narrow:
            plain = _opened(plain, 2, self.narrow.right)[:, :, : self.window.size[0]].astype(INT32)
        return Conv(self.window, self.channels).evaluate(resolve, x.astype(plain.dtype), plain)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return Conv(self.window, self.channels).flops(result, *operands)


PACKED = (PackedMatMul, PackedConv, DepthwiseConv)


def _require_panels(shape: Shape, axis: int, columns: Size) -> None:
    expected = ceil_divide(columns, PANEL), PANEL
    require((shape[axis], shape[-1]) == expected, "the panels must hold the output channels")


def _unpack(packed: Array, axis: int, columns: int) -> Array:
    """Joins the panels, which lie along `axis`, into a last axis of `columns`."""
    joined = np.moveaxis(packed, axis, -2)
    return joined.reshape(*joined.shape[:-2], joined.shape[-2] * PANEL)[..., :columns]


def _opened(x: Array, axis: int, dtype: DType) -> Array:
    if x.dtype != INT32:
        return x
    return np.moveaxis(np.moveaxis(x, axis, -1).copy().view(dtype), -1, axis)


def _sums(narrow: Narrow | None) -> DType | None:
    return narrow.sums if narrow else None
