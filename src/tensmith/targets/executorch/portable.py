"""Writes the graph's primitive operators as calls of ExecuTorch's portable kernels."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensmith.core.dtypes import BOOL, FLOAT32, FLOATS, INT8, INT64, Array, DType
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.passes.coded import known
from tensmith.targets.executorch.container import SCALAR_TYPES
from tensmith.targets.executorch.plan import MaybeTensors, PlanBuilder, Tensor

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
    """The text says why."""


def write_node(plan: PlanBuilder, node: Node, operands: Sequence[Tensor]) -> Tensor:
    if node.dtype.name not in SCALAR_TYPES:
        raise NotPortable(f"the portable kernels have no {node.dtype}")
    if (write := _WRITERS.get(type(node.op))) is None:
        raise NotPortable("ExecuTorch has no portable kernel for it")
    return write(_Site(plan, node), node.op, *operands)


def write_coding(plan: PlanBuilder, x: Tensor, step: float, zero: int, label: str) -> Tensor:
    """From float32 to int8, or back."""
    settings = step, zero, -128, 127, SCALAR_TYPES["int8"]
    dtype, verb, more = (
        (FLOAT32, "dequantize", [None]) if x.dtype == INT8 else (INT8, "quantize", [])
    )
    out = Tensor.new(dtype, x.shape, f"{dtype} {label}")
    plan.call(f"quantized_decomposed::{verb}_per_tensor.out", (x, *settings, *more), out)
    return out


class _Site:
    """Where one node is being written."""

    def __init__(self, plan: PlanBuilder, node: Node) -> None:
        self.plan, self.node = plan, node
        self.shape: tuple[Any, ...] = node.shape

    def new(self, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Tensor:
        dtype = self.node.dtype if dtype is None else dtype
        label = f"{dtype} result of {self.node.origins[-1] if self.node.origins else 'a copy'}"
        return Tensor.new(dtype, self.shape if shape is None else shape, label)

    def call(self, name: str, *arguments: Any, out: Tensor | None = None) -> Tensor:
        """By default, the result has the node's type."""
        out = out or self.new()
        self.plan.call(f"aten::{name}", arguments, out)
        return out

    def apply(self, function: str, *operands: Tensor, dtype: DType | None = None) -> Tensor:
        name, *settings = _FUNCTIONS[function]
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        return self.call(name, *operands, *settings, out=self.new(shape, dtype))

    def expanded(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if math.prod(x.shape) == math.prod(shape):
            return x.reshaped(*shape)
        return self.call("expand_copy.out", x, shape, False, out=self.new(shape, x.dtype))


def constant(array: Array) -> Tensor:
    return Tensor.new(array.dtype, array.shape, "", array)


def _source(at: _Site, op: ops.Source) -> Tensor:
    return constant(op.evaluate(operator.index))


def _elementwise(at: _Site, op: ops.Elementwise, *operands: Tensor) -> Tensor:
    if op.function == "fma":
        return at.apply("add", at.apply("multiply", *operands[:2]), operands[2])
    if op.function == "sign_bit":  # The sign of a zero shows in its reciprocal.
        (x,) = operands
        zero, one = (constant(np.array(n, x.dtype)) for n in (0, 1))
        inverse = at.apply("divide", one, x, dtype=x.dtype)
        return at.apply("or", at.apply("less", x, zero), at.apply("less", inverse, zero))
    return at.apply(op.function, *operands)


def _reduce(at: _Site, op: ops.Reduce, x: Tensor) -> Tensor:
    if op.function == "add":
        return at.call("sum.IntList_out", x, op.axes, True, SCALAR_TYPES[x.dtype.name])
    if op.function != "multiply":
        return at.call(f"a{op.function[:3]}.out", x, op.axes, True)
    for axis in op.axes:
        out = at.new([1 if n == axis else extent for n, extent in enumerate(x.shape)])
        x = at.call("prod.int_out", x, axis, True, SCALAR_TYPES[x.dtype.name], out=out)
    return x


def _scan(at: _Site, op: ops.Scan, x: Tensor) -> Tensor:
    if op.function != "add":
        raise NotPortable("the portable kernels have running sums, but no other scan")
    return at.call("cumsum.out", x, op.axis, SCALAR_TYPES[x.dtype.name])


def _order(at: _Site, op: ops.Order, x: Tensor) -> Tensor:
    if not any("topk" in origin.op for origin in at.node.origins):
        raise NotPortable("the portable kernels have no stable sort")
    arguments, places = (x, op.count, len(x.shape) - 1, op.descending, True), at.new()
    at.plan.call("aten::topk.values", arguments, at.new(dtype=x.dtype), places)
    return places


def _slice(at: _Site, op: ops.Slice, x: Tensor) -> Tensor:
    start, step = op.start, abs(op.step)
    if op.step < 0:
        x = at.call("flip.out", x, [op.axis], out=at.new(x.shape))
        start = x.shape[op.axis] - 1 - start
    stop = start + (op.length - 1) * step + 1
    return at.call("slice_copy.Tensor_out", x, op.axis, start, stop, step)


def _pad(at: _Site, op: ops.Pad, x: Tensor, _: Tensor) -> Tensor:
    if (fill := known(at.node.operands[1])) is None:
        raise NotPortable("the portable kernels pad only with a constant")
    margins = [margin for pair in reversed(op.margins) for margin in pair]
    return at.call("constant_pad_nd.out", x, margins, fill.item())


def _scatter(at: _Site, op: ops.Scatter, table: Tensor, updates: Tensor, *places: Tensor) -> Tensor:
    if op.function not in (None, "add"):
        raise NotPortable("the portable kernels scatter only by replacing, or by adding numbers")
    return at.call("index_put.out", table, MaybeTensors(places), updates, op.function == "add")


def _product(at: _Site, a: Tensor, b: Tensor) -> Tensor:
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
    at: _Site, op: ops.Attention, queries: Tensor, keys: Tensor, values: Tensor, *bias: Tensor
) -> Tensor:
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


