"""Lowers a region's operations to TFLite operators.

A value is held with its axes in whatever order its maker likes, and is transposed only for a reader
that needs another. So a network of convolutions is transposed only at its inputs and outputs.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensmith.core.dtypes import FLOAT32, INT32, Array
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.targets.npu.network import (
    FIXED_SCALES,
    FUSED_CLAMPS,
    KEEP_THE_SCALE,
    Network,
    NpuTensor,
    Operator,
    same_margins,
)
from tensmith.targets.npu.operations import Operation
from tensmith.targets.npu.resizing import BILINEAR, NEAREST

Order: TypeAlias = tuple[int, ...]  # the value's axis for each axis of the tensor
Held: TypeAlias = tuple[NpuTensor, Order]

_LONG_AXIS = 4096  # Two axes are not made one of this length, which no Ethos-U takes a mean of.


def lower(
    operations: Sequence[Operation], wanted: Collection[Node], earlier: Mapping[Node, NpuTensor]
) -> Network:
    """The network. `wanted` are the values needed outside, `earlier` other regions' results."""
    region = _Region(earlier)
    for operation in operations:
        region.operation = operation
        tensor, order = _RULES.get(str(operation.kind), _activation)(region, operation)
        region.held[operation.result] = {order: region.clamped(tensor)}
    outputs: dict[Node, NpuTensor] = {}
    for operation in operations:
        if operation.result in wanted:
            region.operation = operation
            outputs[operation.result] = region.output(operation.result, outputs.values())
    return Network(region.inputs, outputs, tuple(region.operators)).pruned()


def _integers(values: Any) -> NpuTensor:
    array = np.array(values, INT32)
    return NpuTensor(array.shape, INT32, array)


def _floats(values: Any) -> NpuTensor:
    array = np.array(values, FLOAT32)
    return NpuTensor(array.shape, data=array)


