"""Lowers fake quantisation to integer arithmetic, so that tensors stay narrow.

    quantize(relu(conv(pad(dequantize(x)), dequantize(w)) + b))
        ->   quantize(conv(pad(x), w) + b')

A `Dequantize` sinks through what follows it, and a `Quantize` rises through what precedes it. Where
they meet, they become one multiplication or nothing. The graph may come from our quantiser or from
PyTorch's.
"""

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import (
    BYTES,
    FLOAT8S,
    FLOAT32,
    INT32,
    INTEGERS,
    UINT8,
    Array,
    DType,
    extremes,
)
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import bounds, product
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite
from tensmith.passes.narrow_products import narrow_product
from tensmith.passes.quantised_values import Quantised, combined, known, scalar, with_rank

Operands = tuple[Node, ...]

_BIAS_PRECISION = 2.0**-8  # of the largest; what would round more coarsely stays a float
_MOST_TERMS = 1 << 23  # bytes that an int32 can add up


def lower_to_integers(graph: Graph, activations: DType) -> Graph:
    """Activations become bytes of the given type, which changes no result."""

    def rule(g: GraphBuilder, node: Node, operands: Operands) -> Node | None:
        for operand in operands:  # Rules look through these, and must not lose their edges.
            g.follow(
                operand.after if Quantised.of(operand) or isinstance(node.op, ops.Quantize) else ()
            )
        match node.op:
            case ops.Quantize() as op if op.dtype in BYTES and op.rounding is ops.Rounding.EVEN:
                shift = _shift(op.dtype, activations)
                moved = replace(op, dtype=activations, low=op.low + shift, high=op.high + shift)
                x, multiplier, zero = operands
                result = _quantize(g, moved, x, multiplier, _shifted(g, zero, shift))
                return as_type(g, result, op.dtype)
            case ops.Dequantize() if operands[0].dtype in BYTES and known(operands[0]) is None:
                x, scale, zero = operands
                return Quantised(
                    as_type(g, x, activations),
                    scale,
                    _shifted(g, zero, _shift(x.dtype, activations)),
                ).build(g)
            case ops.Cast(dtype) if dtype == FLOAT32 and operands[0].dtype in FLOAT8S:
                if isinstance(operands[0].op, ops.Constant):
                    return Quantised(operands[0], g.literal(1, FLOAT32), g.literal(0, INT32)).build(
                        g
                    )
            case ops.MatMul() | ops.Conv() as product_op:
                return narrow_product(g, product_op, *operands)
        quantised = Quantised.of(operands[0]) if operands else None
        sink = _SINKS.get(ops.View if isinstance(node.op, ops.View) else type(node.op))
        if quantised and sink and (sunk := sink(g, node, quantised, *operands[1:])):
            return sunk.build(g)
        if isinstance(node.op, ops.Pool):
            return _pool_maximum(g, node.op, operands[0])
        # Each reader widens for itself, so that no wide copy has to be stored.
        return g.add(node.op, *(_afresh(g, x) for x in operands)) if operands else None

    is_quantised = any(isinstance(x.op, ops.Dequantize) or x.dtype in FLOAT8S for x in graph.nodes)
    return rewrite(graph, rule) if is_quantised else graph


def _afresh(g: GraphBuilder, node: Node) -> Node:
    x = Quantised.of(node)
    if x is None or not x.is_bytes or known(x.q) is not None:
        return node
    # What quantised it is no part of this reader.
    own, g.origins = (
        g.origins,
        tuple(o for o in node.origins if o not in x.q.origins) or g.origins,
    )
    result, g.origins = x.build(g), own
    return result


def _shift(old: DType, new: DType) -> int:
    return 0 if old == new else 128 if new == UINT8 else -128


def _shifted(g: GraphBuilder, zero: Node, shift: int) -> Node:
    if isinstance(zero.op, ops.Literal):
        return g.literal(zero.op.value + shift, INT32)
    return combined(g, "add", zero, g.literal(shift, INT32)) if shift else zero


def as_type(g: GraphBuilder, x: Node, dtype: DType) -> Node:
    """The same quantised values, shifted by 128."""
    if x.dtype == dtype:
        return x
    if isinstance(x.op, ops.Bitcast) and x.operands[0].op == ops.Elementwise("xor"):
        original, mask = x.operands[0].operands
        if mask.op == g.literal(128, mask.dtype).op and original.shape == x.shape:
            return original
    return g.add(ops.Bitcast(dtype), g.apply("xor", x, 128))


