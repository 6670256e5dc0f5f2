"""Builds a quantised network in the graph IR, so that the host computes what TFLite defines."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import FLOAT64, INT8, INT32, INT64, Array, DType
from tensmith.core.origin import Origin
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import remove_dead_code
from tensmith.passes.lower_to_integers import as_type
from tensmith.passes.narrow_products import integer_sums
from tensmith.passes.quantised_values import Quantised, Scale
from tensmith.targets.npu import fixed_point, resizing
from tensmith.targets.npu.fixed_point import scaled, split, times
from tensmith.targets.npu.network import PRODUCTS, Network, NpuTensor, Operator, same_margins
from tensmith.targets.npu.partition import Partition
from tensmith.targets.npu.stitching import stitch

_CHANNELS_FIRST, _CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_HEADROOM = 20  # bits by which the terms of a sum are made finer


def simulate(partition: Partition, io_scales: Mapping[int, Scale], int8_type: DType) -> Graph:
    """A graph with float I/O, even at `io_scales`. `int8_type` is the host's fastest."""
    graph, host = partition.graph, _Host(int8_type)

    def converted(nodes: Sequence[Node], values: Sequence[Node], first: int) -> list[Node]:
        triples = enumerate(zip(nodes, values, strict=True), first)
        return [
            host.convert(node, x, io_scales[n]) if n in io_scales else x for n, (node, x) in triples
        ]

    inputs = converted(graph.inputs, [host.compute(node, ()) for node in graph.inputs], 0)
    outputs = converted(graph.outputs, stitch(partition, host, inputs, io_scales), len(inputs))
    return remove_dead_code(host.g.finish(outputs))


class _Host:
    def __init__(self, int8_type: DType) -> None:
        self.g, self._int8_type = GraphBuilder(), int8_type

    def compute(self, node: Node, operands: Sequence[Node]) -> Node:
        self.g.origins = node.origins
        result = self.g.add(node.op, *operands)
        if isinstance(node.op, ops.Checked):  # An assertion has no reader.
            self.g.keep(result)
        return result

    def convert(self, node: Node, x: Node, scale: Scale) -> Node:
        g, step, is_int8 = self.g, np.float32(scale[0]), x.dtype == INT8
        beside = node.origins[-1] if node.origins else Origin("")
        g.origins = (replace(beside, op="dequantize" if is_int8 else "quantize"),)
        op, factor = (
            (ops.Dequantize(), step) if is_int8 else (ops.Quantize(INT8, -128, 127), 1 / step)
        )
        return g.add(op, x, g.constant(np.asarray(factor)), g.literal(scale[1], INT32))

    def delegate(self, network: Network, inputs: Sequence[Node]) -> list[Node]:
        g, values = self.g, dict(zip(network.inputs.values(), inputs, strict=True))
        for op in network.operators:
            g.origins = op.source.origins if op.source else ()
            tensors = op.inputs[:1] if op.kind in _ON_ANY_BYTES else op.inputs
            operands = [
                values[x] if x.data is None else g.constant(x.data)
                for x in tensors
                if x.dtype == INT8
            ]
            values[op.output] = self._operate(op, operands)
        return [values[x] for x in network.outputs.values()]

    def _operate(self, op: Operator, operands: Sequence[Node]) -> Node:
        """Adds an operator. Our kernels want channels first, and the host's 8-bit type.

        Between two operators the conversions cancel, and leave them free to be fused.
        """
        g, int8_type = self.g, self._int8_type
        if op.kind in _IN_TFLITE_LAYOUT:
            return _IN_TFLITE_LAYOUT[op.kind](g, op, *operands)
        is_image = len(op.output.shape) == 4
        there, back = (
            (_CHANNELS_FIRST, _CHANNELS_LAST) if is_image else [range(len(op.output.shape))] * 2
        )
        operands = [g.permute(as_type(g, x, int8_type), there) for x in operands]
        if op.kind in _ON_ANY_BYTES:
            result = _ON_ANY_BYTES[op.kind](g, op, operands[0], 128 * (int8_type != INT8))
        else:
            result = _RULES.get(op.kind, _look_up)(g, op, *(as_type(g, x, INT8) for x in operands))
        return as_type(g, g.permute(as_type(g, result, int8_type), back), INT8)


def _centred(g: GraphBuilder, x: Node, tensor: NpuTensor) -> Term:
    return g.term(x).to(INT64) - tensor.zero_point


