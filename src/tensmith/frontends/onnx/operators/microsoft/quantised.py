"""Operators on quantised tensors."""

from functools import partial
from typing import Any

import numpy as np

from tensmith.core.dtypes import FLOAT32, INT16, UINT8
from tensmith.core.symbolic import product
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.layers import affine, matmul
from tensmith.frontends.onnx.operators.microsoft.common import (
    Operand,
    contrib,
    plus,
    refuse,
    typed_by,
)
from tensmith.frontends.onnx.operators.quantised import (
    integer_matmul,
    quantize,
    quantize_dynamically,
    real,
)
from tensmith.frontends.onnx.operators.table import RULES, axis_in, choose, filled
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph import formulas
from tensmith.graph.interpreter import constant_value
from tensmith.graph.ir import Node
from tensmith.graph.ops.grouped import GROUP
from tensmith.quant import groups


@typed_by("MatMulIntegerToFloat", 2)
def integer_to_float(
    g: Builder,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Operand = None,
    b_zero: Operand = None,
    bias: Operand = None,
) -> Node:
    sums = g.cast(integer_matmul(g, a, b, a_zero, b_zero), FLOAT32)
    return affine(g, sums, g.apply("multiply", a_scale, b_scale), bias)


@contrib("DynamicQuantizeMatMul")
def _dynamic_matmul(
    g: Builder, a: Node, b: Node, scale: Node, zero: Operand = None, bias: Operand = None
) -> Node:
    q, own_scale, own_zero = quantize_dynamically(g, a)
    return integer_to_float(g, q, b, own_scale, scale, own_zero, zero, bias)


@contrib("MatMulNBits")
def _matmul_in_blocks(
    g: Builder,
    a: Node,
    packed: Node,
    scales: Node,
    *operands: Any,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Node:
    """At `accuracy_level` 4, which allows int8 activations, the weights stay narrow."""
    zeros, order, bias = filled(operands, 3)
    refuse(g_idx=order)
    blocks, per_byte = -(-K // block_size), choose("bits", bits, {2: 4, 4: 2, 8: 1})
    given: list[Any] = [x and constant_value(x) for x in (packed, scales, zeros)]
    if any(x and value is None for x, value in zip((packed, scales, zeros), given, strict=True)):
        raise Unsupported("its weights must be constant")

    def unpacked(x: Any) -> Any:
        fields = x.reshape(N, -1, 1) >> np.arange(per_byte, dtype=UINT8) * bits & (1 << bits) - 1
        return fields.reshape(N, -1).astype(INT16)

    codes, steps, middle = (
        unpacked(given[0]).reshape(N, blocks, block_size),
        np.reshape(given[1], (N, blocks, 1)),
        1 << bits - 1,
    )
    is_whole = not zeros or zeros.dtype == UINT8
    zero = (
        middle
        if not zeros
        else np.reshape(unpacked(given[2])[:, :blocks] if is_whole else given[2], steps.shape)
    )
    centred, width = codes - zero, max(4, bits + bool(np.any(zero != middle)))
    a = g.fitted(a, (*a.shape[:-1], K))
    if accuracy_level != 4 or not is_whole or width > 8 or block_size % GROUP:
        weights = (centred * steps.astype(FLOAT32)).astype(FLOAT32).reshape(N, -1)[:, :K]
        return plus(g, matmul(g, a, g.constant(weights.T)), bias)
    count = -(-K // GROUP)
    by_group = (
        centred.reshape(N, -1, GROUP)[:, :count],
        steps.repeat(block_size // GROUP, 1)[:, :count],
    )
    rows = groups.quantised_rows(g, g.reshape(a, (product(a.shape[:-1]), K)), width)
    sums = groups.product(g, rows, *groups.GroupedWeights.of_codes(*by_group, width).constants(g))
    return plus(g, g.reshape(sums, (*a.shape[:-1], N)), bias)


def _between_scales(
    name: str, g: Builder, *operands: Any, channels_last: int = 0, **settings: Any
) -> Node:
    """An ordinary operator, on operands that each have a scale and a zero point."""
    count = 2 if name in ("Add", "Mul") else 1
    reals = [real(g, operands[3 * n : 3 * n + 3]) for n in range(count)]
    reals = [g.move_axis(x, -1, 1) if channels_last else x for x in reals]
    result = RULES[name].build(g, *reals, **settings)
    scale, zero, *_ = *operands[3 * count :], None
    return quantize(
        g,
        g.move_axis(result, 1, -1) if channels_last else result,
        scale,
        zero or g.literal(0, operands[0].dtype),
    )


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    contrib(f"QLinear{_name}", is_exact=True)(partial(_between_scales, _name))


@contrib("QLinearConcat", is_exact=True)
def _quantised_concat(g: Builder, scale: Node, zero: Node, *operands: Node, axis: int) -> Node:
    parts = (real(g, operands[n : n + 3]) for n in range(0, len(operands), 3))
    return quantize(g, RULES["Concat"].build(g, *parts, axis=axis), scale, zero)


@contrib("QLinearWhere", is_exact=True)
def _quantised_where(g: Builder, flag: Node, *operands: Node) -> Node:
    chosen = g.apply("select", flag, real(g, operands[:3]), real(g, operands[3:6]))
    return quantize(g, chosen, operands[6], operands[7])


@contrib("QLinearSoftmax", is_exact=True)
def _quantised_softmax(g: Builder, *operands: Any, opset: int, axis: int = -1) -> Node:
    """ONNX Runtime rounds the number of steps in 1 down."""
    x = real(g, operands[:3])
    axis = axis_in(x.rank, axis)
    shares = formulas.softmax(g, x, range(axis, axis + 1 if opset >= 13 else x.rank))
    return quantize(g, shares, (1 / (1 / g.term(operands[3])).call("floor")).value, operands[4])


@contrib("QGemm", is_exact=True)
def _quantised_gemm(
    g: Builder, *operands: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Node:
    bias, scale, zero = filled(operands[6:], 3)
    a, b = real(g, operands[:3]), real(g, operands[3:6], 1 - transB)
    bias = bias and (g.term(bias).to(FLOAT32) * (g.term(operands[1]) * g.term(operands[4]))).value
    result: Node = RULES["Gemm"].build(
        g, a, b, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB
    )
    return quantize(g, result, scale, zero) if scale else result


@contrib("DynamicQuantizeLSTM")
def _dynamic_lstm(g: Builder, x: Node, *operands: Any, **settings: Any) -> Any:
    """Only its weights are quantised here: a step is too small to repay rounding its state."""
    w, r, *others, w_scale, w_zero, r_scale, r_zero = operands

    def weights(q: Node, *numbers: Node) -> Node:
        scale, zero = (
            g.term(g.reshape(g.cast(y, FLOAT32), (q.shape[0], 1, y.type.size // q.shape[0])))
            for y in numbers
        )
        return g.permute(((g.term(q).to(FLOAT32) - zero) * scale).value, (0, 2, 1))

    both = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return RULES["LSTM"].build(g, x, *both, *others, **settings)