def _through_view(g: GraphBuilder, node: Node, x: Quantised) -> Quantised | None:
    if x.q.dtype.itemsize > 1:
        return None
    array = x.q.op.data.read() if isinstance(x.q.op, ops.Constant) else None
    if isinstance(node.op, ops.Permute):
        scale, zero = (with_rank(g, y, node.rank, node.op.axes) for y in (x.scale, x.zero))
        q = g.add(node.op, x.q) if array is None else g.constant(array.transpose(node.op.axes))
        return Quantised(q, scale, zero)
    if x.varying_axes:
        return None
    return Quantised(g.add(node.op, x.q), scalar(g, x.scale), scalar(g, x.zero))


def _through_pad(g: GraphBuilder, node: Node, x: Quantised, fill: Node) -> Quantised | None:
    assert isinstance(node.op, ops.Pad)
    padded = {axis for axis, margins in enumerate(node.op.margins) if margins != (0, 0)}
    if not x.is_bytes or known(fill) != 0 or x.zero.type.size != 1 or padded & x.varying_axes:
        return None
    zero, (low, high) = known(x.zero), extremes(x.q.dtype)
    if zero is not None and not low <= zero.item() <= high:
        return None
    return x.holding(g.add(node.op, x.q, g.cast(scalar(g, x.zero), x.q.dtype)))


def _through_gather(g: GraphBuilder, node: Node, x: Quantised, *indices: Node) -> Quantised | None:
    if x.q.dtype.itemsize > 1 or len(indices) != 1 or not x.varying_axes <= {0}:
        return None

    def picked(setting: Node) -> Node:
        if setting.type.size == 1:
            return scalar(g, setting)
        return g.add(node.op, with_rank(g, setting, x.q.rank), *indices)

    return Quantised(g.add(node.op, x.q, *indices), picked(x.scale), picked(x.zero))


def _through_sum(g: GraphBuilder, node: Node, x: Quantised) -> Quantised | None:
    op = node.op
    assert isinstance(op, ops.Reduce | ops.Pool)
    axes = op.axes if isinstance(op, ops.Reduce) else range(2, node.rank)
    terms = product(x.q.shape[a] for a in axes) if isinstance(op, ops.Reduce) else op.window.taps
    if (
        op.function != "add"
        or not x.is_bytes
        or x.varying_axes.intersection(axes)
        or bounds(terms)[1] > _MOST_TERMS
    ):
        return None
    if isinstance(op, ops.Reduce):
        sums = g.add(op, g.cast(x.q, INT32))
    else:
        sums = g.add(replace(op, sums=INT32), x.q)
    return Quantised(sums, x.scale, combined(g, "multiply", x.zero, g.literal(terms, INT32)))


def _pool_maximum(g: GraphBuilder, op: ops.Pool, operand: Node) -> Node | None:
    is_padded = isinstance(operand.op, ops.Pad) and known(operand.operands[1]) == -np.inf
    x = Quantised.of(operand.operands[0] if is_padded else operand)
    if op.function != "maximum" or not x or not x.is_bytes or not x.varying_axes <= {0, 1}:
        return None
    if (scale := known(x.scale)) is None or not (scale > 0).all():
        return None
    q = x.q
    if is_padded:
        g.follow(operand.after)
        q = g.add(operand.op, q, g.literal(extremes(q.dtype)[0], q.dtype))
    return x.holding(g.add(op, q)).build(g)


def _through_arithmetic(
    g: GraphBuilder, node: Node, x: Quantised, *others: Node
) -> Quantised | None:
    """A factor of weights joins their scale, and a bias joins the sums of a product."""
    value, scale = known(others[0]) if others else None, known(x.scale)
    if value is None or scale is None or node.shape != x.q.shape:
        return None
    if node.op == ops.Elementwise("multiply") and isinstance(x.q.op, ops.Constant):
        return replace(x, scale=g.constant(np.asarray(scale * value)))
    if node.op != ops.Elementwise("add") or not x.is_centred:
        return None
    sums, offset = x.q, np.zeros(())
    if sums.op == ops.Elementwise("add") and (earlier := known(sums.operands[1])) is not None:
        sums, offset = sums.operands[0], earlier
    if not isinstance(sums.op, ops.MatMul | ops.Conv) or sums.operands[0].dtype not in BYTES:
        return None
    weights = known(sums.operands[1])
    assert weights is not None
    room = (
        2**31 - 255 * 128 * weights.size // sums.shape[1 if isinstance(sums.op, ops.Conv) else -1]
    )
    with np.errstate(all="ignore"):
        bias = np.rint(value.astype(float) / scale)
        is_fine = np.abs(bias * scale - value).max() <= _BIAS_PRECISION * np.abs(value).max()
    if not (is_fine and isinstance(room, int) and np.abs(bias).max() < room):
        return None
    total = g.constant((bias + offset).astype(np.int64).astype(sums.dtype))
    return x.holding(g.apply("add", sums, total))