def _in_order(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def _plain(node: Node) -> Order:
    return tuple(range(node.rank))


def _channels_last(node: Node) -> Order:
    return 0, *range(2, node.rank), 1


class _Region:
    operation: Operation  # the one that is being lowered

    def __init__(self, earlier: Mapping[Node, NpuTensor]) -> None:
        self.earlier = earlier
        self.inputs: dict[Node, NpuTensor] = {}
        self.held: dict[Node, dict[Order, NpuTensor]] = {}
        self.operators: list[Operator] = []
        self._unshaped: dict[NpuTensor, NpuTensor] = {}
        self._untransposed: dict[NpuTensor, Held] = {}
        self._transposes: dict[Held, NpuTensor] = {}

    def add(
        self, kind: str, inputs: Sequence[NpuTensor], shape: Sequence[Any], **options: Any
    ) -> NpuTensor:
        if kind in KEEP_THE_SCALE:
            output = NpuTensor(tuple(shape), fixed=inputs[0].fixed)
        else:
            result, limits = self.operation.result, self.operation.clamp
            output = NpuTensor(
                tuple(shape), holds=result, limits=limits, fixed=FIXED_SCALES.get(kind)
            )
        self.operators.append(Operator(kind, tuple(inputs), output, options, self.operation))
        return output

    def fusing(
        self, kind: str, inputs: Sequence[NpuTensor], shape: Sequence[Any], **options: Any
    ) -> NpuTensor:
        """Adds an operator with the operation's clamp fused, if TFLite has a name for it."""
        name = FUSED_CLAMPS.get(self.operation.clamp, "NONE")
        return self.add(kind, inputs, shape, fused_activation_function=name, **options)

    def clamped(self, x: NpuTensor) -> NpuTensor:
        """Adds the operation's clamp, if it has not been fused."""
        is_alone = self.operation.kind == "CLAMP"
        clamp, name = self.operation.clamp, FUSED_CLAMPS.get(self.operation.clamp)
        if name in ("RELU", "RELU6") and is_alone:
            return self.add(name, [x], x.shape)
        if is_alone:  # The clamp's bounds then fall on int8 values, or nearly.
            x = self.add("QUANTIZE", [x], x.shape)
        for kind, end in zip(("MAXIMUM", "MINIMUM"), clamp, strict=True):
            if (is_alone or not name) and math.isfinite(end):
                x = self.joining(kind, [x, _floats(np.full((1,) * len(x.shape), end))], x.shape)
        return x

    def joining(
        self, kind: str, inputs: Sequence[NpuTensor], shape: Sequence[Any], **options: Any
    ) -> NpuTensor:
        """An operator that gives its tensors one scale, which must hold its result too."""
        free = [self.add("QUANTIZE", [x], x.shape) if x.fixed else x for x in inputs]
        output = self.add(kind, free, shape, **options)
        output.holds, output.limits = self.operation.result, self.operation.clamp
        return output

    def order_of(self, *operands: Node | Array) -> Order:
        """The axis order of an operand of the result's rank; if possible, not the plain one."""
        result = self.operation.result
        whole = [x for x in operands if isinstance(x, Node) and x.rank == result.rank]
        whole.sort(key=lambda x: x.type.size != result.type.size)
        orders = (next(iter(self.held[x])) for x in whole if x in self.held)
        return next((order for order in orders if order != _plain(result)), _plain(result))

    def get(self, x: Node | Array, order: Order | None = None) -> NpuTensor:
        """A value in this axis order, with axes of 1 in front if the order is longer."""
        order = tuple(range(len(x.shape))) if order is None else order
        shape = (1,) * (len(order) - len(x.shape)) + x.shape
        if not isinstance(x, Node):
            return _floats(x.reshape(shape).transpose(order))
        if x not in self.held:
            fixed = self.earlier[x].fixed if x in self.earlier else None
            holds = None if x in self.earlier else x
            self.inputs[x] = NpuTensor(_in_order(x.shape, _plain(x)), holds=holds, fixed=fixed)
            self.held[x] = {_plain(x): self.inputs[x]}
        held = self.held[x]
        if order not in held:
            own, tensor = next(iter(held.items()))
            extra = len(order) - len(own)
            tensor = self.reshaped(tensor, (1,) * extra + tensor.shape)
            own = (*range(extra), *(axis + extra for axis in own))
            held[order] = self._transposed(tensor, [own.index(axis) for axis in order])
        return held[order]

    def output(self, node: Node, others: Collection[NpuTensor]) -> NpuTensor:
        """An output, with its own reshape if needed: Vela loses one that leads to a transpose."""
        x = self.get(node)
        if x in self._unshaped or x in (*self.inputs.values(), *others):
            return self.add("RESHAPE", [self._unshaped.get(x, x), _integers(x.shape)], x.shape)
        return x

    def reshaped(self, x: NpuTensor, shape: Sequence[Any]) -> NpuTensor:
        x = self._unshaped.get(x, x) if x.shape != tuple(shape) else x
        if x.shape == tuple(shape):
            return x
        result = self.add("RESHAPE", [x, _integers(shape)], shape)
        self._unshaped[result] = x
        return result

    def padded(self, x: NpuTensor, margins: Sequence[tuple[int, int]], fill: float) -> NpuTensor:
        shape = [extent + sum(pair) for extent, pair in zip(x.shape, margins, strict=True)]
        if fill == 0:
            return self.add("PAD", [x, _integers(margins)], shape)
        inputs = [x, _integers(margins), _floats([fill])]
        return (self.joining if math.isfinite(fill) else self.add)("PADV2", inputs, shape)

    def image(self, x: Node | Array) -> NpuTensor:
        """A value as NHWC, with a height of 1 if it has only a width."""
        assert isinstance(x, Node)
        return self.reshaped(self.get(x, _channels_last(x)), _image_shape(x))

    def from_image(self, x: NpuTensor) -> Held:
        result = self.operation.result
        order = _channels_last(result)
        return self.reshaped(x, _in_order(result.shape, order)), order

    def _transposed(self, x: NpuTensor, axes: Sequence[int]) -> NpuTensor:
        if x in self._untransposed:
            x, earlier = self._untransposed[x]
            axes = _in_order(earlier, axes)
        long, shape = [axis for axis in axes if x.shape[axis] > 1], _in_order(x.shape, axes)
        if long == sorted(long):
            return self.reshaped(x, shape)
        if (key := (x, tuple(axes))) not in self._transposes:
            self._transposes[key] = self.add("TRANSPOSE", [x, _integers(axes)], shape)
            self._untransposed[self._transposes[key]] = key
        return self._transposes[key]


def _image_shape(x: Node) -> tuple[Any, ...]:
    return x.shape[0], *(1,) * (4 - x.rank), *x.shape[2:], x.shape[1]


def _windowed(
    r: _Region, op: Operation, fill: float
) -> tuple[NpuTensor, ops.Window, dict[str, Any]]:
    """The image, with any padding that TFLite has no name for; the window; and their options."""
    x, given = r.image(op.operands[0]), op.settings["window"]
    window, missing = given.with_axes(2), 2 - len(given.size)
    margins, same, counts = [], [], _image_shape(op.result)[1:3]
    for axis, (before, _) in enumerate(((0, 0),) * missing + op.settings["margins"]):
        extent, reach, stride = x.shape[1 + axis], window.reach[axis], window.stride[axis]
        margins.append((before, max(0, (counts[axis] - 1) * stride + reach - extent - before)))
        same.append(
            same_margins(extent, reach, stride) if counts[axis] == -(-extent // stride) else None
        )
    padding = "VALID"
    if margins != [(0, 0)] * 2:
        # TFLite's average leaves its own padding out of the count.
        if margins == same and op.kind != "AVERAGE_POOL_2D":
            padding = "SAME"
        else:
            x = r.padded(x, [(0, 0), *margins, (0, 0)], fill)
    options = {"padding": padding, "stride_h": window.stride[0], "stride_w": window.stride[1]}
    return x, window, options


def _bias(op: Operation) -> NpuTensor:
    tensor = _floats(np.broadcast_to(op.settings.get("bias", 0), len(op.settings["weights"])))
    tensor.dtype = INT32
    return tensor


def _convolution(r: _Region, op: Operation) -> Held:
    (x, window, options), groups = _windowed(r, op, 0), op.settings["groups"]
    options |= {"dilation_h_factor": window.dilation[0], "dilation_w_factor": window.dilation[1]}
    weights = op.settings["weights"].reshape(*op.settings["weights"].shape[:2], *window.size)
    kind, axes = "CONV_2D", (0, 2, 3, 1)
    if groups == x.shape[-1] > 1:
        kind, axes = "DEPTHWISE_CONV_2D", (1, 2, 3, 0)
        options["depth_multiplier"] = len(weights) // groups
    inputs = [x, NpuTensor(_in_order(weights.shape, axes), data=weights.transpose(axes)), _bias(op)]
    return r.from_image(r.fusing(kind, inputs, _image_shape(op.result), **options))


def _pool(r: _Region, op: Operation) -> Held:
    x, window, options = _windowed(r, op, -math.inf if op.kind == "MAX_POOL_2D" else 0)
    options |= {"filter_height": window.size[0], "filter_width": window.size[1]}
    return r.from_image(r.add(str(op.kind), [x], _image_shape(op.result), **options))


def _resize(r: _Region, op: Operation) -> Held:
    shape = _image_shape(op.result)
    inputs = [r.image(op.operands[0]), _integers(shape[1:3])]
    return r.from_image(r.add(str(op.kind), inputs, shape, **op.settings))


def _linear(r: _Region, op: Operation) -> Held:
    x, weights = r.get(op.operands[0]), op.settings["weights"]
    rows = math.prod(x.shape[:-1])
    inputs = [r.reshaped(x, (rows, x.shape[-1])), NpuTensor(weights.shape, data=weights), _bias(op)]
    result = r.fusing("FULLY_CONNECTED", inputs, (rows, len(weights)))
    return r.reshaped(result, op.result.shape), _plain(op.result)


def _batch_matmul(r: _Region, op: Operation) -> Held:
    """A product of three axes, as Neutron has it. The rows of a whole batch share a lone matrix."""
    nodes = op.result.operands
    *leading, depth, columns = nodes[1].shape
    batch = math.prod(leading)
    shapes = (batch, nodes[0].type.size // (batch * depth), depth), (batch, depth, columns)
    inputs = []
    for x, node, shape in zip(op.operands, nodes, shapes, strict=True):
        if not isinstance(x, Node):
            inputs.append(_floats(np.broadcast_to(x, node.shape).reshape(shape)))  # type: ignore[arg-type]
            continue
        tensor = r.get(x)
        if tensor.fixed and tensor.fixed[1]:  # Both zero points must be 0.
            tensor = r.add("QUANTIZE", [tensor], tensor.shape)
            tensor.holds = x
        inputs.append(r.reshaped(tensor, shape))
    result = r.add("BATCH_MATMUL", inputs, (*shapes[0][:2], columns))
    return r.reshaped(result, op.result.shape), _plain(op.result)


def _binary(r: _Region, op: Operation) -> Held:
    order, add = r.order_of(*op.operands), r.joining if op.kind in KEEP_THE_SCALE else r.fusing
    inputs = [r.get(x, order) for x in op.operands]
    return add(str(op.kind), inputs, _in_order(op.result.shape, order)), order


def _prelu(r: _Region, op: Operation) -> Held:
    x, slopes = op.operands
    order = _channels_last(op.result) if op.result.rank > 2 else _plain(op.result)
    inputs = [r.get(x, order), r.get(slopes, order)]
    return r.add("PRELU", inputs, inputs[0].shape), order


def _activation(r: _Region, op: Operation) -> Held:
    x = r.get(op.operands[0], order := r.order_of(*op.operands))
    return x if op.kind == "CLAMP" else r.add(str(op.kind), [x], x.shape, **op.settings), order


def _softmax(r: _Region, op: Operation) -> Held:
    last = op.settings["axis"]
    order = (*(axis for axis in r.order_of(*op.operands) if axis != last), last)
    x = r.get(op.operands[0], order)
    return r.add("SOFTMAX", [x], x.shape, beta=1.0), order


def _mean(r: _Region, op: Operation) -> Held:
    """A mean over an image's rows and columns, which is the form that every NPU has."""
    (x,), axes = op.operands, op.settings["axes"]
    order = r.order_of(x)
    if not _are_together(order, axes, x.shape):
        order = _plain(op.result)
    is_long = order[0] not in axes and math.prod(_in_order(x.shape, axes)) >= _LONG_AXIS
    if is_long or not _are_together(order, axes, x.shape):
        order = (*axes, *(axis for axis in order if axis not in axes))
    tensor, places = r.get(x, order), sorted(order.index(axis) for axis in axes)
    before, after = math.prod(tensor.shape[: places[0]]), math.prod(tensor.shape[places[-1] + 1 :])
    width = tensor.shape[places[-1]]
    height = math.prod(tensor.shape) // (before * width * after)
    # The batch stays 1, so what comes before the axes has to be the rows.
    sides, reduced = ((height, width), [1, 2]) if before == 1 else ((before, height * width), [2])
    inputs = [r.reshaped(tensor, (1, *sides, after)), _integers(reduced)]
    result = r.add("MEAN", inputs, (1, before, 1, after), keep_dims=True)
    return r.reshaped(result, _in_order(op.result.shape, order)), order


def _are_together(order: Order, axes: Sequence[int], shape: Sequence[Any]) -> bool:
    places = [place for place, axis in enumerate(x for x in order if shape[x] > 1) if axis in axes]
    return places[-1] - places[0] < len(places)


def _reshape(r: _Region, op: Operation) -> Held:
    if op.operands[0].shape == op.result.shape:
        return r.get(op.operands[0], order := r.order_of(*op.operands)), order
    return r.reshaped(r.get(op.operands[0]), op.result.shape), _plain(op.result)


def _transpose(r: _Region, op: Operation) -> Held:
    order = r.order_of(*op.operands)
    return r.get(op.operands[0], order), tuple(map(op.settings["axes"].index, order))


def _slice(r: _Region, op: Operation) -> Held:
    order = r.order_of(*op.operands)
    shape = _in_order(op.result.shape, order)
    starts = [op.settings["start"] * (axis == op.settings["axis"]) for axis in order]
    inputs = [r.get(op.operands[0], order), _integers(starts), _integers(shape)]
    return r.add("SLICE", inputs, shape), order


def _pad(r: _Region, op: Operation) -> Held:
    order = r.order_of(*op.operands)
    margins = _in_order(op.settings["margins"], order)
    return r.padded(r.get(op.operands[0], order), margins, op.settings["fill"]), order


def _concatenate(r: _Region, op: Operation) -> Held:
    order = r.order_of(*op.operands)
    parts = [
        r.get(x if isinstance(x, Node) else np.broadcast_to(x, node.shape), order)  # type: ignore[arg-type]
        for x, node in zip(op.operands, op.result.operands, strict=True)
    ]
    shape, axis = _in_order(op.result.shape, order), order.index(op.settings["axis"])
    return r.joining("CONCATENATION", parts, shape, axis=axis), order


_RULES: dict[str, Callable[[_Region, Operation], Held]] = {
    "CONVOLUTION": _convolution,
    "FULLY_CONNECTED": _linear,
    "BATCH_MATMUL": _batch_matmul,
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), _pool),
    **dict.fromkeys((NEAREST, BILINEAR), _resize),
    **dict.fromkeys(("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"), _binary),
    "PRELU": _prelu,
    "SOFTMAX": _softmax,
    "MEAN": _mean,
    "RESHAPE": _reshape,
    "TRANSPOSE": _transpose,
    "SLICE": _slice,
    "PAD": _pad,
    "CONCATENATION": _concatenate,
}
