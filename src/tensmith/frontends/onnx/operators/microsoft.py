"""The `com.microsoft` operators, which ONNX Runtime's optimisers and quantisers write.

They have no schemas here, so each rule has the defaults of its attributes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tensmith.core.dtypes import FLOAT32, INT32, INT64, UINT8
from tensmith.core.symbolic import ceil_divide
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.layers import affine, layer_norm, matmul, rms_norm
from tensmith.frontends.onnx.operators.quantised import (
    integer_matmul,
    quantize,
    quantize_dynamically,
    real,
)
from tensmith.frontends.onnx.operators.shapes import cut, unsqueeze
from tensmith.frontends.onnx.operators.table import RULES, choose, filled, imports
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph import formulas, ops
from tensmith.graph.ir import Node

Optional = Node | None


def contrib(
    name: str, is_exact: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return imports(f"com.microsoft.{name}", is_exact=is_exact)


def _plus(g: Builder, x: Node, *others: Optional) -> Node:
    for other in filter(None, others):
        x = g.apply("add", x, other)
    return x


def _refuse(**given: object) -> None:
    if names := [name for name, value in given.items() if value]:
        raise Unsupported(f"its {names[0]} is not supported")


def _gelu(by_tanh: bool, g: Builder, x: Node, bias: Optional = None) -> Any:
    return formulas.gelu(g.term(_plus(g, x, bias)), by_tanh).value


for _name, _by_tanh in {"Gelu": False, "BiasGelu": False, "FastGelu": True}.items():
    contrib(_name)(partial(_gelu, _by_tanh))
contrib("QuickGelu")(
    lambda g, x, alpha=1.702: (g.term(x) * formulas.sigmoid(g.term(x) * alpha)).value
)


@contrib("SkipLayerNormalization")
def _skip_norm(
    g: Builder,
    x: Node,
    skip: Node,
    scale: Node,
    shift: Optional = None,
    bias: Optional = None,
    epsilon: float = 1e-12,
) -> tuple[Optional, ...]:
    total = _plus(g, x, bias, skip)
    return *layer_norm(g, total, scale, shift, axis=-1, epsilon=epsilon), total


@contrib("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    g: Builder, x: Node, skip: Node, scale: Node, bias: Optional = None, epsilon: float = 1e-12
) -> tuple[Optional, ...]:
    _refuse(statistics=any(g.wanted[1:3]))
    total = _plus(g, x, bias, skip)
    return rms_norm(g, total, scale, -1, epsilon), None, None, total


@contrib("EmbedLayerNormalization")
def _embed(
    g: Builder, *operands: Any, epsilon: float = 1e-12, mask_index_type: int = 1
) -> tuple[Node, ...]:
    ids, segments, words, places, kinds, scale, shift, mask, positions = filled(operands, 9)
    rows = (
        g.take(x, [n])
        for x, n in ((words, ids), (places, positions or g.iota(ids.shape[1])), (kinds, segments))
        if n
    )
    total = _plus(g, *rows)
    lengths = (
        g.flat(g.reduce("add", g.cast(g.apply("equal", mask, 1), INT32), [1]))
        if mask
        else g.full(ids.shape[:1], 0, INT32)
    )
    return layer_norm(g, total, scale, shift, axis=-1, epsilon=epsilon)[0], lengths, total


@contrib("FusedMatMul")
def _fused_matmul(
    g: Builder, a: Node, b: Node, alpha: float = 1, transA: int = 0, transB: int = 0, **others: int
) -> Node:
    _refuse(**others)
    a, b = (
        g.move_axis(x, -1, -2) if swaps and x.rank > 1 else x
        for x, swaps in ((a, transA), (b, transB))
    )
    return g.apply("multiply", matmul(g, a, b), alpha)


def _activated(name: str, g: Builder, x: Node, *parameters: float) -> Any:
    if name == "Clip":
        return RULES[name].build(g, x, *parameters)
    names = choose(
        "activation",
        name,
        {
            "Relu": (),
            "Tanh": (),
            "Sigmoid": (),
            "LeakyRelu": ("alpha",),
            "HardSigmoid": ("alpha", "beta"),
        },
    )
    return RULES[name].build(g, x, **dict(zip(names, parameters, strict=False)))


@contrib("FusedConv")
def _fused_convolution(
    g: Builder, *operands: Any, activation: str, activation_params: Any = (), **settings: Any
) -> Any:
    sums = _plus(g, RULES["Conv"].build(g, *operands[:3], **settings), *operands[3:])
    return _activated(activation, g, sums, *activation_params)


@contrib("FusedGemm")
def _fused_gemm(g: Builder, *operands: Any, activation: str, **settings: Any) -> Any:
    parameters = [settings.pop(x) for x in ("activation_alpha", "activation_beta") if x in settings]
    settings = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0} | settings
    return _activated(activation, g, RULES["Gemm"].build(g, *operands, **settings), *parameters)


def _heads(g: Builder, x: Node, count: int) -> Node:
    """`[batch, length, width]` as `[batch, heads, length, width / heads]`."""
    batch, length, width = x.shape
    g.equated(width % count, 0)
    return g.permute(g.reshape(x, (batch, length, count, width // count)), (0, 2, 1, 3))


def _joined(g: Builder, x: Node) -> Node:
    batch, heads, length, width = x.shape
    return g.reshape(g.permute(x, (0, 2, 1, 3)), (batch, length, heads * width))


def _attend(
    g: Builder,
    queries: Node,
    keys: Node,
    values: Node,
    mask: Optional,
    bias: Optional,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> Node:
    (batch, heads, length, width), total = queries.shape, keys.shape[2]
    key, biases = g.term(g.iota(total)), [bias] * bool(bias)
    if mask and mask.rank == 1:
        is_seen = key < g.term(unsqueeze(g, g.fitted(mask, [batch]), [1, 2, 3])).to(INT64)
    elif mask:
        is_seen = (
            g.term(unsqueeze(g, mask, choose("mask's rank", mask.rank, {2: [1, 2], 3: [1]}))) > 0
        )
    if mask:
        biases.append(is_seen.pick(0, g.term(g.literal(mask_filter_value, FLOAT32))).value)
    if unidirectional:
        is_past = key <= g.term(g.iota(length, 1)) + (total - length)
        biases.append(is_past.pick(0, g.term(g.literal(-math.inf, FLOAT32))).value)
    keys, values = (g.fitted(x, (batch, heads, total, x.shape[3])) for x in (keys, values))
    added = [g.towards(_plus(g, *biases), (batch, heads, length, total))] if biases else []  # type: ignore[arg-type]
    return _joined(
        g, g.add(ops.Attention(scale or int(width) ** -0.5), queries, keys, values, *added)
    )


def _self_attention(
    g: Builder, sums: list[Node], mask: Optional, bias: Optional, num_heads: int, **settings: Any
) -> Node:
    _refuse(**{x: settings.pop(x, 0) for x in ("do_rotary", "past_present_share_buffer")})
    queries, keys, values = (_heads(g, x, num_heads) for x in sums)
    return _attend(g, queries, keys, values, mask, bias, **settings)


@contrib("Attention")
def _attention(
    g: Builder, x: Node, weights: Node, *operands: Any, qkv_hidden_sizes: Any = (), **settings: Any
) -> Node:
    bias, mask, past, added = filled(operands, 4)
    _refuse(past=past)
    widths = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    return _self_attention(
        g, cut(g, _plus(g, matmul(g, x, weights), bias), 2, widths), mask, added, **settings
    )


@contrib("QAttention")
def _quantised_attention(
    g: Builder, x: Node, weights: Node, bias: Node, *operands: Any, **settings: Any
) -> Node:
    x_scale, scale, mask, x_zero, zero = filled(operands, 5)
    sums = _integer_to_float(g, x, weights, x_scale, scale, x_zero, zero, bias)
    return _self_attention(g, cut(g, sums, 2, [weights.shape[1] // 3] * 3), mask, None, **settings)


@contrib("MultiHeadAttention")
def _multi_head_attention(
    g: Builder, *operands: Any, num_heads: int, **settings: Any
) -> tuple[Node, ...]:
    *given, bias, mask, added, past_keys, past_values = filled(operands, 8)
    _refuse(**{"packed operand": None in given})
    widths = [x.shape[2] if x.rank == 3 else x.shape[3] * num_heads for x in given]
    biases = cut(g, bias, 0, widths) if bias else [None] * 3
    queries, keys, values = (
        _heads(g, _plus(g, x, b), num_heads) if x.rank == 3 else x
        for x, b in zip(given, biases, strict=True)
    )
    if past_keys:
        keys, values = g.concat([past_keys, keys], 2), g.concat([past_values, values], 2)
    return _attend(g, queries, keys, values, mask, added, **settings), keys, values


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
    _refuse(scale=scale != 1, packing=is_packed_batching)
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


@contrib("MatMulIntegerToFloat")
def _integer_to_float(
    g: Builder,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Optional = None,
    b_zero: Optional = None,
    bias: Optional = None,
) -> Node:
    sums = g.cast(integer_matmul(g, a, b, a_zero, b_zero), FLOAT32)
    return affine(g, sums, g.apply("multiply", a_scale, b_scale), bias)


@contrib("DynamicQuantizeMatMul")
def _dynamic_matmul(
    g: Builder, a: Node, b: Node, scale: Node, zero: Optional = None, bias: Optional = None
) -> Node:
    q, own_scale, own_zero = quantize_dynamically(g, a)
    result: Node = _integer_to_float(g, q, b, own_scale, scale, own_zero, zero, bias)
    return result


@contrib("MatMulNBits")
def _matmul_in_blocks(
    g: Builder,
    a: Node,
    packed: Node,
    scales: Node,
    *operands: Any,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Node:
    """`accuracy_level` only allows a lower precision."""
    zeros, order, bias = filled(operands, 3)
    _refuse(g_idx=order)
    blocks, per_byte = ceil_divide(K, block_size), choose("bits", bits, {2: 4, 4: 2, 8: 1})

    def unpacked(x: Node, count: Any) -> Any:
        shifts = (g.term(g.iota(per_byte)) * bits).to(UINT8)
        fields = g.term(g.reshape(x, (N, x.type.size // N, 1))) >> shifts & (1 << bits) - 1
        return g.slice(g.reshape(fields.value, (N, x.type.size // N * per_byte)), 1, 0, count)

    def by_block(x: Node, width: int) -> Any:
        g.equated(x.type.size, N * blocks * width)
        return g.term(g.reshape(x, (N, blocks, width))).to(a.dtype)

    zeros = unpacked(zeros, blocks) if zeros and zeros.dtype == UINT8 else zeros
    centred = by_block(unpacked(packed, blocks * block_size), block_size) - (
        by_block(zeros, 1) if zeros else 1 << bits - 1
    )
    weights = g.slice(
        g.reshape((centred * by_block(scales, 1)).value, (N, blocks * block_size)), 1, 0, K
    )
    return _plus(g, matmul(g, a, g.permute(weights, (1, 0))), bias)


def _between_scales(
    name: str, g: Builder, *operands: Any, channels_last: int = 0, **settings: Any
) -> Node:
    """An ordinary operator, on operands that each have a scale and a zero point."""
    count = 2 if name in ("Add", "Mul") else 1
    reals = [real(g, operands[3 * n : 3 * n + 3]) for n in range(count)]
    reals = [g.move_axis(x, -1, 1) if channels_last else x for x in reals]
    result = RULES[name].build(g, *reals, **settings)
    scale, zero, *_ = *operands[3 * count :], None
    return quantize(
        g,
        g.move_axis(result, 1, -1) if channels_last else result,
        scale,
        zero or g.literal(0, operands[0].dtype),
    )


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    contrib(f"QLinear{_name}", is_exact=True)(partial(_between_scales, _name))


@contrib("QLinearConcat", is_exact=True)
def _quantised_concat(g: Builder, scale: Node, zero: Node, *operands: Node, axis: int) -> Node:
    parts = (real(g, operands[n : n + 3]) for n in range(0, len(operands), 3))
    return quantize(g, RULES["Concat"].build(g, *parts, axis=axis), scale, zero)


@contrib("QGemm", is_exact=True)
def _quantised_gemm(
    g: Builder, *operands: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Node:
    bias, scale, zero = filled(operands[6:], 3)
    a, b = real(g, operands[:3]), real(g, operands[3:6], 1 - transB)
    bias = bias and (g.term(bias).to(FLOAT32) * (g.term(operands[1]) * g.term(operands[4]))).value
    result: Node = RULES["Gemm"].build(
        g, a, b, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB
    )
    return quantize(g, result, scale, zero) if scale else result