_SINKS: dict[type, Callable[..., Quantised | None]] = {
    ops.View: _through_view,
    ops.Pad: _through_pad,
    ops.Gather: _through_gather,
    ops.Reduce: _through_sum,
    ops.Pool: _through_sum,
    ops.Elementwise: _through_arithmetic,
}


def _quantize(g: GraphBuilder, op: ops.Quantize, x: Node, multiplier: Node, zero: Node) -> Node:
    factor, offset = known(multiplier), known(zero)
    if factor is None or offset is None or offset.size > 1 or not (factor > 0).all():
        return g.add(op, x, multiplier, zero)
    if narrower := _absorb_clamp(op, x, factor, offset.item()):
        g.origins = (*x.origins, *g.origins)
        g.follow(x.operands[0].after)
        return _quantize(g, narrower, x.operands[0], multiplier, zero)
    if isinstance(x.op, ops.Concat):
        return _quantize_parts(g, op, x, with_rank(g, multiplier, x.rank), zero)
    if isinstance(x.op, ops.Reshape) and _without_ones(x.shape) == _without_ones(
        x.operands[0].shape
    ):
        return _quantize_first(g, op, x, factor, zero)
    source = Quantised.of(x)
    if (
        source
        and (scale := known(source.scale)) is not None
        and source.q.dtype in (*INTEGERS, FLOAT32)
    ):
        ratio = np.asarray(scale * factor)
        is_whole = (op.low, op.high) == extremes(op.dtype) and source.q.dtype == op.dtype
        if is_whole and np.all(known(source.zero) == offset) and np.allclose(ratio, 1, 0, 1e-6):
            return source.q
        if source.is_centred:
            g.origins = (*x.origins, *g.origins)
            exact = replace(op, meets_nan=op.meets_nan and not _is_finite(x))
            return g.add(exact, source.q, g.constant(ratio), zero)
    return g.add(replace(op, meets_nan=op.meets_nan and not _is_finite(x)), x, multiplier, zero)


def _absorb_clamp(op: ops.Quantize, x: Node, factor: Array, zero: int) -> ops.Quantize | None:
    """The same with a range that does the work of `x`, if that is a clamp."""
    function = x.op.function if isinstance(x.op, ops.Elementwise) else None
    if function not in ("maximum", "minimum") or x.operands[0].shape != x.shape:
        return None
    if (bound := known(x.operands[1])) is None:
        return None
    ends = (np.rint(bound * factor) + zero).clip(op.low, op.high)
    if ends.min() != ends.max():
        return None
    end = int(ends.min())
    narrower = replace(op, low=end) if function == "maximum" else replace(op, high=end)
    # A NaN passes a clamp, and then counts as 0.
    return narrower if narrower.low <= zero <= narrower.high else None


def _quantize_parts(
    g: GraphBuilder, op: ops.Quantize, x: Node, multiplier: Node, zero: Node
) -> Node:
    assert isinstance(x.op, ops.Concat)
    axis, factor, parts = x.op.axis, known(multiplier), []
    assert factor is not None
    start, origins = 0, g.origins
    for part in x.operands:
        own = factor
        if factor.shape[axis] > 1:
            own = factor.take(range(start, start + operator.index(part.shape[axis])), axis)
            start += own.shape[axis]
        g.origins = part.origins or origins
        after, g.after = g.after, part.after
        parts.append(_quantize(g, op, part, g.constant(own), zero))
        g.after = after
    g.origins = (*x.origins, *origins)
    return g.add(x.op, *parts)


def _without_ones(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def _quantize_first(g: GraphBuilder, op: ops.Quantize, x: Node, factor: Array, zero: Node) -> Node:
    """Before a reshape that only adds or drops axes of one, so that it joins the producer."""
    (inner,), extents = x.operands, (1,) * (x.rank - factor.ndim) + factor.shape
    kept = (n for n, extent in zip(extents, x.shape, strict=True) if extent != 1)
    factor = factor.reshape([1 if extent == 1 else next(kept) for extent in inner.shape])
    g.follow(x.after)
    return g.add(x.op, _quantize(g, op, inner, g.constant(factor), scalar(g, zero)))


def _is_finite(x: Node, depth: int = 8) -> bool:
    """Whether it comes from integers by steps that make no NaN."""
    if (value := known(x)) is not None:
        return bool(np.abs(value).max(initial=0) < 1e9)
    if x.dtype in INTEGERS:
        return True
    keeps = isinstance(x.op, ops.Dequantize | ops.View | ops.Conv) or x.op in _TAME
    return keeps and depth > 0 and all(_is_finite(y, depth - 1) for y in x.operands)


_TAME = tuple(map(ops.Elementwise, ("add", "subtract", "maximum", "minimum", "sigmoid", "silu")))
