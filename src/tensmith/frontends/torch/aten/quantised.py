"""The operators of a graph that PyTorch's PT2E has quantised."""

from typing import Any

from tensmith.core.dtypes import FLOAT32, FLOAT64, INT32, INTEGERS
from tensmith.frontends.torch.aten.table import Builder, Operand, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node

_PREFIX = "quantized_decomposed::"


def _settings(g: Builder, x: Node, dim: int | None, *settings: Operand | None) -> list[Node]:
    """A scale or its inverse, and a zero point, shaped to broadcast."""
    scale, zero = (
        g.operand(y or 0, dtype) for y, dtype in zip(settings, (FLOAT32, INT32), strict=True)
    )
    shape = () if dim is None else (x.shape[dim], *(1,) * (x.rank - 1 - axis_of(x, dim)))
    return [g.reshape(y, shape) if y.rank else y for y in (scale, zero)]


def _quantize(
    g: Builder, x: Node, scale: Operand, zero: Operand, dim: int | None, *ends: Any
) -> Node:
    low, high = ends[:2]
    if g.dtype not in INTEGERS or g.dtype.itemsize > 2 or x.dtype != FLOAT32:
        raise Unsupported("only float32 is quantised, to integers of 8 or 16 bits")
    if not isinstance(low, int) or not isinstance(high, int):
        raise Unsupported("the range of the codes must be constant")
    inverse = g.apply("divide", 1, g.cast(scale, FLOAT64)) if isinstance(scale, Node) else 1 / scale  # type: ignore[operator]
    return g.add(ops.Quantize(g.dtype, low, high), x, *_settings(g, x, dim, inverse, zero))


@imports(*(f"{_PREFIX}quantize_per_tensor{overload}" for overload in ("", ".tensor")))
def _quantize_tensor(g: Builder, x: Node, scale: Operand, zero: Operand, *ends: Any) -> Node:
    return _quantize(g, x, scale, zero, None, *ends)


imports(f"{_PREFIX}quantize_per_channel")(_quantize)


@imports(*(f"{_PREFIX}dequantize_per_tensor{overload}" for overload in ("", ".tensor", ".tensor2")))
def _dequantize_tensor(g: Builder, x: Node, scale: Operand, zero: Operand, *_: Any) -> Node:
    return _dequantize(g, x, scale, zero, None)


@imports(f"{_PREFIX}dequantize_per_channel")
def _dequantize(
    g: Builder, x: Node, scale: Operand, zero: Operand | None, dim: int | None, *_: Any
) -> Node:
    if x.dtype not in INTEGERS:
        raise Unsupported("only integers are dequantised")
    return g.operand(g.add(ops.Dequantize(), x, *_settings(g, x, dim, scale, zero)))


@imports(f"{_PREFIX}choose_qparams.tensor")
def _choose_settings(
    g: Builder, x: Node, low: int, high: int, smallest: float, *_: Any
) -> list[Node]:
    """The scale and the zero point that cover a tensor's values, and 0."""
    least, most = (
        g.term(g.reshape(g.reduce(f, x, range(x.rank)), [1])) for f in ("minimum", "maximum")
    )
    least = least.call("minimum", 0)
    scale = ((most.call("maximum", 0) - least) / (high - low)).call("maximum", smallest)
    zero = (low - (least / scale).call("round")).call("maximum", low).call("minimum", high)
    return [
        g.cast(y.value, kind.dtype)
        for y, kind in zip((scale, zero), g.expected, strict=True)
        if kind
    ]
