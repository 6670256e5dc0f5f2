"""The operators of a graph that PyTorch's PT2E has quantised, and fake quantisation."""

from typing import Any

from tensmith.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INTEGERS, DType
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.table import Builder, Operand, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node

_PREFIX = "quantized_decomposed::"


def _settings(
    g: Builder, x: Node, dim: int | None, scale: Operand, zero: Operand | None, kind: DType = INT32
) -> list[Node]:
    """A scale or its inverse, and a zero point of that kind, shaped to broadcast."""
    shape = () if dim is None else (x.shape[dim], *(1,) * (x.rank - 1 - axis_of(x, dim)))
    both = g.operand(scale, FLOAT32), g.operand(zero or 0, kind)
    return [g.reshape(y, shape) if y.rank else y for y in both]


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


def _fake(
    g: Builder, x: Node, scale: Operand, zero: Operand, dim: int | None, low: int, high: int
) -> list[Term]:
    """Quantises and dequantises. The second result tells which elements were in range."""
    is_shifted = dim is not None and isinstance(zero, Node) and zero.dtype in FLOATS
    kind = FLOAT32 if is_shifted else INT32
    step, offset = (g.t(y) for y in _settings(g, x, dim, scale, zero, kind))
    scaled = g.term(x) * (1 / step.to(FLOAT32)).to(x.dtype)
    code = (scaled + offset).call("round") if is_shifted else scaled.call("round") + offset
    clamped = (code > low).pick(code.call("at_most", high), low)
    exact = FLOAT64 if is_shifted else x.dtype
    result = (clamped.to(exact) - offset.to(exact)) * step.to(exact)
    result = result.to(FLOAT32) if dim is None else result
    return [result.to(x.dtype), (code >= low) & (code <= high)]


@imports("fake_quantize_per_tensor_affine_cachemask")
def _fake_tensor(g: Builder, x: Node, scale: float, zero: int, low: int, high: int) -> list[Node]:
    if not low <= zero <= high:
        raise Unsupported("the zero point must lie between quant_min and quant_max")
    return [y.value for y in _fake(g, x, scale, zero, None, low, high)]


@imports("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def _fake_tensor_if(
    g: Builder, x: Node, scale: Node, zero: Node, is_on: Node, low: int, high: int
) -> list[Node]:
    result, fits = _fake(g, x, scale, zero, None, low, high)
    is_off = g.term(g.reshape(is_on, ())).equals(0)
    return [is_off.pick(g.term(x), result).value, (is_off | fits).value]


@imports("fake_quantize_per_channel_affine_cachemask")
def _fake_channels(
    g: Builder, x: Node, scale: Node, zero: Node, dim: int, low: int, high: int
) -> list[Node]:
    if zero.dtype not in FLOATS:
        fits = (g.term(zero) >= low) & (g.term(zero) <= high)
        zero = g.checked(zero, fits.value, "a zero point must lie between quant_min and quant_max")
    return [y.value for y in _fake(g, x, scale, zero, dim, low, high)]


@imports("_fake_quantize_learnable_per_channel_affine")
def _fake_learnt(
    g: Builder, x: Node, scale: Node, zero: Node, dim: int | None, low: int, high: int, *_: Any
) -> Any:
    whole = g.term(zero).call("round").call("at_least", low).call("at_most", high).to(INT32)
    return _fake(g, x, scale, whole.value, dim, low, high)[0].value


@imports("_fake_quantize_learnable_per_tensor_affine")
def _fake_learnt_tensor(g: Builder, x: Node, scale: Node, zero: Node, *ends: Any) -> Any:
    return _fake_learnt(g, x, scale, zero, None, *ends)
