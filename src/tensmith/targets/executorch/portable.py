"""Writes the graph's primitive operators as calls of ExecuTorch's portable kernels."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensmith.core.dtypes import BOOL, FLOAT32, FLOATS, INT8, INT64, Array, DType
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.passes.quantised_values import known
from tensmith.targets.executorch.container import SCALAR_TYPES
from tensmith.targets.executorch.plan import MaybeTensors, PlanBuilder, PteTensor

# An operator, and its arguments after the operands.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    **{
        name: (f"{name}.out",)
        for name in (
            *("abs", "maximum", "minimum", "sqrt", "round", "floor"),
            *("exp", "log", "tanh", "erf", "sin", "cos", "atan"),
        )
    },
    **{name: (f"bitwise_{name}.Tensor_out",) for name in ("and", "or", "xor")},
    **{f"shift_{side}": (f"bitwise_{side}_shift.Tensor_out",) for side in ("left", "right")},
    "copy": ("clone.out", None),
    "negate": ("neg.out",),
    "add": ("add.out", 1),
    "subtract": ("sub.out", 1),
    "multiply": ("mul.out",),
    "divide": ("div.out",),
    "quotient": ("div.out_mode", "trunc"),
    "remainder": ("fmod.Tensor_out",),
    "at_least": ("maximum.out",),
    "at_most": ("minimum.out",),
    "equal": ("eq.Tensor_out",),
    "not_equal": ("ne.Tensor_out",),
    "less": ("lt.Tensor_out",),
    "less_equal": ("le.Tensor_out",),
    "not": ("bitwise_not.out",),
    "select": ("where.self_out",),
}


class NotPortable(Exception):
    """A node has no portable kernel. The message says why."""


def write_node(plan: PlanBuilder, node: Node, operands: Sequence[PteTensor]) -> PteTensor:
    if node.dtype.name not in SCALAR_TYPES:
        raise NotPortable(f"the portable kernels have no {node.dtype}")
    if (write := _WRITERS.get(type(node.op))) is None:
        raise NotPortable("ExecuTorch has no portable kernel for it")
    return write(_Emitter(plan, node), node.op, *operands)


def write_conversion(
    plan: PlanBuilder, x: PteTensor, step: float, zero_point: int, label: str
) -> PteTensor:
    """Quantises float32 to int8, or dequantises."""
    settings = step, zero_point, -128, 127, SCALAR_TYPES["int8"]
    dtype, verb, more = (
        (FLOAT32, "dequantize", [None]) if x.dtype == INT8 else (INT8, "quantize", [])
    )
    out = PteTensor.new(dtype, x.shape, f"{dtype} {label}")
    plan.call(f"quantized_decomposed::{verb}_per_tensor.out", (x, *settings, *more), out)
    return out


def write_guard(
    plan: PlanBuilder, node: Node, x: PteTensor, step: float, zero_point: int
) -> PteTensor:
    """Makes `x` safe for `quantize`, which gives any value for a NaN or an infinity.

    A NaN fails the call, and the rest is clamped to just beyond int8's range.
    """
    at = _Emitter(plan, node)
    peak = at.call("amax.out", x.reshaped(math.prod(x.shape)), [0], True, out=at.new([1]))
    _assert(at, at.apply("equal", peak, peak, dtype=BOOL))
    return at.call("clamp.out", x, *(float(step * (n - zero_point)) for n in (-129, 128)))


class _Emitter:
    """Emits the calls for one node."""

    def __init__(self, plan: PlanBuilder, node: Node) -> None:
        self.plan, self.node = plan, node
        self.shape: tuple[Any, ...] = node.shape

    def new(self, shape: Sequence[int] | None = None, dtype: DType | None = None) -> PteTensor:
        dtype = self.node.dtype if dtype is None else dtype
        label = f"{dtype} result of {self.node.origins[-1] if self.node.origins else 'a copy'}"
        return PteTensor.new(dtype, self.shape if shape is None else shape, label)

    def call(self, name: str, *arguments: Any, out: PteTensor | None = None) -> PteTensor:
        """Calls an ATen kernel. By default, the result has the node's type."""
        out = out or self.new()
        self.plan.call(f"aten::{name}", arguments, out)
        return out

    def apply(self, function: str, *operands: PteTensor, dtype: DType | None = None) -> PteTensor:
        name, *settings = _FUNCTIONS[function]
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        return self.call(name, *operands, *settings, out=self.new(shape, dtype))

    def expanded(self, x: PteTensor, shape: Sequence[int]) -> PteTensor:
        if math.prod(x.shape) == math.prod(shape):
            return x.reshaped(*shape)
        return self.call("expand_copy.out", x, shape, False, out=self.new(shape, x.dtype))