def _as_image(window: ops.Window, x: Tensor) -> tuple[ops.Window, Tensor]:
    """With two axes for the window to slide over."""
    if len(window.size) > 2 or x.dtype not in FLOATS:
        raise NotPortable("the portable kernels slide windows over floats, in one axis or two")
    ones = (1,) * (2 - len(window.size))
    return window.with_axes(2), x.reshaped(*x.shape[:2], *ones, *x.shape[2:])


def _convolution(at: _Site, op: ops.Conv, x: Tensor, weights: Tensor) -> Tensor:
    (window, x), (_, weights) = _as_image(op.window, x), _as_image(op.window, weights)
    settings = None, window.stride, (0, 0), window.dilation, False, (0, 0), op.groups
    out = _as_image(op.window, at.new())[1]
    return at.call("convolution.out", x, weights, *settings, out=out).reshaped(*at.shape)


def _pool(at: _Site, op: ops.Pool, x: Tensor) -> Tensor:
    (window, x), (_, out) = _as_image(op.window, x), _as_image(op.window, at.new())
    arguments = x, window.size, window.stride, (0, 0)
    if op.function == "add":
        at.call("avg_pool2d.out", *arguments, False, True, 1, out=out)
    else:
        results = out, at.new(out.shape, INT64)
        at.plan.call(
            "aten::max_pool2d_with_indices.out", (*arguments, window.dilation, False), *results
        )
    return out.reshaped(*at.shape)


_WRITERS: dict[type, Callable[..., Tensor]] = {
    **dict.fromkeys((ops.Constant, ops.Literal, ops.Iota), _source),
    ops.Elementwise: _elementwise,
    ops.Cast: lambda at, op, x: at.call("_to_copy.out", x, False, None),
    ops.Checked: lambda at, op, x, holds: x,  # ExecuTorch has no assertions.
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
    ops.Gather: lambda at, op, x, *places: at.call("index.Tensor_out", x, MaybeTensors(places)),
    ops.Scatter: _scatter,
    ops.MatMul: lambda at, op, a, b: _product(at, a, b),
    ops.Attention: _attention,
    ops.Conv: _convolution,
    ops.Pool: _pool,
}
