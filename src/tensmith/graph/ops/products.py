"""Matrix products."""

from dataclasses import dataclass

import numpy as np

from tensmith.core import functions
from tensmith.core.dtypes import (
    BFLOAT16,
    BYTES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    INTEGERS,
    NUMBERS,
    Array,
    DType,
)
from tensmith.core.shapes import broadcast_shapes
from tensmith.core.symbolic import Size, product
from tensmith.graph.ir import IllTyped, Op, Resolve, TensorType, require


def type_of_sums(a: TensorType, b: TensorType, sums: DType | None) -> DType:
    """Operands may be narrower than the `sums` of their products, if those are named."""
    if sums is None:
        require(a.dtype == b.dtype and a.dtype in NUMBERS, "both must be numbers of one type")
        return a.dtype
    require(b.dtype.itemsize < 4 and sums in (INT32, FLOAT32), "the weights must be narrow")
    require(sums == FLOAT32 or (a.dtype in BYTES and b.dtype == INT8), "integer sums take bytes")
    return sums


def exactly(x: Array) -> Array:
    """In a type that sums its products well: integers wrap as their own type would."""
    return x.astype(INT64 if x.dtype in INTEGERS else FLOAT64)


@dataclass(frozen=True)
class MatMul(Op):
    """`[..., M, K] @ [..., K, N]`. The leading axes broadcast."""

    sums: DType | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        dtype = type_of_sums(a, b, self.sums)
        require(len(a.shape) >= 2 and len(b.shape) >= 2, "both operands need two axes")
        require(a.shape[-1] == b.shape[-2], "the inner extents must agree")
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if batch is None:
            raise IllTyped("the leading axes do not broadcast")
        return TensorType(dtype, (*batch, a.shape[-2], b.shape[-1]))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        a, b = operands
        return np.asarray(exactly(a) @ exactly(b)).astype(
            a.dtype if self.sums is None else self.sums
        )

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return 2 * result.size * operands[0].shape[-1]


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scale * queries @ keys.T + bias) @ values`, where the bias is optional.

    A query whose scores are all minus infinity gives zeros.
    """

    scale: float
    rounds: bool = False  # the operands of both products to bfloat16, though no sum
    masks: bool = False  # A bias of minus infinity replaces its score, even one that is NaN.
    is_causal: bool = False  # The keys after a query's own position are masked.
    # Two last operands give each row of the bias a first key and a stop. It is -inf elsewhere.
    is_bounded: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        queries, keys, values, *bias = operands[:4]
        require(len(operands) == 6 if self.is_bounded else len(operands) < 5, "wrong operands")
        require(
            all(x.dtype == FLOAT32 for x in (queries, *bias))
            and all(x.dtype in (FLOAT32, FLOAT16, BFLOAT16) for x in (keys, values)),
            "all operands must be float32, but keys and values may be stored in 16 bits",
        )
        require(
            queries.shape[:-2] == keys.shape[:-2] == values.shape[:-2],
            "the leading axes must agree",
        )
        require(queries.shape[-1] == keys.shape[-1], "queries and keys must be equally wide")
        require(not self.rounds or keys.shape[-1] % 2 == 0, "rounded keys must fill their words")
        require(keys.shape[-2] == values.shape[-2], "each key needs a value")
        scores = (*queries.shape[:-1], keys.shape[-2])
        require(
            broadcast_shapes(scores, *(x.shape for x in bias)) == scores,
            "the bias must broadcast to the scores",
        )
        return TensorType(queries.dtype, (*queries.shape[:-1], values.shape[-1]))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return self.computed_in(FLOAT64, *operands)

    def computed_in(self, dtype: DType, *operands: Array) -> Array:
        def factor(x: Array) -> Array:
            x = functions.apply("to_bf16", [x.astype(FLOAT32)]) if self.rounds else x
            return x.astype(dtype, copy=False)

        queries, keys, values = map(factor, operands[:3])
        scores = self.scale * queries @ keys.swapaxes(-1, -2) + sum(operands[3:4])
        causal = [causal_bias(*scores.shape[-2:])] if self.is_causal else []
        for bias in (*operands[3:4], *causal) if self.masks else ():
            scores = np.where(bias == -np.inf, bias, scores)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(dtype).min))
        sums = weights.sum(-1, keepdims=True)
        return np.asarray(
            factor(weights) @ values / np.where(sums == 0, 1, sums), operands[0].dtype
        )

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        queries, keys, values = (operand.shape for operand in operands[:3])
        return 2 * product(queries[:-1]) * keys[-2] * (keys[-1] + values[-1])


def causal_bias(queries: int, keys: int) -> Array:
    return np.triu(np.full((queries, keys), -np.inf, FLOAT32), 1)
