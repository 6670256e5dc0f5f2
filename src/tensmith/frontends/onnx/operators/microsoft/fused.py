"""Activations, norms and products that are fused with their neighbours."""

from functools import partial
from typing import Any

from tensmith.core.dtypes import INT32
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.layers import layer_norm, matmul, rms_norm
from tensmith.frontends.onnx.operators.microsoft.common import (
    Operand,
    contrib,
    plus,
    refuse,
    typed_by,
)
from tensmith.frontends.onnx.operators.table import RULES, choose, filled
from tensmith.graph import formulas
from tensmith.graph.ir import Node

# Of the activations that a product may end in.
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("Identity", "Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()
    ),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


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


@typed_by("EmbedLayerNormalization", 2)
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
    g: Builder,
    a: Node,
    b: Node,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def ordered(x: Node, leads_with_rows: int, swaps: int) -> Node:
        x = g.move_axis(x, 0, -2) if leads_with_rows else x
        return g.move_axis(x, -1, -2) if swaps and x.rank > 1 else x

    a, b = ordered(a, transBatchA, transA), ordered(b, transBatchB, transB)
    return g.apply("multiply", matmul(g, a, b), alpha)


@contrib("FusedConv")
def _fused_convolution(
    g: Builder,
    *operands: Any,
    activation: str = "Identity",
    activation_params: Any = (),
    **settings: Any,
) -> Any:
    sums = plus(g, RULES["Conv"].build(g, *operands[:3], **settings), *operands[3:])
    parameters = zip(choose("activation", activation, _PARAMETERS), activation_params, strict=False)
    return RULES[activation].build(g, sums, **dict(parameters))


@contrib("FusedGemm")
def _fused_gemm(g: Builder, *operands: Any, activation: str, **settings: Any) -> Any:
    names = choose("activation", activation, _PARAMETERS)
    given = {x: settings.pop(f"activation_{x}", None) for x in ("alpha", "beta", "gamma")}
    settings = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0} | settings
    sums = RULES["Gemm"].build(g, *operands, **settings)
    return RULES[activation].build(
        g, sums, **{x: given[x] for x in names if given.get(x) is not None}
    )
