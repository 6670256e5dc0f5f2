"""Quantised tensors, and products of them. `passes/lower_to_integers.py` takes it from here."""

from collections.abc import Sequence
from typing import Any

from tensmith.core.dtypes import (
    BYTES,
    FLOAT8S,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INTEGERS,
    UINT8,
    Array,
    DType,
    extremes,
    working,
)
from tensmith.core.shapes import replaced
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.layers import matmul
from tensmith.frontends.onnx.operators.pointwise import converted
from tensmith.frontends.onnx.operators.table import axis_in, filled, imports
from tensmith.frontends.onnx.operators.windows import convolution
from tensmith.frontends.onnx.reading import dtype_of
from tensmith.graph import ops
from tensmith.graph.formulas import per_channel
from tensmith.graph.interpreter import constant_value
from tensmith.graph.ir import Node
from tensmith.passes.narrow_products import integer_sums
from tensmith.passes.quantised_values import Quantised


def _along(
    g: Builder, setting: Node | None, dtype: DType, x: Node, axis: int, block: int = 0
) -> Node:
    """A scale or a zero point, shaped to broadcast."""
    if setting is None or (setting.type.size == 1 and not block):
        return g.number(setting or 0, dtype)
    setting, axis = g.cast(setting, dtype), axis_in(x.rank, axis)
    if not block and setting.rank > 1:  # A batch of matrices may have its own for each.
        return g.towards(setting, x.shape)
    if not block:
        return g.reshape(
            g.fitted(setting, [x.shape[axis]]), (x.shape[axis], *(1,) * (x.rank - 1 - axis))
        )
    before, after = setting.shape[: axis + 1], setting.shape[axis + 1 :]
    spread = g.broadcast(g.reshape(setting, (*before, 1, *after)), (*before, block, *after))
    whole = g.reshape(spread, replaced(setting.shape, axis, before[-1] * block))
    return g.fitted(g.slice(whole, axis, 0, x.shape[axis]), x.shape)