def constant(array: Array) -> PteTensor:
    return PteTensor.new(array.dtype, array.shape, "", array)


def _source(at: _Emitter, op: ops.Source) -> PteTensor:
    return constant(op.evaluate(operator.index))


def _elementwise(at: _Emitter, op: ops.Elementwise, *operands: PteTensor) -> PteTensor:
    if op.function == "fma":
        return at.apply("add", at.apply("multiply", *operands[:2]), operands[2])
    if op.function == "sign_bit":  # The sign of a zero shows in its reciprocal.
        (x,) = operands
        zero, one = (constant(np.array(n, x.dtype)) for n in (0, 1))
        inverse = at.apply("divide", one, x, dtype=x.dtype)
        return at.apply("or", at.apply("less", x, zero), at.apply("less", inverse, zero))
    if op.function == "abs" and at.node.dtype in FLOATS:  # The kernel leaves -0 as it is.
        return at.apply("add", at.apply("abs", *operands), constant(np.array(0, at.node.dtype)))
    if op.function in ("quotient", "remainder") and at.node.dtype == INT64:
        a, b = operands
        quotient = _long_quotient(at, a, b)
        return quotient if op.function == "quotient" else _rest(at, a, b, quotient)
    return at.apply(op.function, *operands)


def _long_quotient(at: _Emitter, a: PteTensor, b: PteTensor) -> PteTensor:
    """int64 division towards zero, by `floor_divide`: the other kernels divide in float64."""
    floor, zero = at.call("floor_divide.out", a, b), constant(np.array(0, INT64))
    is_inexact = at.apply("not_equal", _rest(at, a, b, floor), zero, dtype=BOOL)
    is_low = at.apply("and", is_inexact, at.apply("less", floor, zero, dtype=BOOL), dtype=BOOL)
    return at.apply("add", floor, at.call("_to_copy.out", is_low, False, None))


def _rest(at: _Emitter, a: PteTensor, b: PteTensor, quotient: PteTensor) -> PteTensor:
    return at.apply("subtract", a, at.apply("multiply", quotient, b))


def _checked(at: _Emitter, op: ops.Checked, x: PteTensor, holds: PteTensor) -> PteTensor:
    if count := math.prod(holds.shape):
        _assert(at, at.call("amin.out", holds.reshaped(count), [0], True, out=at.new([1], BOOL)))
    return x


def _assert(at: _Emitter, flag: PteTensor) -> None:
    """Fails the call unless `flag`, by an index out of range. ExecuTorch has no assertions."""
    inside, outside = (constant(np.array([n], INT64)) for n in (0, 1))
    place = at.apply("select", flag, inside, outside, dtype=INT64)
    at.call("index.Tensor_out", inside, MaybeTensors([place]), out=at.new([1], INT64))


def _indices(
    at: _Emitter, wraps: bool, table: PteTensor, places: Sequence[PteTensor]
) -> MaybeTensors:
    """Index tensors. The kernels wrap a negative one, so a bad one is moved past the end."""
    indices = MaybeTensors()
    for place, extent in zip(places, table.shape, strict=False):
        if not wraps and (place.storage.data is None or (place.storage.data < 0).any()):
            zero, outside = (constant(np.array(n, INT64)) for n in (0, extent))
            is_negative = at.apply("less", place, zero, dtype=BOOL)
            indices.append(at.apply("select", is_negative, outside, place, dtype=INT64))
        else:
            indices.append(place)
    return indices


