"""Matmul, convolution, pooling and normalisation. IPU tuning settings are accepted and unused."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from tensmith.builder import dtypes
from tensmith.builder.checks import integer, integers, real, shape_of
from tensmith.builder.graphs import Tensor, recorder
from tensmith.builder.operation import operation
from tensmith.builder.ops.elementwise import convert
from tensmith.builder.ops.operands import narrowed, widened
from tensmith.core.dtypes import NUMBERS, extremes
from tensmith.graph import formulas, ops
from tensmith.graph.ir import Node, require
from tensmith.graph.transposed import transposed_convolution

__all__ = [
    "PadType", "average_pool", "batch_norm_inference", "conv", "conv_transpose", "group_norm",
    "layer_norm", "matmul", "max_pool",
]  # fmt: skip

PadType = Literal["not_set", "valid", "same_upper", "same_lower"]
_PAD_TYPES = get_args(PadType)
_LARGEST_SETTING = 1 << 31


def multiply(a: Node, b: Node) -> Node:
    """A matrix product, with NumPy's broadcasting rules."""
    g = recorder()
    require(a.rank > 0 and b.rank > 0, "both operands need an axis")
    left = g.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    result = g.add(ops.MatMul(), left, g.reshape(b, (*b.shape, 1)) if b.rank == 1 else b)
    *batch, rows, columns = result.shape
    return g.reshape(result, (*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)))


@operation
def matmul(
    lhs: Any,
    rhs: Any,
    available_memory_proportion: float | None = None,
    output_type: Any = None,
    partials_type: Any = None,
) -> Tensor:
    result = multiply(*widened(lhs, rhs))
    if output_type is None:
        return narrowed(result, lhs, rhs)
    return Tensor(convert(result, dtypes.unwrap(output_type)))


def _setting(value: Any, what: str, count: int, default: int) -> tuple[int, ...]:
    values = (
        (default,) * count if value is None else integers(value, what, default, _LARGEST_SETTING)
    )
    require(len(values) == count, f"{what} needs {count} entries, got {len(values)}")
    return values


def _window(x: Node, size: Any, stride: Any, dilation: Any) -> ops.Window:
    require(x.rank >= 3, "the input needs a batch, channels, and an axis to slide along")
    named = (size, "the kernel's size"), (stride, "stride"), (dilation, "dilation")
    return ops.Window(*(_setting(value, what, x.rank - 2, 1) for value, what in named))


