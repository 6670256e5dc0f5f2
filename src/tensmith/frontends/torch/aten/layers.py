"""Matrix products, normalisation and attention."""

import math
from collections.abc import Sequence
from typing import Any

from tensmith.core.dtypes import BOOL, FLOAT32
from tensmith.core.symbolic import Size, product
from tensmith.frontends.torch.aten.random import dropped_out
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.formulas import moments, per_channel, standardise
from tensmith.graph.ir import Node


@imports("mm", "bmm")
def _matmul(g: Builder, a: Node, b: Node) -> Node:
    b = g.fitted(b, (*a.shape[:-2], a.shape[-1])) if a.rank == b.rank else b
    return g.add(ops.MatMul(), a, b)


@imports("addmm")
def _addmm(g: Builder, bias: Node, a: Node, b: Node, beta: float, alpha: float) -> Node:
    result = g.apply("multiply", _matmul(g, a, b), alpha)
    # With a beta of zero, even a NaN in the bias is ignored.
    return result if beta == 0 else g.apply("add", result, g.apply("multiply", bias, beta))


@imports("_scaled_mm")
def _scaled_matmul(g: Builder, a: Node, b: Node, *arguments: Any) -> Node:
    scale_a, scale_b, bias, scale_result, *_ = arguments
    if scale_a.shape not in ((), (1,), (1, 1), (a.shape[0], 1)) or scale_result:
        raise Unsupported("only scales for each operand, or each row and column, are supported")
    return _affine(g, g.apply("multiply", _matmul(g, a, b), scale_a), scale_b, bias)


@imports("addmv")
def _addmv(g: Builder, bias: Node, a: Node, b: Node, beta: float, alpha: float) -> Node:
    column, bias = (g.reshape(x, (x.type.size, 1)) for x in (b, bias))
    return g.reshape(_addmm(g, bias, a, column, beta, alpha), g.shape)


@imports("addbmm")
def _addbmm(g: Builder, bias: Node, a: Node, b: Node, beta: float, alpha: float) -> Node:
    rows, depth = a.shape[1], a.shape[0] * a.shape[2]
    a, b = g.reshape(g.permute(a, (1, 0, 2)), (rows, depth)), g.reshape(b, (depth, b.shape[2]))
    return _addmm(g, bias, a, b, beta, alpha)


@imports("bilinear")
def _bilinear(g: Builder, a: Node, b: Node, weights: Node, bias: Node | None) -> Node:
    *batch, left = a.shape
    pairs = g.apply(
        "multiply", g.reshape(a, (*batch, left, 1)), g.reshape(b, (*batch, 1, b.shape[-1]))
    )
    depth = left * b.shape[-1]
    return _linear(
        g, g.reshape(pairs, (*batch, depth)), g.reshape(weights, (weights.shape[0], depth)), bias
    )


@imports("linear")
def _linear(g: Builder, x: Node, weights: Node, bias: Node | None) -> Node:
    x, weights = (g.reshape(y, (1, *y.shape)) if y.rank == 1 else y for y in (x, weights))
    result = g.reshape(_matmul(g, x, g.permute(weights, (1, 0))), g.shape)
    return result if bias is None else g.apply("add", result, bias)