def _gather(at: _Emitter, op: ops.Gather, table: PteTensor, *places: PteTensor) -> PteTensor:
    return at.call("index.Tensor_out", table, _indices(at, op.wraps, table, places))


def _reduce(at: _Emitter, op: ops.Reduce, x: PteTensor) -> PteTensor:
    if op.function == "add":
        # Along a single axis, the optimised kernel sums in float32 whatever the type.
        unit = [1] * (x.dtype != FLOAT32)
        axes, out = [*op.axes, *[len(x.shape)] * len(unit)], at.new([*at.shape, *unit])
        arguments = x.reshaped(*x.shape, *unit), axes, True, SCALAR_TYPES[x.dtype.name]
        return at.call("sum.IntList_out", *arguments, out=out).reshaped(*at.shape)
    if op.function != "multiply":
        return at.call(f"a{op.function[:3]}.out", x, op.axes, True)
    for axis in op.axes:
        out = at.new([1 if n == axis else extent for n, extent in enumerate(x.shape)])
        x = at.call("prod.int_out", x, axis, True, SCALAR_TYPES[x.dtype.name], out=out)
    return x


def _scan(at: _Emitter, op: ops.Scan, x: PteTensor) -> PteTensor:
    if op.function != "add":
        raise NotPortable("the portable kernels have running sums, but no other scan")
    return at.call("cumsum.out", x, op.axis, SCALAR_TYPES[x.dtype.name])


def _order(at: _Emitter, op: ops.Order, x: PteTensor, *ranks: PteTensor) -> PteTensor:
    if ranks or not any("topk" in origin.op for origin in at.node.origins):
        raise NotPortable("the portable kernels have no stable sort")
    arguments, places = (x, op.count, len(x.shape) - 1, op.descending, True), at.new()
    at.plan.call("aten::topk.values", arguments, at.new(dtype=x.dtype), places)
    return places


def _slice(at: _Emitter, op: ops.Slice, x: PteTensor) -> PteTensor:
    start, step = op.start, abs(op.step)
    if op.step < 0:
        x = at.call("flip.out", x, [op.axis], out=at.new(x.shape))
        start = x.shape[op.axis] - 1 - start
    stop = start + (op.length - 1) * step + 1
    return at.call("slice_copy.Tensor_out", x, op.axis, start, stop, step)


def _pad(at: _Emitter, op: ops.Pad, x: PteTensor, _: PteTensor) -> PteTensor:
    if (fill := known(at.node.operands[1])) is None:
        raise NotPortable("the portable kernels pad only with a constant")
    margins = [margin for pair in reversed(op.margins) for margin in pair]
    return at.call("constant_pad_nd.out", x, margins, fill.item())


def _scatter(
    at: _Emitter, op: ops.Scatter, table: PteTensor, updates: PteTensor, *places: PteTensor
) -> PteTensor:
    if op.function not in (None, "add"):
        raise NotPortable("the portable kernels scatter only by replacing, or by adding numbers")
    indices = _indices(at, op.wraps, table, places)
    return at.call("index_put.out", table, indices, updates, op.function == "add")


def _product(at: _Emitter, a: PteTensor, b: PteTensor) -> PteTensor:
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if len(b.shape) == 2:
        count = math.prod(a.shape[:-1])
        result = at.call("mm.out", a.reshaped(count, depth), b, out=at.new((count, columns)))
        return result.reshaped(*a.shape[:-1], columns)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count = math.prod(batch)
    a, b = (at.expanded(x, (*batch, *x.shape[-2:])).reshaped(count, *x.shape[-2:]) for x in (a, b))
    result = at.call("bmm.out", a, b, out=at.new((count, rows, columns)))
    return result.reshaped(*batch, rows, columns)