def _padding(x: Node, window: ops.Window, padding: Any, pad_type: Any) -> list[tuple[int, int]]:
    """`padding` lists the starts of all axes, and then their ends."""
    count = len(window.size)
    require(pad_type in _PAD_TYPES, f"the kind of padding must be one of {', '.join(_PAD_TYPES)}")
    given = _setting(padding, "padding", 2 * count, 0)
    require(pad_type == "not_set" or not any(given), f"{pad_type} leaves no choice of padding")
    if not pad_type.startswith("same"):
        return list(zip(given[:count], given[count:], strict=True))
    axes = zip(shape_of(x.shape)[2:], window.stride, window.reach, strict=True)
    totals = [max(0, (extent - 1) // step * step + reach - extent) for extent, step, reach in axes]
    starts = [(n + (pad_type == "same_lower")) // 2 for n in totals]
    return [(start, n - start) for start, n in zip(starts, totals, strict=True)]


def convolve(
    x: Node, weights: Node, stride: Any, padding: Any, dilation: Any, groups: Any, pad_type: Any
) -> Node:
    g = recorder()
    require(x.rank == weights.rank, "the input and the weights must have one rank")
    window = _window(x, weights.shape[2:], stride, dilation)
    op = ops.Conv(window, integer(groups, "groups", 1))
    return g.add(op, g.pad(x, _padding(x, window, padding, pad_type)), weights)


@operation
def conv(
    t: Tensor,
    weight: Any,
    stride: Any = None,
    padding: Any = None,
    dilation: Any = None,
    groups: int = 1,
    pad_type: str = "not_set",
    available_memory_proportions: Any = None,
    partials_types: Any = None,
    enable_conv_dithering: Any = None,
) -> Tensor:
    """`[N, C, ...]` with weights of `[O, C / groups, ...]`."""
    x, weights = widened(t, weight)
    return narrowed(convolve(x, weights, stride, padding, dilation, groups, pad_type), t, weight)


def convolve_transposed(x: Node, weights: Node, *settings: Any) -> Node:
    stride, padding, dilation, groups, pad_type, output_padding, output_shape = settings
    require(x.rank == weights.rank, "the input and the weights must have one rank")
    window, groups = _window(x, weights.shape[2:], stride, dilation), integer(groups, "groups", 1)
    require(x.shape[1] == weights.shape[0] and x.shape[1] % groups == 0, "the channels must agree")
    margins, old = _padding(x, window, padding, pad_type), shape_of(x.shape[2:])
    further = _setting(output_padding or None, "output_padding", len(old), 0)
    axes = zip(old, window.stride, window.reach, further, strict=True)
    whole = [(extent - 1) * step + reach + more for extent, step, reach, more in axes]
    if output_shape or pad_type.startswith("same"):
        scaled = [extent * step for extent, step in zip(old, window.stride, strict=True)]
        sides = _setting(output_shape or scaled, "output_shape", len(old), 1)
        spare = (max(0, a - b) for a, b in zip(whole, sides, strict=True))
        starts = [(n + (pad_type != "same_upper")) // 2 for n in spare]
    else:
        sides = tuple(n - low - high for n, (low, high) in zip(whole, margins, strict=True))
        starts = [low for low, _ in margins]
    require(min(sides) > 0, "the padding leaves no result")
    return transposed_convolution(recorder(), x, weights, None, window, groups, starts, sides)


@operation
def conv_transpose(
    t: Tensor,
    weight: Any,
    stride: Any = None,
    padding: Any = None,
    dilation: Any = None,
    groups: int = 1,
    pad_type: str = "not_set",
    output_padding: Any = (),
    output_shape: Any = (),
    available_memory_proportions: Any = None,
    partials_types: Any = None,
    enable_conv_dithering: Any = None,
) -> Tensor:
    """As ONNX's ConvTranspose, with weights of `[C, O / groups, ...]`."""
    settings = stride, padding, dilation, groups, pad_type, output_padding, output_shape
    return narrowed(convolve_transposed(*widened(t, weight), *settings), t, weight)


def _pooling(name: str, averages: bool) -> Callable[..., Tensor]:
    def function(
        t: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = None,
        out_pads: Any = None,
        dilation: Any = None,
        in_dilations: Any = None,
        auto_pad: str = "not_set",
        ceil_mode: bool | None = None,
    ) -> Tensor:
        """The stride is 1 unless it is given. Padding does not count in an average."""
        g, (x,) = recorder(), widened(t, floats=averages)
        window = _window(x, kernel_size, stride, dilation)
        require(not out_pads and not in_dilations, "out_pads and in_dilations are not supported")
        require(x.dtype in NUMBERS, "it takes numbers, and not bool")
        pads = _padding(x, window, padding, auto_pad)
        if ceil_mode:
            pads = list(map(_rounded_up, pads, t.shape[2:], window.stride, window.reach))
        if not averages:
            padded = g.pad(x, pads, extremes(x.dtype)[0])
            return narrowed(g.add(ops.Pool("maximum", window), padded), t)
        ones = g.full((1, 1, *x.shape[2:]), 1, x.dtype)
        sums, counts = (g.add(ops.Pool("add", window), g.pad(y, pads)) for y in (x, ones))
        return narrowed(g.apply("divide", sums, counts), t)

    return operation(function, name)


def _rounded_up(margins: tuple[int, int], extent: int, step: int, reach: int) -> tuple[int, int]:
    """Margins with room for one more window, if that starts within the input."""
    low, high = margins
    overhang = -(low + extent + high - reach) % step
    return (low, high + overhang) if high + overhang < reach else margins


max_pool = _pooling("max_pool", averages=False)
average_pool = _pooling("average_pool", averages=True)


def _by_channel(t: Tensor, *settings: Any) -> list[Node]:
    x, *values = widened(t, *settings, floats=True)
    require(x.rank >= 2, "the input needs a batch and channels")
    fits = all(value.shape == x.shape[1:2] for value in values)
    require(fits, f"each of the {x.shape[1]} channels, along axis 1, needs one value")
    return [x, *(formulas.per_channel(recorder(), value, x.rank) for value in values)]


@operation
def group_norm(t: Tensor, weight: Any, bias: Any, num_groups: int, eps: float = 1e-5) -> Tensor:
    g, (x, scale, shift) = recorder(), _by_channel(t, weight, bias)
    groups = integer(num_groups, "num_groups", 1)
    require(x.shape[1] % groups == 0, "the groups must be equally large")
    grouped = (
        x if groups == 1 else g.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    )
    axes = range(1 + (groups > 1), grouped.rank)
    standard = g.reshape(formulas.standardise(g, grouped, axes, real(eps, "eps"))[0], x.shape)
    return narrowed(g.term(standard) * g.term(scale) + g.term(shift), t)


@operation
def layer_norm(t: Tensor, weight: Any, bias: Any, eps: float = 1e-5) -> Tensor:
    """`group_norm` with one group, so over all axes but the first."""
    return group_norm(t, weight, bias, 1, eps)


@operation
def batch_norm_inference(
    t: Tensor,
    scale: Any,
    bias: Any,
    mean: Any,
    var: Any,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    x, weight, shift, centre, variance = map(
        recorder().term, _by_channel(t, scale, bias, mean, var)
    )
    factor = weight / (variance + real(epsilon, "epsilon")).call("sqrt")
    return narrowed(x * factor + (shift - centre * factor), t)
