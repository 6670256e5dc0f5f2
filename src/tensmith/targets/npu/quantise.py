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
from tensmith.targets.npu.network import (
    KEEP_THE_SCALE,
    PRODUCTS,
    Network,
    Operator,
    Tensor,
)
from tensmith.targets.npu.suitability import Seen

_LARGEST_BIAS = 1 << 24  # in steps, which leaves the rest of an int32 to 65,536 products
_FINEST_LOGITS = 2.0**-25  # Softmax multiplies by 2**26 steps, and that must be over 1.


def quantise_networks(
    networks: Sequence[Network],
    seen: Mapping[Node, Seen],
    results: Collection[Node],
    scales_linear_by_channel: bool,
) -> None:
    """The model's `results` are not clipped, which would tie the classes that matter most."""
    operators = [op for network in networks for op in network.operators]
    families = _families(networks)
    unclipped = {
        id(families[x]) for n in networks for node, x in n.outputs.items() if node in results
    }
    for key, family in {id(family): family for family in families.values()}.items():
        fixed = next((x.fixed for x in family if x.fixed), None)
        ranges = [_range_of(x, seen[x.holds].profile, key in unclipped) for x in family if x.holds]
        if (data := family[0].data) is not None and not ranges:
            ranges = [(float(data.min()), float(data.max()))]
        _assign(family, *fixed or _covering(ranges))
    for op in operators:
        if op.kind == "SOFTMAX" and (x := op.inputs[0]).step < _FINEST_LOGITS:
            _assign(families[x], _FINEST_LOGITS, x.zero)
        if op.kind not in KEEP_THE_SCALE and op.output.step < (finest := _finest_step(op)):
            _assign(families[op.output], finest, op.output.zero)

    for x in families:
        if x.data is not None:
            x.data = np.asarray((np.rint(x.data / x.step) + x.zero).clip(-128, 127), INT8)
    products = [op for op in operators if op.kind in PRODUCTS and op.source]
    fingerprints = list(map(_fingerprint, products))
    uses = Counter(fingerprints)
    for op, fingerprint in zip(products, fingerprints, strict=True):
        by_channel = scales_linear_by_channel or op.kind != "FULLY_CONNECTED"
        _quantise_product(op, seen, by_channel, is_shared=uses[fingerprint] > 1)


def _families(networks: Iterable[Network]) -> dict[Tensor, list[Tensor]]:
    """For each tensor but a product's weights, all that must have its scale."""
    families: dict[Tensor, list[Tensor]] = {}

    def join(*tensors: Tensor) -> None:
        first, *others = sorted(
            (families.setdefault(x, [x]) for x in tensors), key=len, reverse=True
        )
        for family in others:
            if families[family[0]] is not first:
                first += family
                families.update(dict.fromkeys(family, first))

    ends: defaultdict[Node, list[Tensor]] = defaultdict(list)
    for network in networks:
        for node, x in (*network.inputs.items(), *network.outputs.items()):
            ends[node].append(x)
        for op in network.operators:
            inputs = op.inputs[:1] if op.kind in PRODUCTS else op.inputs
            tensors = [x for x in (*inputs, op.output) if x.dtype == INT8]
            for group in [tensors] if op.kind in KEEP_THE_SCALE else zip(tensors):
                join(*group)
    for same in ends.values():  # Codes pass from region to region as they are.
        join(*same)
    return families


def _range_of(x: Tensor, profile: Statistics, is_unclipped: bool) -> tuple[float, float]:
    profile = replace(profile, count=profile.count * profile.low.size)
    grid = scales.cover(profile) if is_unclipped else scales.choose_grid(profile, 0, math.inf)
    step, (floor, ceiling) = float(grid.steps[0]), x.limits
    return max(-grid.zero * step, floor), min((LEVELS - grid.zero) * step, ceiling)


def _covering(ranges: Sequence[tuple[float, float]]) -> tuple[float, int]:
    low, high = min(0, *(x for x, _ in ranges)), max(0, *(x for _, x in ranges))
    step = max((high - low or 1) / LEVELS, SMALLEST_SCALE)
    return step, round(-low / step) - 128


def _assign(family: Iterable[Tensor], step: float, zero: int) -> None:
    for x in family:
        x.steps, x.zero = np.full(1, step, FLOAT32), zero


def _finest_step(op: Operator) -> float:
    """A finer one would tell nothing more, and would overflow TFLite's fixed-point arithmetic."""
    step = float(op.inputs[0].step)
    if op.output.fixed:
        return 0
    if op.kind in PRODUCTS:
        assert op.inputs[1].data is not None
        return step * float(np.abs(op.inputs[1].data).max()) / 127
    if op.kind == "MUL":
        return step * float(op.inputs[1].step)
    return max(float(x.step) for x in op.inputs if x.dtype == INT8) / 127


def _fingerprint(op: Operator) -> int:
    assert op.inputs[1].data is not None
    return hash(op.inputs[1].data.tobytes())


def _quantise_product(
    op: Operator, seen: Mapping[Node, Seen], by_channel: bool, is_shared: bool
) -> None:
    """Weights that several products share get the same codes in each, so they are stored once."""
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
    codes = scales.rounded(values / along, rows, pairs=False)
    offsets = bias.data.astype(FLOAT64)
    if has_channels:  # What rounding the weights loses on average goes into the bias.
        terms = (values - codes * along) * scales.by_input(values, profile.mean)
        offsets += terms.sum(tuple(range(1, terms.ndim)))
    weights.data, weights.steps = np.ascontiguousarray(codes.transpose(np.argsort(axes))), steps
    bias.steps = steps * source.step
    bias.data = (
        np.rint(offsets / bias.steps).clip(-2 * _LARGEST_BIAS, 2 * _LARGEST_BIAS).astype(INT32)
    )
