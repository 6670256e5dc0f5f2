"""Makes a call fail where a fixed range would turn a bad input into a plausible result.

    quantize(x)   ->   quantize(x), once x is found finite and mostly near the range

Only the first `Quantize` on each way from an input needs that, since later ones see what it has
clamped. They are checked for NaN alone, and only after a function that can make one.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import FLOAT32, FLOATS, INT32, INT64, convert
from tensmith.core.symbolic import Expr, bounds, product
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite
from tensmith.passes.quantised_values import known

_WAY_OUT = "or compile with range_check=False (--no-range-check)"

_FAR = 4  # times the end of the range that is further from zero
_RARE = 10  # One value in this many may lie beyond that.
_PIXEL = 4  # So many values of a sample always may, unless they are too many of the batch.


def check_ranges(graph: Graph) -> Graph:
    raw: set[Node] = set()  # what follows from the inputs with no fixed range on the way
    risky: set[Node] = set()  # what may be NaN though the inputs are finite
    least: dict[Node, float] = {}
    checks: dict[Node, Node] = {}
    new: dict[Node, Node] = {}

    def guard(g: GraphBuilder, node: Node, x: Node, *settings: Node) -> Node:
        assert isinstance(node.op, ops.Quantize)
        parts = list(_parts(node.operands[0]))
        for part in (part for part in parts if part in raw and part not in checks):
            checks[part] = _check(g, new[part], _FAR * _reach(node))
        unchecked = [part for part in parts if part not in checks]
        if not risky.isdisjoint(unchecked):
            x = g.checked(
                x, g.apply("equal", x, x), f"int8 cannot hold a NaN: avoid it, {_WAY_OUT}"
            )
        g.follow(checks[part] for part in parts if part in checks)
        return g.add(node.op if unchecked else replace(node.op, meets_nan=False), x, *settings)

    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node:
        is_fixed = _has_fixed_range(node)
        new[node] = guard(g, node, *operands) if is_fixed else g.add(node.op, *operands)
        least[node] = _lower_bound(node, [least[x] for x in node.operands])
        sources = [] if is_fixed else [x for x in node.operands if x not in checks]
        is_quantised = isinstance(node.op, ops.Dequantize) and known(node.operands[1]) is not None
        if isinstance(node.op, ops.Input) or not (is_quantised or raw.isdisjoint(sources)):
            raw.add(node)
        if _makes_nan(node, [least[x] for x in node.operands]) or not risky.isdisjoint(sources):
            risky.add(node)
        return new[node]

    return rewrite(graph, rule) if any(map(_has_fixed_range, graph.nodes)) else graph


def is_out_of_range(error: TensmithError) -> bool:
    """Whether a call has failed one of these checks. Generated code reports only a message."""
    return _WAY_OUT in str(error)


def _has_fixed_range(node: Node) -> bool:
    if not isinstance(node.op, ops.Quantize) or node.operands[0].dtype != FLOAT32:
        return False
    return node.type.size != 0 and all(known(x) is not None for x in node.operands[1:])


def _parts(x: Node) -> Iterator[Node]:
    """The tensors whose elements `x` holds. A small one would go unnoticed among the others."""
    if isinstance(x.op, ops.Reshape | ops.Permute | ops.Concat):
        for operand in x.operands:
            yield from _parts(operand)
    else:
        yield x


def _reach(node: Node) -> float:
    """The largest magnitude that a `Quantize` can represent, in any channel."""
    op, (multiplier, zero) = node.op, map(known, node.operands[1:])
    assert isinstance(op, ops.Quantize) and multiplier is not None and zero is not None
    return float((np.maximum(op.high - zero, zero - op.low) / np.abs(multiplier)).max())


def _check(g: GraphBuilder, x: Node, limit: float) -> Node:
    """One pass over `x`. Each sample counts by itself, or a large batch would hide a bad one."""
    what = f"input {x.op.name!r}" if isinstance(x.op, ops.Input) else "what the float layers give"
    not_finite = f"{what} holds a NaN or an infinity, which int8 cannot: remove it, {_WAY_OUT}"
    too_far = (
        f"over a tenth of {what} lies beyond {limit:.3g}, which is {_FAR} times its calibrated "
        f"range: scale it as the calibration data was, calibrate on such inputs, {_WAY_OUT}"
    )
    axes = range(min(1, x.rank - 1), x.rank) if x.rank else ()
    # As integers, magnitudes keep their order and NaN is the largest, which makes a maximum cheap.
    size = g.term(g.add(ops.Bitcast(INT32), x)) & 0x7FFFFFFF
    length = product(x.shape[axis] for axis in axes)
    is_far = (size > _bits(limit)).to(INT32 if bounds(length)[1] < 2**31 else INT64)
    is_finite = g.term(g.reduce("maximum", size.value, axes)) < _bits(math.inf)
    # Checks run in no fixed order, so a sample that is not finite must pass the others.
    far = g.term(g.reduce("add", is_far.value, axes)).to(INT64) * is_finite.to(INT64)
    counts = g.checked(far.value, is_finite.value, not_finite)
    counts = g.checked(counts, ((far <= _PIXEL) | (far <= length // _RARE)).value, too_far)
    total = g.term(g.reduce("add", counts, range(x.rank)))
    return g.checked(total.value, (total <= x.type.size // _RARE).value, too_far)


def _bits(value: float) -> int:
    return int(np.asarray(convert(value, FLOAT32), FLOAT32).view(INT32))


def _makes_nan(node: Node, least: list[float]) -> bool:
    """From finite operands, which are no lower than these."""
    if not isinstance(node.op, ops.Elementwise) or node.dtype not in FLOATS:
        return isinstance(node.op, ops.Control)
    match node.op.function:
        case "sqrt":
            return least[0] < 0
        case "log" | "log2":
            return least[0] <= 0  # Its infinity would make one.
        case "divide" | "remainder":
            divisor = known(node.operands[1])
            return least[1] <= 0 and (divisor is None or not divisor.all())
    constants = (value for x in node.operands if (value := known(x)) is not None)
    return not all(np.isfinite(value).all() for value in constants)


def _lower_bound(node: Node, least: list[float]) -> float:
    """Enough to show that a sigmoid or a norm makes no NaN."""
    op = node.op
    if isinstance(op, ops.Literal) and isinstance(op.value, Expr):
        return bounds(op.value)[0]
    if node.dtype in FLOATS and node.type.size == 1 and (value := known(node)) is not None:
        return float(value.min())
    if isinstance(op, ops.View) or (isinstance(op, ops.Cast) and node.dtype in FLOATS):
        return least[0]
    match op.function if isinstance(op, ops.Elementwise | ops.Reduce) else None:
        case "exp" | "abs":
            return 0
        case "sqrt":
            return math.sqrt(max(least[0], 0))
        case "maximum" | "at_least":
            return max(least)
        case "add" if min(least) >= 0:
            return sum(least)
        case "multiply" | "divide" if min(least) >= 0 or node.operands[1:] == node.operands[:1]:
            return 0
    return -math.inf
