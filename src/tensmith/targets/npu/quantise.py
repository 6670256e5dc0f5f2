"""Quantises an NPU's networks by TFLite's rules: one scale a tensor, and symmetric weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import FLOAT32, FLOAT64, INT8, INT32
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.quant import scales
from tensmith.quant.scales import LEVELS, SMALLEST_SCALE
from tensmith.quant.statistics import Statistics
from tensmith.targets.npu.network import KEEP_THE_SCALE, PRODUCTS, Network, NpuTensor, Operator
from tensmith.targets.npu.suitability import Seen

_LARGEST_BIAS = 1 << 24  # in steps, which leaves the rest of an int32 to 65,536 products
_FINEST_LOGITS = 2.0**-25  # Softmax multiplies by 2**26 steps, and that must be over 1.


def quantise_networks(
    networks: Sequence[Network],
    seen: Mapping[Node, Seen],
    results: Collection[Node],
    scales_linear_by_channel: bool,
) -> None:
    """Quantises in place. The model's `results` are not clipped, which would tie top classes."""
    operators = [op for network in networks for op in network.operators]
    groups = _scale_groups(networks)
    unclipped = {
        id(groups[x]) for n in networks for node, x in n.outputs.items() if node in results
    }
    # Neutron multiplies two activations only if both zero points are 0.
    symmetric = {id(groups[x]) for op in operators if op.kind == "BATCH_MATMUL" for x in op.inputs}
    for key, members in {id(members): members for members in groups.values()}.items():
        fixed = next((x.fixed for x in members if x.fixed), None)
        ranges = [_range_of(x, seen[x.holds].profile, key in unclipped) for x in members if x.holds]
        if (data := members[0].data) is not None and not ranges:
            ranges = [(float(data.min()), float(data.max()))]
        choose = _symmetric if key in symmetric else _covering
        _assign(members, *fixed or choose(ranges))
    for op in operators:
        if op.kind == "SOFTMAX" and (x := op.inputs[0]).step < _FINEST_LOGITS:
            _assign(groups[x], _FINEST_LOGITS, x.zero_point)
        if op.kind not in KEEP_THE_SCALE and op.output.step < (finest := _finest_step(op)):
            _assign(groups[op.output], finest, op.output.zero_point)

    for x in groups:
        if x.data is not None:
            x.data = np.asarray((np.rint(x.data / x.step) + x.zero_point).clip(-128, 127), INT8)
    products = [op for op in operators if op.kind in PRODUCTS and op.source]
    fingerprints = list(map(_fingerprint, products))
    uses = Counter(fingerprints)
    for op, fingerprint in zip(products, fingerprints, strict=True):
        by_channel = scales_linear_by_channel or op.kind != "FULLY_CONNECTED"
        _quantise_product(op, seen, by_channel, is_shared=uses[fingerprint] > 1)


def _scale_groups(networks: Iterable[Network]) -> dict[NpuTensor, list[NpuTensor]]:
    """For each tensor but a GEMM's or convolution's weights, all that must share its scale."""
    groups: dict[NpuTensor, list[NpuTensor]] = {}

    def join(*tensors: NpuTensor) -> None:
        first, *others = sorted((groups.setdefault(x, [x]) for x in tensors), key=len, reverse=True)
        for members in others:
            if groups[members[0]] is not first:
                first += members
                groups.update(dict.fromkeys(members, first))

    io: defaultdict[Node, list[NpuTensor]] = defaultdict(list)
    for network in networks:
        for node, x in (*network.inputs.items(), *network.outputs.items()):
            io[node].append(x)
        for op in network.operators:
            inputs = op.inputs[:1] if op.kind in PRODUCTS else op.inputs
            tensors = [x for x in (*inputs, op.output) if x.dtype == INT8]
            for group in [tensors] if op.kind in KEEP_THE_SCALE else zip(tensors):
                join(*group)
    for same in io.values():  # Quantised values pass from region to region as they are.
        join(*same)
    return groups


def _range_of(x: NpuTensor, profile: Statistics, is_unclipped: bool) -> tuple[float, float]:
    profile = replace(profile, count=profile.count * profile.low.size)
    grid = scales.cover(profile) if is_unclipped else scales.choose_qparams(profile, 0, math.inf)
    step, (floor, ceiling) = float(grid.steps[0]), x.limits
    return max(-grid.zero * step, floor), min((LEVELS - grid.zero) * step, ceiling)


def _covering(ranges: Sequence[tuple[float, float]]) -> tuple[float, int]:
    low, high = min(0, *(x for x, _ in ranges)), max(0, *(x for _, x in ranges))
    step = max((high - low or 1) / LEVELS, SMALLEST_SCALE)
    return step, round(-low / step) - 128


def _symmetric(ranges: Sequence[tuple[float, float]]) -> tuple[float, int]:
    peak = max(abs(end) for ends in ranges for end in ends)
    return max((peak or 1) / 127, SMALLEST_SCALE), 0


def _assign(members: Iterable[NpuTensor], step: float, zero_point: int) -> None:
    for x in members:
        x.steps, x.zero_point = np.full(1, step, FLOAT32), zero_point


def _finest_step(op: Operator) -> float:
    """The least output scale. A finer one adds nothing, and overflows TFLite's fixed point."""
    step = float(op.inputs[0].step)
    if op.output.fixed or op.kind in ("EXP", "LOG"):  # Those two are tables made in floats.
        return 0
    if op.kind in PRODUCTS:
        assert op.inputs[1].data is not None
        return step * float(np.abs(op.inputs[1].data).max()) / 127
    if op.kind in ("MUL", "BATCH_MATMUL"):
        return step * float(op.inputs[1].step)
    return max(float(x.step) for x in op.inputs if x.dtype == INT8) / 127


def _fingerprint(op: Operator) -> int:
    assert op.inputs[1].data is not None
    return hash(op.inputs[1].data.tobytes())


def _quantise_product(
    op: Operator, seen: Mapping[Node, Seen], by_channel: bool, is_shared: bool
) -> None:
    """Quantises weights and bias. Shared weights come out alike, and so are stored once."""
    source, weights, bias = op.inputs
    assert op.source and weights.data is not None and bias.data is not None
    axes = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2)}.get(op.kind, (0, 1))
    values, (profile, has_channels) = weights.data.transpose(axes), seen[op.source.reads[0]]
    least = np.abs(bias.data) / (float(source.step) * _LARGEST_BIAS)
    steps = np.maximum(scales.steps_of(values).reshape(-1), least).astype(FLOAT32)
    steps = steps if by_channel else steps.max(keepdims=True)
    along = steps.reshape(-1, *(1,) * (values.ndim - 1))
    has_channels &= any(isinstance(x.op, ops.Conv | ops.MatMul) for x in op.source.nodes)
    rows = profile.rows if has_channels and not is_shared else None
    quantised = scales.rounded(values / along, rows, pairs=False)
    offsets = bias.data.astype(FLOAT64)
    if has_channels:  # What rounding the weights loses on average goes into the bias.
        terms = (values - quantised * along) * scales.by_input(values, profile.mean)
        offsets += terms.sum(tuple(range(1, terms.ndim)))
    weights.data, weights.steps = np.ascontiguousarray(quantised.transpose(np.argsort(axes))), steps
    bias.steps = steps * source.step
    bias.data = (
        np.rint(offsets / bias.steps).clip(-2 * _LARGEST_BIAS, 2 * _LARGEST_BIAS).astype(INT32)
    )
