"""Finds the operations that an NPU could take, but that a per-tensor scale would ruin."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensmith.core.dtypes import FLOATS, INTEGERS
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.quant.statistics import Statistics
from tensmith.targets.npu.network import FIXED_SCALES
from tensmith.targets.npu.operations import Operation

_HUGE = 1e3  # A mask is beyond this, and this many times the values that it leaves alone.
_LOST_SHARE = 0.05  # of a tensor's values. Without a mask, a tenth as many are that small.
_WIDEST_RATIO = 32  # between the ranges of tensors that share a scale
_FEWEST_STEPS = 4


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


def delicate(
    operations: Sequence[Operation], outputs: Collection[Node]
) -> Iterator[tuple[Operation, str]]:
    """The operations that lead to a logarithm, divisor or integer: an epsilon must survive.

    They are the maker of such an operand, and back to the last product all that serve only that.
    """
    uses = Counter([*outputs, *(x for op in operations for x in op.reads)])
    purposes: dict[Node, str] = {}
    quotients = {
        x.result for x in operations if not x.kind and x.result.op == ops.Elementwise("divide")
    }
    for op in reversed(operations):
        if op.kind in ("CONVOLUTION", "FULLY_CONNECTED"):
            continue
        if op.kind == "MUL" and not quotients.isdisjoint(op.reads):
            yield op, "it multiplies by a quotient, which magnifies any rounding"
        if op.kind is None and (found := _delicate_operand(op.result)):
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
