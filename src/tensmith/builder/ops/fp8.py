"""Operations on FP8. Each multiplies its result by `2**log2_scale`, before it is rounded."""

import math
from typing import Any

from tensmith.builder import dtypes
from tensmith.builder.fp8_utils import (
    HIGHEST_SCALE,
    LOWEST_SCALE,
    checked_scale,
    largest,
    require_fp8,
    require_wider,
)
from tensmith.builder.graphs import Tensor, read, recorder
from tensmith.builder.operation import operation
from tensmith.builder.ops.elementwise import convert
from tensmith.builder.ops.layers import convolve, convolve_transposed, multiply
from tensmith.core.dtypes import FLOAT16, FLOAT32, INT32, working
from tensmith.graph import ops
from tensmith.graph.ir import Node, require

__all__ = [
    "conv_pow2scaled", "conv_transpose_pow2scaled", "matmul_pow2scaled", "pow2scale_cast_from_fp8",
    "pow2scale_cast_to_fp8",
]  # fmt: skip


def _scaled(x: Node, log2_scale: Any) -> Node:
    """`x * 2**log2_scale`, where the scale is an int32 scalar tensor or a number."""
    g = recorder()
    if not isinstance(log2_scale, Tensor):
        return g.apply("multiply", x, 2.0 ** checked_scale(log2_scale))
    node = read(log2_scale)
    require(node.dtype == INT32 and node.type.size == 1, "log2_scale must be one int32")
    if log2_scale._is_constant and log2_scale._data is not None:
        return _scaled(x, log2_scale._data.item())
    exponent = g.term(g.reshape(node, ()))
    holds = (exponent >= LOWEST_SCALE) & (exponent <= HIGHEST_SCALE)
    reason = f"log2_scale must be from {LOWEST_SCALE} to {HIGHEST_SCALE}"
    bits = g.checked((exponent + 127 << 23).value, holds.value, reason)
    return g.apply("multiply", x, g.cast(g.add(ops.Bitcast(FLOAT32), bits), x.dtype))


def _widened(t: Tensor) -> Node:
    x = read(t)
    require_fp8(x.dtype, "an operand")
    return recorder().cast(x, FLOAT32)


@operation
def pow2scale_cast_to_fp8(
    t: Tensor, log2_scale: Any, data_type: Any, nan_on_overflow: bool = True
) -> Tensor:
    """Without `nan_on_overflow`, finite numbers are clamped."""
    g, source, kind = recorder(), read(t), dtypes.unwrap(data_type)
    require_wider(source.dtype, "the source")
    require_fp8(kind, "the result")
    x = g.term(g.cast(source, working(source.dtype)))
    y = g.term(_scaled(x.value, log2_scale))
    if not nan_on_overflow:
        clamped = y.call("at_least", -largest(kind)).call("at_most", largest(kind))
        y = (abs(x) < math.inf).pick(clamped, y)
    return Tensor(convert(y.value, kind))


@operation
def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Any, data_type: Any) -> Tensor:
    kind = dtypes.unwrap(data_type)
    require_wider(kind, "the result")
    return Tensor(convert(_scaled(_widened(t), log2_scale), kind))


@operation
def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Any, available_memory_proportion: float | None = None
) -> Tensor:
    """Each operand may have either format. The sums are float32, and the result is float16."""
    return Tensor(convert(_scaled(multiply(_widened(lhs), _widened(rhs)), log2_scale), FLOAT16))


@operation
def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Any,
    stride: Any = None,
    padding: Any = None,
    dilation: Any = None,
    groups: int = 1,
    pad_type: str = "not_set",
    available_memory_proportions: Any = None,
    enable_conv_dithering: Any = None,
) -> Tensor:
    """As `matmul_pow2scaled`, for `conv`."""
    sums = convolve(_widened(t), _widened(weight), stride, padding, dilation, groups, pad_type)
    return Tensor(convert(_scaled(sums, log2_scale), FLOAT16))


@operation
def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Any,
    stride: Any = None,
    padding: Any = None,
    dilation: Any = None,
    groups: int = 1,
    pad_type: str = "not_set",
    output_padding: Any = (),
    output_shape: Any = (),
    available_memory_proportions: Any = None,
    enable_conv_dithering: Any = None,
) -> Tensor:
    settings = stride, padding, dilation, groups, pad_type, output_padding, output_shape
    sums = convolve_transposed(_widened(t), _widened(weight), *settings)
    return Tensor(convert(_scaled(sums, log2_scale), FLOAT16))
