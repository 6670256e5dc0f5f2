"""Finds the operations that an NPU could take, but that a per-tensor scale would ruin."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensmith.core.dtypes import FLOAT64, FLOATS, INTEGERS
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.quant.scales import LEVELS
from tensmith.quant.statistics import Statistics
from tensmith.targets.npu.network import FIXED_SCALES
from tensmith.targets.npu.operations import Operation

_HUGE = 1e3  # A mask is beyond this, and this many times the values that it leaves alone.
_LOST_SHARE = 0.05  # of a tensor's values. Without a mask, a tenth as many are that small.
_WIDEST_RATIO = 32  # between the ranges of tensors that share a scale
_FEWEST_STEPS = 4
_PRODUCTS = ("CONVOLUTION", "FULLY_CONNECTED", "BATCH_MATMUL")
_LARGEST_ERROR = 0.05  # that rounding its operand may cause in a logarithm or an exponential


class Seen(NamedTuple):
    profile: Statistics
    has_channels: bool  # whether it is by the channels that the tensor's products sum over


def unsuited_values(op: Operation, seen: Mapping[Node, Seen]) -> str | None:
    """Why the ranges seen in calibration keep this operation on the CPU, if they do."""
    settings = (*op.operands, *op.settings.values())
    if not all(np.isfinite(x).all() for x in settings if isinstance(x, np.ndarray | float)):
        return "it has a constant that is not finite"
    if any(isinstance(x, Node) and x not in op.reads for x in op.operands):
        return "its input is a constant"
    if any(x not in seen for x in (*op.reads, op.result)):
        return "calibration found no finite range for it"
    profiles = [seen[x].profile for x in (*op.reads, op.result)]
    for profile in (x for x in profiles if x.peak > _HUGE):
        sizes = np.abs(profile.rows[profile.rows != 0])
        if op.kind == "SOFTMAX" or (sizes < profile.peak / _HUGE).sum() > _LOST_SHARE * sizes.size:
            return f"beside values of {profile.peak:.3g}, int8 would lose the others"
    peaks = [x.peak for x in profiles if x.peak] or [0]
    if op.kind in ("CLAMP", "MAXIMUM", "MINIMUM", "CONCATENATION") and max(
        peaks
    ) > _WIDEST_RATIO * min(peaks):
        return f"one scale cannot serve ranges of both {min(peaks):.3g} and {max(peaks):.3g}"
    step, peak = FIXED_SCALES.get(str(op.kind), (0,))[0], profiles[-1].peak
    if peak < _FEWEST_STEPS * step:
        return f"its results stay below {peak:.2g}, and TFLite's step for them is 1/{1 / step:.0f}"
    return None


def too_coarse(
    operations: Sequence[Operation], seen: Mapping[Node, Seen]
) -> Iterator[tuple[Operation, str]]:
    """The exponentials and logarithms that would magnify the rounding of their operands."""
    inherited: dict[Node, float] = {}  # the coarsest step on the way from the last product

    def step_of(x: Node) -> float:
        if x not in seen:
            return 0
        profile = seen[x].profile
        width = max(float(profile.high.max()), 0) - min(float(profile.low.min()), 0)
        return max(width / LEVELS, inherited.get(x, 0))

    read_by_cpu = {x for op in operations if not op.kind for x in op.reads}
    for op in operations:
        step = max(map(step_of, op.reads), default=0)
        if op.kind == "EXP" and op.result in read_by_cpu:  # as in softplus
            yield op, "the CPU reads its results, and int8 would lose the small ones"
        elif op.kind in ("EXP", "LOG"):
            if step and (reason := _magnifies(op.kind, seen[op.reads[0]].profile, step)):
                yield op, reason
        elif op.kind in FIXED_SCALES:
            inherited[op.result] = FIXED_SCALES[op.kind][0]
        elif op.kind and op.kind not in _PRODUCTS:
            inherited[op.result] = step


def _magnifies(kind: str, operand: Statistics, step: float) -> str | None:
    low, high = float(operand.low.min()), float(operand.high.max())
    values = operand.rows.astype(FLOAT64)
    if kind == "LOG":
        if low < step:
            return f"its operand comes down to {low:.2g}, and int8's step for it is {step:.2g}"
        errors, results = step / 2 / values, np.log(values)
    else:
        # As shares of the largest result. Each errs by its operand's rounding, and by its own.
        results = np.exp(values - high)
        errors = (results * step + 1 / LEVELS) / 2
        if np.median(results) < _FEWEST_STEPS / LEVELS:
            return "beside its largest results, int8 would lose most of the others"
    if np.linalg.norm(errors) / math.sqrt(3) > _LARGEST_ERROR * np.linalg.norm(
        results - results.mean()
    ):
        return "its results vary too little for the rounding of int8"
    return None


def delicate(
    operations: Sequence[Operation], outputs: Collection[Node], on_cpu: Collection[Operation]
) -> Iterator[tuple[Operation, str]]:
    """Those that lead to a logarithm, divisor or integer `on_cpu`: an epsilon must survive.

    They are the maker of such an operand, and back to the last product all that serve only that.
    """
    uses = Counter([*outputs, *(x for op in operations for x in op.reads)])
    purposes: dict[Node, str] = {}
    quotients = {
        x.result for x in operations if not x.kind and x.result.op == ops.Elementwise("divide")
    }
    for op in reversed(operations):
        if op.kind in _PRODUCTS:
            continue
        if op.kind == "MUL" and not quotients.isdisjoint(op.reads):
            yield op, "it multiplies by a quotient, which magnifies any rounding"
        if op in on_cpu and (found := _delicate_operand(op.result)):
            purposes[found[0]], uses[found[0]] = found[1], 0
        if op.result not in purposes or uses[op.result] > 0:
            continue
        yield op, f"it leads to {purposes[op.result]}, which magnifies any rounding"
        for x in op.reads:
            purposes.setdefault(x, purposes[op.result])
            uses[x] -= 1


def _delicate_operand(node: Node) -> tuple[Node, str] | None:
    operand = node.operands[-1]
    if operand.dtype not in FLOATS:
        return None
    if isinstance(node.op, ops.Cast) and node.dtype in INTEGERS:
        return operand, "an integer"
    name = {"log": "a logarithm", "divide": "a divisor"}.get(getattr(node.op, "function", ""))
    return (operand, name) if name else None