def _affine(g: Builder, x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = x if weight is None else g.apply("multiply", x, weight)
    return x if bias is None else g.apply("add", x, bias)


def _channel_affine(g: Builder, x: Node, weight: Node | None, bias: Node | None) -> Node:
    weight, bias = (y and per_channel(g, y, x.rank) for y in (weight, bias))
    return _affine(g, x, weight, bias)


@imports("native_layer_norm")
def _layer_norm(
    g: Builder, x: Node, shape: Sequence[Size], weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    result, *statistics = standardise(g, x, range(x.rank - len(shape), x.rank), eps)
    return [_affine(g, result, weight, bias), *statistics]


@imports("native_group_norm")
def _group_norm(
    g: Builder, x: Node, weight: Node | None, bias: Node | None, *sizes_and_eps: Any
) -> list[Node]:
    batch, channels, pixels, groups, eps = sizes_and_eps
    grouped = g.reshape(x, (batch, groups, channels // groups, pixels))
    result, *statistics = standardise(g, grouped, (2, 3), eps)
    result = _channel_affine(g, g.reshape(result, x.shape), weight, bias)
    return [result, *(g.reshape(y, (batch, groups)) for y in statistics)]


@imports("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def _batch_norm(
    g: Builder, x: Node, weight: Node | None, bias: Node | None, *statistics_and_eps: Any
) -> list[Node]:
    centre, variance, _, eps = statistics_and_eps
    deviation = g.apply("sqrt", g.apply("add", variance, eps))
    scale = g.apply("divide", weight or 1, deviation)
    shift = g.apply("subtract", bias or 0, g.apply("multiply", centre, scale))
    unused = (
        g.full(kind.shape, 0, kind.dtype) for kind in g.expected[1:] if kind and kind.size == 0
    )
    return [_channel_affine(g, x, scale, shift), *unused]


@imports("_native_batch_norm_legit_functional")
def _batch_norm_with_state(g: Builder, x: Node, *arguments: Any) -> list[Node]:
    weight, bias, centre, variance, is_training, momentum, eps = arguments
    if not is_training:
        results = _batch_norm(g, x, weight, bias, centre, variance, momentum, eps)
        return [*results[:3], centre, variance]
    deviation, own_centre, own_variance = moments(g, x, (0, *range(2, x.rank)))
    scale, count = 1 / (own_variance + eps).call("sqrt"), g.t(product((x.shape[0], *x.shape[2:])))
    result = _channel_affine(g, (deviation * scale).value, weight, bias)
    statistics = own_centre, scale, own_variance * (count / (count - 1))
    mean, scale, unbiased = (g.term(g.reshape(y.value, x.shape[1:2])) for y in statistics)
    running = (
        g.t(old) * (1 - momentum) + new * momentum
        for old, new in ((centre, mean), (variance, unbiased))
    )
    return [result, *(y.value for y in (mean, scale, *running))]


@imports("_native_batch_norm_legit.no_stats")
def _batch_norm_of_batch(
    g: Builder, x: Node, weight: Node | None, bias: Node | None, *settings: Any
) -> list[Node]:
    """A layer that keeps no running statistics uses those of the batch in inference too."""
    result, *statistics = standardise(g, x, (0, *range(2, x.rank)), settings[-1])
    return [
        _channel_affine(g, result, weight, bias),
        *(g.reshape(y, x.shape[1:2]) for y in statistics),
    ]


@imports("scaled_dot_product_attention")
def _attention(
    g: Builder,
    queries: Node,
    keys: Node,
    values: Node,
    mask: Node | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    shares_heads: bool,
    with_log_sums: bool = False,
) -> list[Node]:
    if shares_heads:
        keys, values = (_repeat_heads(g, x, queries.shape[-3]) for x in (keys, values))
    # Eager adds a mask, so a NaN shows through it. Only its fused kernel skips the later keys.
    skips = is_causal and not dropout and _is_fused_in_eager(g, queries, keys, values)
    masks = [] if mask is None else [mask]
    if is_causal:
        rows, columns = (g.add(ops.Iota(x.shape[-2])) for x in (queries, keys))
        masks.append(g.apply("less_equal", columns, g.reshape(rows, (*rows.shape, 1))))
    bias = [
        g.apply("select", x, 0, g.operand(-math.inf)) if x.dtype == BOOL else g.operand(x)
        for x in masks
    ]
    if len(bias) == 2:
        bias = [g.apply("add", *bias)]
    if scale is None:
        width = queries.shape[-1]
        if not isinstance(width, int):
            raise Unsupported("the width of a head must not be dynamic")
        scale = 1 / math.sqrt(max(width, 1))
    operands = (g.broadcast(x, (*g.shape[:-2], *x.shape[-2:])) for x in (queries, keys, values))
    if g.dtype == FLOAT32 and not dropout and not with_log_sums:
        return [g.add(ops.Attention(scale, masks=skips), *operands, *bias)]
    queries, keys, values = operands
    scores = g.term(_matmul(g, queries, g.move_axis(keys, -1, -2))) * scale
    scores = sum(map(g.term, bias), scores)
    scores = g.term(masks[-1]).pick(scores, -math.inf) if skips else scores
    last = [queries.rank - 1]
    peak = g.term(g.reduce("maximum", scores.value, last))
    peak = peak.equals(-math.inf).pick(0, peak)
    weights = (scores - peak).call("exp")
    total = g.term(g.reduce("add", weights.value, last))
    total = total.equals(0).pick(1, total)
    shares = (weights / total).value
    result = _matmul(g, dropped_out(g, shares, dropout)[0] if dropout else shares, values)
    if not with_log_sums:
        return [result]
    return [result, g.reshape((peak + total.call("log")).value, shares.shape[:-1])]


@imports("_scaled_dot_product_flash_attention_for_cpu")
def _fused_attention(
    g: Builder, queries: Node, keys: Node, values: Node, *settings: Any
) -> list[Node]:
    """As autograd sees it. Our backward pass has no use for its second result, the logsumexp."""
    dropout, is_causal, mask, scale = settings
    return _attention(
        g, queries, keys, values, mask, dropout, is_causal, scale, True, 1 in g.wanted
    )


def _is_fused_in_eager(g: Builder, *operands: Node) -> bool:
    """Whether `[batch, heads, length, width]` differ only in length, and have dense rows."""
    shapes = {(*x.shape[:2], x.shape[-1]) for x in operands}
    has_rows = all(x.ndim == 4 and isinstance(x.stride(-1), int) for x in g.examples[:3])
    return len(shapes) == 1 and has_rows and all(x.stride(-1) == 1 for x in g.examples[:3])


def _repeat_heads(g: Builder, x: Node, heads: Size) -> Node:
    batch, own, matrix = x.shape[:-3], x.shape[-3], x.shape[-2:]
    spread = g.broadcast(
        g.reshape(x, (*batch, own, 1, *matrix)), (*batch, own, heads // own, *matrix)
    )
    return g.reshape(spread, (*batch, heads, *matrix))
