"""The attention family, and rotary embedding."""

import math
from typing import Any

from tensmith.core.dtypes import FLOAT32, INT64
from tensmith.core.symbolic import Size
from tensmith.core.terms import Term
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.layers import matmul
from tensmith.frontends.onnx.operators.microsoft.common import (
    Operand,
    contrib,
    plus,
    refuse,
    typed_by,
)
from tensmith.frontends.onnx.operators.microsoft.quantised import integer_to_float
from tensmith.frontends.onnx.operators.shapes import cut, squeeze, unsqueeze
from tensmith.frontends.onnx.operators.table import choose, filled
from tensmith.graph import formulas, ops
from tensmith.graph.ir import Node


def _heads(g: Builder, x: Node, count: int) -> Node:
    """`[batch, length, width]` as `[batch, heads, length, width / heads]`."""
    batch, length, width = x.shape
    g.equated(width % count, 0)
    return g.permute(g.reshape(x, (batch, length, count, width // count)), (0, 2, 1, 3))


def _joined(g: Builder, x: Node) -> Node:
    batch, heads, length, width = x.shape
    return g.reshape(g.permute(x, (0, 2, 1, 3)), (batch, length, heads * width))


def _is_seen(g: Builder, mask: Node, batch: Size, total: Size) -> Term:
    """A list has the end of each example's keys, and then perhaps the start of each."""
    if mask.rank > 1:
        return g.term(unsqueeze(g, mask, choose("mask's rank", mask.rank, {2: [1, 2], 3: [1]}))) > 0
    key, count = g.term(g.iota(total)), 1 if g.is_at_most(mask.shape[0], batch) else 2
    end, *start = (
        g.term(unsqueeze(g, x, [1, 2, 3])).to(INT64) for x in cut(g, mask, 0, [batch] * count)
    )
    return (key < end) & (key >= start[0]) if start else key < end


def _attend(
    g: Builder,
    queries: Node,
    keys: Node,
    values: Node,
    mask: Operand,
    bias: Operand,
    past: Size,
    *,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    softcap: float = 0,
) -> Node:
    """The first query lies after `past` keys. The last sees all keys, however many are new."""
    (batch, heads, length, width), total = queries.shape, keys.shape[2]
    biases, scale = [bias] * bool(bias), scale or int(width) ** -0.5
    if mask:
        hidden = g.term(g.literal(mask_filter_value, FLOAT32))
        biases.append(_is_seen(g, mask, batch, total).pick(0, hidden).value)
    if unidirectional:
        query = g.term(g.iota(length, 1))
        is_past = g.term(g.iota(total)) <= query + past
        is_past = is_past if total == past + length else is_past | query.equals(length - 1)
        biases.append(is_past.pick(0, g.term(g.literal(-math.inf, FLOAT32))).value)
    keys, values = (g.fitted(x, (batch, heads, total, x.shape[3])) for x in (keys, values))
    added = [g.towards(plus(g, *biases), (batch, heads, length, total))] if biases else []  # type: ignore[arg-type]
    if not softcap:
        return _joined(g, g.add(ops.Attention(scale), queries, keys, values, *added))
    scores = g.term(matmul(g, queries, g.move_axis(keys, 3, 2))) * (scale / softcap)
    capped = plus(g, (scores.call("tanh") * softcap).value, *added)
    return _joined(g, matmul(g, formulas.softmax(g, capped, [3]), values))


def _self_attention(
    g: Builder,
    sums: list[Node],
    mask: Operand,
    past: Operand,
    bias: Operand,
    num_heads: int,
    **settings: Any,
) -> tuple[Node, ...]:
    """The past and the present are each a stack of the keys and the values."""
    refuse(**{x: settings.pop(x, 0) for x in ("do_rotary", "past_present_share_buffer")})
    queries, *both = (_heads(g, x, num_heads) for x in sums)
    if past:
        olds = (squeeze(g, x, [0]) for x in cut(g, past, 0, [1, 1]))
        both = [g.concat(pair, 2) for pair in zip(olds, both, strict=True)]
    result = _attend(
        g, queries, both[0], both[1], mask, bias, past.shape[3] if past else 0, **settings
    )
    if not any(g.wanted[1:]):
        return (result,)
    return result, g.concat([unsqueeze(g, x, [0]) for x in both], 0)


@contrib("Attention")
def _attention(
    g: Builder, x: Node, weights: Node, *operands: Any, qkv_hidden_sizes: Any = (), **settings: Any
) -> tuple[Node, ...]:
    bias, mask, past, added = filled(operands, 4)[:4]  # A fifth is only for a shared buffer.
    widths = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    sums = cut(g, plus(g, matmul(g, x, weights), bias), 2, widths)
    return _self_attention(g, sums, mask, past, added, **settings)


@typed_by("QAttention", 2)
def _quantised_attention(
    g: Builder, x: Node, weights: Node, bias: Node, *operands: Any, **settings: Any
) -> tuple[Node, ...]:
    x_scale, scale, mask, x_zero, zero, past = filled(operands, 6)
    sums = integer_to_float(g, x, weights, x_scale, scale, x_zero, zero, bias)
    parts = cut(g, sums, 2, [weights.shape[1] // 3] * 3)
    return _self_attention(g, parts, mask, past, None, **settings)


@contrib("MultiHeadAttention")
def _multi_head_attention(
    g: Builder, *operands: Any, num_heads: int, **settings: Any
) -> tuple[Node, ...]:
    *given, bias, mask, added, past_keys, past_values = filled(operands, 8)
    refuse(**{"packed operand": None in given})
    widths = [x.shape[2] if x.rank == 3 else x.shape[3] * num_heads for x in given]
    biases = cut(g, bias, 0, widths) if bias else [None] * 3
    queries, keys, values = (
        _heads(g, plus(g, x, b), num_heads) if x.rank == 3 else x
        for x, b in zip(given, biases, strict=True)
    )
    if past_keys:
        keys, values = g.concat([past_keys, keys], 2), g.concat([past_values, values], 2)
    past = past_keys.shape[2] if past_keys else 0
    return _attend(g, queries, keys, values, mask, added, past, **settings), keys, values


@contrib("RotaryEmbedding")
def _rotate(
    g: Builder,
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Node:
    refuse(scale=scale != 1, packing=is_packed_batching)
    half = rotary_embedding_dim // 2 or cosines.shape[1]
    heads = x if x.rank == 4 else _heads(g, x, num_heads or int(x.shape[2] // (2 * half)))
    if positions.type.size == 1:
        positions = g.apply("add", g.reshape(positions, (1, 1)), g.iota(heads.shape[2]))
    cos, sin = (
        g.term(unsqueeze(g, g.slice(g.take(y, [positions]), 2, 0, half), [1]))
        for y in (cosines, sines)
    )
    a, b = (
        g.term(g.slice(heads, 3, n if interleaved else n * half, half, 1 + interleaved))
        for n in (0, 1)
    )
    parts = [
        unsqueeze(g, y.value, [4 if interleaved else 3])
        for y in (a * cos - b * sin, b * cos + a * sin)
    ]
    turned = g.reshape(g.concat(parts, 4 if interleaved else 3), (*heads.shape[:3], 2 * half))
    rest = heads.shape[3] - 2 * half
    turned = g.concat([turned, g.slice(heads, 3, 2 * half, rest)], 3) if rest != 0 else turned
    return turned if x.rank == 4 else _joined(g, turned)


@contrib("GroupQueryAttention")
def _grouped_attention(
    g: Builder,
    *operands: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
    **others: Any,
) -> tuple[Node, ...]:
    """The past must hold just the earlier tokens, as it does where a caller passes it back."""
    *given, past_keys, past_values, lasts, total, cosines, sines, positions, added = filled(
        operands, 11
    )[:11]
    others = {name: x for name, x in others.items() if x != "NONE"}  # as a cache of floats has
    refuse(head_sink=any(operands[11:]), smooth_softmax=smooth_softmax == 1, **others)
    counts = num_heads, kv_num_heads, kv_num_heads
    if given[1] is None:
        given = cut(g, given[0], 2, [n * (given[0].shape[2] // sum(counts)) for n in counts])
    queries, keys, values = (_heads(g, x, n) for x, n in zip(given, counts, strict=True))
    (batch, _, length, width), past = queries.shape, past_keys.shape[2] if past_keys else 0
    for n in (g.term(lasts) + 1, g.term(total)):
        g.insist(
            n.equals(past + length).value,
            "padding, and a past with room to spare, are not supported",
        )
    place = g.term(g.iota(length, 1)) + past
    if do_rotary:
        row = g.term(g.reshape(place.value, (1, length)))
        if positions:  # Of those of the first prompt, only the very first counts.
            first = g.term(g.slice(g.flat(positions), 0, 0, 1))
            own = g.term(g.slice(positions, 1, 0, length))
            row = g.term(g.literal(past, INT64)).equals(0).pick(row + first, own)
        queries, keys = (
            _rotate(g, x, row.value, cosines, sines, rotary_interleaved) for x in (queries, keys)
        )
    if past_keys:
        keys, values = g.concat([past_keys, keys], 2), g.concat([past_values, values], 2)
    if local_window_size >= 0:
        is_near = g.term(g.iota(past + length)) > place - local_window_size
        added = plus(g, is_near.pick(0, g.term(g.literal(-math.inf, FLOAT32))).value, added)

    def shared(x: Node) -> Node:
        spread = g.broadcast(
            unsqueeze(g, x, [2]),
            (batch, kv_num_heads, num_heads // kv_num_heads, past + length, width),
        )
        return g.reshape(spread, (batch, num_heads, past + length, width))

    settings: dict[str, Any] = {"scale": scale, "unidirectional": 1, "softcap": softcap}
    result = _attend(g, queries, shared(keys), shared(values), None, added, past, **settings)
    return result, keys, values
