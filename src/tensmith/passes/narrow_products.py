"""Computes products of dequantised operands in integers, or with weights that stay narrow.

dequantize(x) @ dequantize(w)   ->   dequantize(x @ w - zero * sum(w))
x @ dequantize(w)               ->   dequantize(x @ w)
"""

from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import FLOAT8S, FLOAT32, INT8, INT32, INT64, Array
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node
from tensmith.passes.pack_weights import is_depthwise
from tensmith.passes.quantised_values import Quantised, combined, known

Product = ops.MatMul | ops.Conv

_WIDEST_VALUE = 255  # from a zero point
_SAFE_DEPTH = 1 << 16  # products of bytes that an int32 can always hold


def narrow_product(g: GraphBuilder, op: Product, x: Node, weights: Node) -> Node | None:
    right, is_conv = Quantised.of(weights), isinstance(op, ops.Conv)
    if right is None or op.sums is not None or not _suits(right, 0 if is_conv else 1):
        return None
    array, scales = known(right.q), known(right.scale)
    assert array is not None and scales is not None
    trailing = (1,) * (x.rank - 2) * is_conv
    scale, no_zero = g.constant(scales.reshape(-1, *trailing)), g.literal(0, INT32)
    left = Quantised.of(x)
    shared = {0} if is_conv else set(range(x.rank - 1))  # axes that no sum runs along
    if left and left.is_bytes and array.dtype == INT8 and left.varying_axes <= shared:
        sums = integer_sums(g, op, left, array)
        return sums and Quantised(sums, combined(g, "multiply", left.scale, scale), no_zero).build(
            g
        )
    if is_depthwise(op, weights):
        return None  # Its weights are too few to matter.
    return Quantised(g.add(replace(op, sums=FLOAT32), x, right.q), scale, no_zero).build(g)


def _suits(weights: Quantised, output_axis: int) -> bool:
    """Whether the scale can be applied after the sums, and kernels can widen the weights."""
    q, scale = weights.q, known(weights.scale)
    return bool(
        isinstance(q.op, ops.Constant)
        and (output_axis == 0 or q.rank == 2)
        and (q.dtype == INT8 or (q.dtype in FLOAT8S and np.isfinite(q.op.data.read()).all()))
        and weights.is_centred
        and weights.varying_axes <= {output_axis}
        and scale is not None
        and np.isfinite(scale).all()
    )


def integer_sums(g: GraphBuilder, op: Product, x: Quantised, weights: Array) -> Node | None:
    """Exact ones: a reduction that could overflow is cut into parts, which are added in int64."""
    is_conv = isinstance(op, ops.Conv)
    axes = tuple(range(1, weights.ndim)) if is_conv else (0,)
    bound = _WIDEST_VALUE * int(np.abs(weights.astype(np.int16)).sum(axes, INT64).max())

    def sums(q: Node, part: Array) -> Node:
        total = g.add(replace(op, sums=INT32), q, g.constant(part))
        if x.is_centred:
            return total
        columns = -part.sum(axes, INT64).reshape(-1, *(1,) * (part.ndim - 2) * is_conv)
        zero = known(x.zero)
        zeros = x.zero if zero is None else g.constant(zero)
        offset = combined(g, "multiply", zeros, g.constant(columns.astype(INT32)))
        return g.apply("add", total, offset)

    if bound < 1 << 31:
        return sums(x.q, weights)
    step = _SAFE_DEPTH // (op.window.taps if isinstance(op, ops.Conv) else 1) // 4 * 4
    if not step or (isinstance(op, ops.Conv) and op.groups > 1):
        return None
    result = g.literal(0, INT64)
    for start in range(0, weights.shape[axes[0]], step):
        part = weights[:, start : start + step] if is_conv else weights[start : start + step]
        q = g.slice(x.q, 1 if is_conv else x.q.rank - 1, start, part.shape[axes[0]])
        result = g.apply("add", result, g.cast(sums(q, part), INT64))
    return result
