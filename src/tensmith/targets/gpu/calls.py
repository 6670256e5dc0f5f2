"""Operators that PyTorch runs on a GPU, in the forms that cuBLAS, cuDNN and its attention take.

Unlike the primitives they may compute in a narrow float, with sums in float32.
"""

from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import FLOAT32, Array, working
from tensmith.core.symbolic import Size
from tensmith.graph import ops
from tensmith.graph.ir import Op, Resolve, TensorType
from tensmith.graph.ops.products import causal_bias


def _widened(x: TensorType) -> TensorType:
    return TensorType(working(x.dtype), x.shape)


@dataclass(frozen=True)
class Product(Op):
    """A GEMM with an optional bias for each column, or a batched GEMM."""

    def infer(self, *operands: TensorType) -> TensorType:
        shape = ops.MatMul().infer(*map(_widened, operands[:2])).shape
        return TensorType(operands[0].dtype, shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        a, b, *bias = (x.astype(working(x.dtype)) for x in operands)
        return np.asarray(ops.MatMul().evaluate(resolve, a, b) + sum(bias), operands[0].dtype)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return ops.MatMul().flops(result, *operands) + result.size * len(operands[2:])


@dataclass(frozen=True)
class PaddedConv(Op):
    """A convolution with as many zeros before as after each axis that it slides over."""

    conv: ops.Conv
    padding: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        x, weights = map(_widened, operands)
        sides = (n + 2 * margin for n, margin in zip(x.shape[2:], self.padding, strict=True))
        padded = TensorType(x.dtype, (*x.shape[:2], *sides))
        return TensorType(operands[0].dtype, self.conv.infer(padded, weights).shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, weights = (x.astype(working(x.dtype)) for x in operands)
        padded = np.pad(x, [(margin, margin) for margin in (0, 0, *self.padding)])
        return self.conv.evaluate(resolve, padded, weights).astype(operands[0].dtype)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return self.conv.flops(result, *operands)


@dataclass(frozen=True)
class FusedAttention(Op):
    """Attention on `[batch, heads, length, width]`. If it is causal, it has no bias."""

    attention: ops.Attention
    is_causal: bool

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, self.attention.infer(*map(_widened, operands)).shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        wide = [x.astype(FLOAT32) for x in operands]
        wide += [causal_bias(wide[0].shape[2], wide[1].shape[2])] if self.is_causal else []
        return self.attention.evaluate(resolve, *wide).astype(operands[0].dtype)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return self.attention.flops(result, *operands)


# Each is a stage of its own, and reads tensors that are in memory.
CALLS = (Product, PaddedConv, FusedAttention, ops.Scan, ops.Order, ops.Scatter, ops.Fourier)
