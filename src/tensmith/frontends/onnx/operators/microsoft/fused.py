"""Activations, norms and products that are fused with their neighbours."""

from functools import partial
from typing import Any

from tensmith.core.dtypes import INT32
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.layers import layer_norm, matmul, rms_norm
from tensmith.frontends.onnx.operators.microsoft.common import Operand, contrib, plus, refuse
from tensmith.frontends.onnx.operators.table import RULES, choose, filled
from tensmith.graph import formulas
from tensmith.graph.ir import Node


def _gelu(by_tanh: bool, g: Builder, x: Node, bias: Operand = None) -> Any:
    return formulas.gelu(g.term(plus(g, x, bias)), by_tanh).value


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
    shift: Operand = None,
    bias: Operand = None,
    epsilon: float = 1e-12,
) -> tuple[Operand, ...]:
    total = plus(g, x, bias, skip)
    return *layer_norm(g, total, scale, shift, axis=-1, epsilon=epsilon), total


@contrib("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    g: Builder, x: Node, skip: Node, scale: Node, bias: Operand = None, epsilon: float = 1e-12
) -> tuple[Operand, ...]:
    refuse(statistics=any(g.wanted[1:3]))
    total = plus(g, x, bias, skip)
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
    total = plus(g, *rows)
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
    refuse(**others)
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
    sums = plus(g, RULES["Conv"].build(g, *operands[:3], **settings), *operands[3:])
    return _activated(activation, g, sums, *activation_params)


@contrib("FusedGemm")
def _fused_gemm(g: Builder, *operands: Any, activation: str, **settings: Any) -> Any:
    parameters = [settings.pop(x) for x in ("activation_alpha", "activation_beta") if x in settings]
    settings = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0} | settings
    return _activated(activation, g, RULES["Gemm"].build(g, *operands, **settings), *parameters)
