"""Matrix products and convolutions whose weights are in the order that kernels read them.

Output channels are cut into panels, the last one filled up with zeros. Within a panel, the
weights of one step of the reduction are adjacent: one cache line. Every instruction set reads
this one format, and a wider tile reads several panels.
"""

from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import Array
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Size, ceil_divide
from tensmith.graph.ir import Op, Resolve, TensorType, require
from tensmith.graph.ops.products import MatMul
from tensmith.graph.ops.windows import Conv, Window

PANEL = 16


@dataclass(frozen=True)
class PackedMatMul(Op):
    """`MatMul` with a right operand of `[..., panels, K, PANEL]`."""

    columns: Size

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        _require_panels(b.shape, -3, self.columns)
        return MatMul().infer(a, TensorType(b.dtype, (*b.shape[:-3], b.shape[-2], self.columns)))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        a, b = operands
        return MatMul().evaluate(resolve, a, _unpack(b, b.ndim - 3, resolve(self.columns)))

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return MatMul().flops(result, *operands)


@dataclass(frozen=True)
class PackedConv(Op):
    """`Conv` with weights of `[groups, panels, *window, C / groups, PANEL]`."""

    window: Window
    groups: int
    columns: int  # output channels in each group

    def infer(self, *operands: TensorType) -> TensorType:
        x, weights = operands
        _require_panels(weights.shape, 1, self.columns)
        plain = (self.groups * self.columns, weights.shape[-2], *weights.shape[2:-2])
        return Conv(self.window, self.groups).infer(x, TensorType(weights.dtype, plain))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, weights = operands
        plain = np.moveaxis(_unpack(weights, 1, self.columns), (-1, -2), (1, 2))
        plain = plain.reshape(self.groups * self.columns, *plain.shape[2:])
        return Conv(self.window, self.groups).evaluate(resolve, x, plain)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return Conv(self.window, self.groups).flops(result, *operands)


@dataclass(frozen=True)
class DepthwiseConv(Op):
    """`Conv` with a group for each channel, and weights of `[panels, *window, PANEL]`."""

    window: Window
    channels: int

    def infer(self, *operands: TensorType) -> TensorType:
        x, weights = operands
        _require_panels(weights.shape, 0, self.channels)
        plain = (self.channels, 1, *weights.shape[1:-1])
        return Conv(self.window, self.channels).infer(x, TensorType(weights.dtype, plain))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, weights = operands
        plain = np.moveaxis(_unpack(weights, 0, self.channels), -1, 0)[:, None]
        return Conv(self.window, self.channels).evaluate(resolve, x, plain)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return Conv(self.window, self.channels).flops(result, *operands)


def _require_panels(shape: Shape, axis: int, columns: Size) -> None:
    expected = ceil_divide(columns, PANEL), PANEL
    require((shape[axis], shape[-1]) == expected, "the panels must hold the output channels")


def _unpack(packed: Array, axis: int, columns: int) -> Array:
    """Joins the panels, which lie along `axis`, into a last axis of `columns`."""
    joined = np.moveaxis(packed, axis, -2)
    return joined.reshape(*joined.shape[:-2], joined.shape[-2] * PANEL)[..., :columns]