def _attention(
    at: _Emitter,
    op: ops.Attention,
    queries: PteTensor,
    keys: PteTensor,
    values: PteTensor,
    *bias: PteTensor,
) -> PteTensor:
    last = len(keys.shape) - 1
    axes = *range(last - 1), last, last - 1
    keys = at.call("permute_copy.out", keys, axes, out=at.new([keys.shape[n] for n in axes]))
    scale, lowest, zero = (constant(np.array(n, keys.dtype)) for n in (op.scale, -np.inf, 0))
    scores = _product(at, at.apply("multiply", queries, scale), keys)
    scores = at.apply("add", scores, *bias) if bias else scores
    weights = at.call("_softmax.out", scores, last, False, out=at.new(scores.shape))
    result = _product(at, weights, values)
    if not bias:
        return result
    peaks = at.call("amax.out", scores, [last], True, out=at.new((*scores.shape[:-1], 1)))
    return at.apply("select", at.apply("equal", peaks, lowest, dtype=BOOL), zero, result)


def _as_image(window: ops.Window, x: PteTensor) -> tuple[ops.Window, PteTensor]:
    """The window and the tensor, with two spatial axes."""
    if len(window.size) > 2 or x.dtype not in FLOATS:
        raise NotPortable("the portable kernels slide windows over floats, in one axis or two")
    ones = (1,) * (2 - len(window.size))
    return window.with_axes(2), x.reshaped(*x.shape[:2], *ones, *x.shape[2:])


def _convolution(at: _Emitter, op: ops.Conv, x: PteTensor, weights: PteTensor) -> PteTensor:
    (window, x), (_, weights) = _as_image(op.window, x), _as_image(op.window, weights)
    settings = None, window.stride, (0, 0), window.dilation, False, (0, 0), op.groups
    out = _as_image(op.window, at.new())[1]
    return at.call("convolution.out", x, weights, *settings, out=out).reshaped(*at.shape)


def _pool(at: _Emitter, op: ops.Pool, x: PteTensor) -> PteTensor:
    (window, x), (_, out) = _as_image(op.window, x), _as_image(op.window, at.new())
    settings = window.size, window.stride, (0, 0)
    if op.function == "add":
        return at.call("avg_pool2d.out", x, *settings, False, True, 1, out=out).reshaped(*at.shape)

    def maxima(image: PteTensor) -> PteTensor:
        arguments, values = (image, *settings, window.dilation, False), at.new(out.shape)
        at.plan.call(
            "aten::max_pool2d_with_indices.out", arguments, values, at.new(out.shape, INT64)
        )
        return values

    # The kernel passes over a NaN, so a second pool finds the windows that have one.
    zero, one, nan = (constant(np.array(n, x.dtype)) for n in (0, 1, np.nan))
    marks = at.apply("select", at.apply("equal", x, x, dtype=BOOL), zero, one)
    is_clean = at.apply("equal", maxima(marks), zero, dtype=BOOL)
    return at.apply("select", is_clean, maxima(x), nan).reshaped(*at.shape)


_WRITERS: dict[type, Callable[..., PteTensor]] = {
    **dict.fromkeys((ops.Constant, ops.Literal, ops.Iota), _source),
    ops.Elementwise: _elementwise,
    ops.Cast: lambda at, op, x: at.call("_to_copy.out", x, False, None),
    ops.Checked: _checked,
    ops.Reduce: _reduce,
    ops.Scan: _scan,
    ops.Order: _order,
    ops.Reshape: lambda at, op, x: x.reshaped(*op.shape),
    ops.Permute: lambda at, op, x: at.call("permute_copy.out", x, op.axes),
    ops.Broadcast: lambda at, op, x: at.expanded(x, op.shape),
    ops.Slice: _slice,
    ops.Strided: lambda at, op, x: at.call(
        "as_strided_copy.out", x, op.shape, op.strides, op.start
    ),
    ops.Concat: lambda at, op, *parts: at.call("cat.out", parts, op.axis),
    ops.Pad: _pad,
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    ops.MatMul: lambda at, op, a, b: _product(at, a, b),
    ops.Attention: _attention,
    ops.Conv: _convolution,
    ops.Pool: _pool,
}