@imports("QuantizeLinear", "com.microsoft.QuantizeLinear", is_exact=True)
def quantize(
    g: Builder,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Node:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else UINT8
    step, wide = g.term(_along(g, scale, FLOAT32, x, axis, block_size)), g.cast(x, FLOAT32)
    ratio = dtype_of(precision) if precision else working(scale.dtype)
    if dtype in BYTES and ratio == FLOAT32:
        op = ops.Quantize(dtype, *map(int, extremes(dtype)))  # type: ignore[arg-type]
        offset = _along(g, zero, INT32, x, axis, block_size)
        if not g.passed([scale]):  # Only a multiplier can be joined with the scales before it.
            return g.add(op, wide, (1 / step).value, offset)
        return g.add(op, (g.term(wide) / step).value, g.literal(1, FLOAT32), offset)
    scaled = (g.term(wide) / step).to(FLOAT32 if ratio == INT32 else ratio).to(FLOAT32)
    shift = g.term(_along(g, zero, FLOAT32, x, axis, block_size))
    if dtype in FLOAT8S:
        return converted(g, (scaled + shift).value, dtype, saturate)
    low, high = extremes(dtype)
    return converted(
        g, (scaled.call("round") + shift).call("fmax", low).call("fmin", high).value, dtype
    )


def _centred(q: Node, zero: Node) -> Array | None:
    """Constant bytes less their zero point, if int8 holds that. Kernels take weights so."""
    if q.dtype not in BYTES or (values := constant_value(q)) is None:
        return None
    if (offset := constant_value(zero)) is None or not values.size:
        return None
    centred = values.astype(INT16) - offset.astype(INT16)
    return centred.astype(INT8) if centred.min() >= -128 and centred.max() < 128 else None


@imports("DequantizeLinear", "com.microsoft.DequantizeLinear", is_exact=True)
def dequantize(
    g: Builder,
    q: Node,
    scale: Node,
    zero: Node | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    step = _along(g, scale, FLOAT32, q, axis, block_size)
    if q.dtype in INTEGERS:
        offset = _along(g, zero, INT32, q, axis, block_size)
        if (centred := _centred(q, offset)) is not None:
            q, offset = g.constant(centred), g.literal(0, INT32)
        result = g.add(ops.Dequantize(), q, step, offset)
    else:
        shift = g.term(_along(g, zero, FLOAT32, q, axis, block_size))
        result = ((g.term(q).to(FLOAT32) - shift) * g.term(step)).value
    return g.narrowed(result, dtype_of(output_dtype) if output_dtype else scale.dtype)


@imports("DynamicQuantizeLinear")
def quantize_dynamically(g: Builder, x: Node) -> tuple[Node, Node, Node]:
    def extreme(function: str) -> Any:
        rows = g.reduce(function, x, range(x.rank)[-1:])  # These fuse with what gives the rows.
        return g.term(g.scalar(g.reduce(function, rows, range(x.rank)))).call(function, 0)

    low, high = extreme("minimum"), extreme("maximum")
    step = high.equals(low).pick(1, (high - low) / 255)
    op, one = ops.Quantize(UINT8, 0, 255), g.literal(1, FLOAT32)
    zero = g.add(op, (-low / step).value, one, g.literal(0, INT32))
    return g.add(op, (g.term(x) / step).value, one, g.cast(zero, INT32)), step.value, zero


def real(g: Builder, triple: Sequence[Any], axis: int = 1) -> Node:
    """Of a tensor with its scale and its zero point."""
    q, scale, zero = filled(triple, 3)
    return g.widened(dequantize(g, q, scale, zero, axis))


def _row_setting(g: Builder, x: Node | None, dtype: DType) -> Node:
    """Of a left operand, where a list has a value for each row."""
    if x is None or x.type.size == 1:
        return g.number(x or 0, dtype)
    return g.cast(g.reshape(x, (*x.shape, 1)) if x.rank == 1 else x, dtype)


@imports("MatMulInteger")
def integer_matmul(
    g: Builder, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    left, right = (
        _row_setting(g, a_zero, INT32),
        g.cast(b_zero, INT32) if b_zero else g.literal(0, INT32),
    )
    values = constant_value(b) if b.rank == 2 <= a.rank and b.type.size != 0 else None
    if values is None:
        return matmul(
            g, *(g.apply("subtract", g.cast(x, INT32), y) for x, y in ((a, left), (b, right)))
        )
    a, shift = g.fitted(a, (*a.shape[:-1], len(values))), 128 * (b.dtype == UINT8)
    weights = (values.astype(INT16) - shift).astype(INT8)
    sums = integer_sums(g, ops.MatMul(), Quantised(a, g.literal(1, FLOAT32), left), weights)
    assert sums is not None
    rest = g.apply("subtract", right, shift)
    if (value := constant_value(rest)) is not None and not value.any():
        return g.cast(sums, INT32)
    rows = g.reduce("add", g.apply("subtract", g.cast(a, INT32), left), [a.rank - 1])
    return g.apply("subtract", g.cast(sums, INT32), g.apply("multiply", rows, rest))


@imports("ConvInteger")
def _integer_convolution(
    g: Builder,
    x: Node,
    weights: Node,
    x_zero: Node | None = None,
    zero: Node | None = None,
    **settings: Any,
) -> Node:
    left = g.apply("subtract", g.cast(x, INT32), g.number(x_zero or 0, INT32))
    right = g.apply("subtract", g.cast(weights, INT32), _along(g, zero, INT32, weights, 0))
    return convolution(g, left, right, **settings)


@imports("QLinearMatMul", is_exact=True)
def _quantised_matmul(g: Builder, *operands: Node) -> Node:
    a, b = (real(g, operands[n : n + 3], axis) for n, axis in ((0, -2), (3, -1)))
    return quantize(g, matmul(g, a, b), g.cast(operands[6], FLOAT32), operands[7], -2)


@imports("QLinearConv", is_exact=True)
def _quantised_convolution(g: Builder, *operands: Any, **settings: Any) -> Node:
    x, weights = real(g, operands[:3]), real(g, operands[3:6], 0)
    sums = convolution(g, x, weights, **settings)
    for bias in operands[8:]:
        shift = g.term(bias).to(FLOAT32) * (g.term(g.scalar(operands[1])) * g.term(operands[4]))
        sums = g.apply("add", sums, per_channel(g, shift.value, x.rank))
    return quantize(g, sums, operands[6], operands[7])