def _to_int8(op: Operator, centred: Term) -> Node:
    low, high = op.value_range
    shifted = centred.to(INT32) + op.output.zero_point
    result: Node = shifted.call("maximum", low).call("minimum", high).to(INT8).value
    return result


def _image(g: GraphBuilder, op: Operator, x: Node, fill: int) -> tuple[Node, ops.Window]:
    window = ops.Window(op.window, op.stride, op.dilation)
    if op.options["padding"] == "SAME":
        x = g.pad(
            x, list(map(same_margins, op.inputs[0].shape[1:3], window.reach, op.stride)), fill
        )
    return x, window


def _product(g: GraphBuilder, op: Operator, x: Node, shift: int) -> Node:
    source, weights, bias = op.inputs
    assert weights.data is not None and bias.data is not None
    zero_point, (low, high) = source.zero_point + shift, op.value_range
    product: ops.Conv | ops.MatMul
    if op.kind == "FULLY_CONNECTED":
        product, array, rounding = ops.MatMul(), weights.data.T, ops.Rounding.TFLITE_ONCE
    else:
        (x, window), rounding = _image(g, op, x, zero_point), ops.Rounding.TFLITE_TWICE
        array = weights.data.transpose(_CHANNELS_FIRST if op.kind == "CONV_2D" else (3, 0, 1, 2))
        product = ops.Conv(window, source.shape[-1] // array.shape[1])

    def by_channel(values: Array) -> Node:
        return g.constant(values.reshape(-1, *(1,) * (x.rank - 2)))

    zeros = g.literal(zero_point, INT32)
    sums = integer_sums(g, product, Quantised(x, zeros, zeros), array)
    assert sums is not None
    multipliers = weights.steps.astype(FLOAT64) * float(source.step) / float(op.output.step)
    return g.add(
        ops.Quantize(x.dtype, low + shift, high + shift, rounding),
        g.apply("add", sums, by_channel(bias.data)),
        by_channel(multipliers),
        g.literal(op.output.zero_point + shift, INT32),
    )


def _sum(g: GraphBuilder, op: Operator, *operands: Node) -> Node:
    common = 2 * float(max(x.step for x in op.inputs))
    a, b = (
        scaled(_centred(g, x, tensor) << _HEADROOM, *split(float(tensor.step) / common))
        for x, tensor in zip(operands, op.inputs, strict=True)
    )
    multiplier = common / (float(op.output.step) * 2**_HEADROOM)
    return _to_int8(op, scaled(a + b if op.kind == "ADD" else a - b, *split(multiplier)))


def _multiply(g: GraphBuilder, op: Operator, a: Node, b: Node) -> Node:
    left, right = op.inputs
    product = _centred(g, a, left) * _centred(g, b, right)
    return _to_int8(
        op, scaled(product, *split(float(left.step) * float(right.step) / float(op.output.step)))
    )


def _batch_matmul(g: GraphBuilder, op: Operator, a: Node, b: Node) -> Node:
    left, right = op.inputs
    assert left.zero_point == right.zero_point == 0
    sums = g.term(g.add(ops.MatMul(), g.cast(a, INT32), g.cast(b, INT32))).to(INT64)
    multiplier = float(left.step) * float(right.step) / float(op.output.step)
    return _to_int8(op, scaled(sums, *split(multiplier)))


def _prelu(g: GraphBuilder, op: Operator, x: Node, slopes: Node) -> Node:
    source, weights = op.inputs
    centred = _centred(g, x, source)
    ratio = float(source.step) / float(op.output.step)
    above = scaled(centred, *split(ratio))
    below = scaled(centred * _centred(g, slopes, weights), *split(ratio * float(weights.step)))
    return _to_int8(op, (centred.to(INT32) < 0).pick(below.to(INT32), above.to(INT32)))


def _mean(g: GraphBuilder, op: Operator, x: Node) -> Node:
    source, axes = op.inputs[0], op.setting(1)
    count = math.prod(source.shape[axis] for axis in axes)
    mantissa, exponent = split(float(source.step) / float(op.output.step))
    shift = min(count.bit_length() - 1, 31 + exponent)
    sums = g.term(g.reduce("add", g.cast(x, INT32), axes)).to(INT64) - count * source.zero_point
    return _to_int8(op, scaled(sums, (mantissa << shift) // count, exponent - shift))


def _pool(g: GraphBuilder, op: Operator, x: Node) -> Node:
    x, window = _image(g, op, x, -128)
    if op.kind == "MAX_POOL_2D":
        return g.add(ops.Pool("maximum", window), x)
    sums = g.term(g.add(ops.Pool("add", window, INT32), x))
    return _divided(sums, window.taps)


def _divided(sums: Term, count: int) -> Node:
    """Integer division, rounded with ties away from zero."""
    nudged = (sums > 0).pick(sums + count // 2, sums - count // 2)
    result: Node = nudged.call("quotient", count).to(INT8).value
    return result


def _resize(g: GraphBuilder, op: Operator, x: Node) -> Node:
    for axis in (1, 2):
        sides = op.inputs[0].shape[axis], op.output.shape[axis]
        if op.kind == resizing.NEAREST:
            pixels = resizing.nearest_pixels(*sides, op.options["half_pixel_centers"])
            x = g.take_along(x, axis, g.constant(pixels))
            continue
        *places, weights = resizing.neighbours(*sides, op.options["align_corners"])
        first, second = (g.term(g.take_along(x, axis, g.constant(n))).to(INT32) for n in places)
        share = g.term(g.constant(weights.astype(INT32).reshape(-1, *(1,) * (3 - axis))))
        x = (first * resizing.WHOLE + (second - first) * share).value
    return x if x.dtype == INT8 else _divided(g.term(x), resizing.WHOLE**2)


def _softmax(g: GraphBuilder, op: Operator, x: Node) -> Node:
    last = [x.rank - 1]
    gaps = g.term(g.reduce("maximum", g.cast(x, INT32), last)) - g.term(x).to(INT32)
    weights = g.term(g.take(g.constant(fixed_point.exponentials(op.inputs[0].step)), [gaps.value]))
    total = g.term(g.reduce("add", fixed_point.halved(weights, 12).value, last))
    # The peak alone makes it 2**19.
    doublings = sum(
        ((total >= 1 << bit).to(INT64) for bit in range(21, 31)), (total >= 1 << 20).to(INT64)
    )
    inverse = (fixed_point.reciprocal(total << 11 - doublings) * 2).call("minimum", fixed_point.ONE)
    return _to_int8(op, (times(weights, inverse) >> doublings + 22) + 1 >> 1)


def _look_up(g: GraphBuilder, op: Operator, x: Node) -> Node:
    return g.take(g.constant(fixed_point.table_of(op)), [(g.term(x).to(INT32) + 128).value])


def _pad(g: GraphBuilder, op: Operator, x: Node, shift: int) -> Node:
    fill = op.setting(2)[0] if op.kind == "PADV2" else op.output.zero_point
    axes = _CHANNELS_FIRST if x.rank == 4 else range(x.rank)
    return g.pad(x, [tuple(op.setting(1)[axis]) for axis in axes], fill + shift)


def _slice(g: GraphBuilder, op: Operator, x: Node) -> Node:
    for axis, (start, length) in enumerate(zip(op.setting(1), op.output.shape, strict=True)):
        x = g.slice(x, axis, start, length)
    return x


_ON_ANY_BYTES = {**dict.fromkeys(PRODUCTS, _product), "PAD": _pad, "PADV2": _pad}
_RULES: dict[str, Callable[..., Node]] = {
    "ADD": _sum,
    "SUB": _sum,
    "MUL": _multiply,
    "PRELU": _prelu,
    "MAXIMUM": lambda g, op, *both: g.apply("maximum", *both),
    "MINIMUM": lambda g, op, *both: g.apply("minimum", *both),
    "MAX_POOL_2D": _pool,
    "AVERAGE_POOL_2D": _pool,
}
# These name their axes.
_IN_TFLITE_LAYOUT: dict[str, Callable[..., Node]] = {
    resizing.NEAREST: _resize,
    resizing.BILINEAR: _resize,
    "BATCH_MATMUL": _batch_matmul,
    "MEAN": _mean,
    "SOFTMAX": _softmax,
    "SLICE": _slice,
    "RESHAPE": lambda g, op, *x: g.reshape(*x, op.output.shape),
    "TRANSPOSE": lambda g, op, *x: g.permute(*x, op.setting(1)),
    "CONCATENATION": lambda g, op, *parts: g.concat(parts, op.options["axis"]),
}
