"""Matrix products and normalisation."""

import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensmith.core.dtypes import FLOAT32, FLOAT64, FLOATS
from tensmith.core.shapes import dense_strides
from tensmith.core.symbolic import Size, product, total
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.table import axis_in, choose, imports
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph import linalg, ops
from tensmith.graph.formulas import mean, per_channel, standardise
from tensmith.graph.ir import Node


@imports("MatMul")
def matmul(g: Builder, a: Node, b: Node) -> Node:
    left = g.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    right = g.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    batch = g.broadcast_shape([left.shape[:-2], right.shape[:-2]])
    depth, rows, columns = (
        g.equated(left.shape[-1], right.shape[-2]),
        left.shape[-2],
        right.shape[-1],
    )
    left, right = g.towards(left, (*batch, rows, depth)), g.towards(right, (*batch, depth, columns))
    result = g.add(ops.MatMul(), left, right)
    return g.reshape(result, (*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)))


@imports("Gemm")
def _gemm(
    g: Builder,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Node:
    def scaled(x: Node, factor: float) -> Node:
        wide = x.dtype if x.dtype in FLOATS or factor.is_integer() else FLOAT64
        return x if factor == 1 else g.apply("multiply", g.cast(x, wide), factor)

    if b.rank != 2 or (a.rank != 2 and g.opset < 29):
        raise Unsupported("it multiplies two matrices")
    pairs = (a, transA), (b, transB)
    result = scaled(
        matmul(g, *(g.move_axis(x, -1, -2) if t and x.rank > 1 else x for x, t in pairs)), alpha
    )
    if c is not None and beta:
        terms = result, g.towards(scaled(c, beta), result.shape)
        result = g.apply(
            "add", *(g.cast(x, FLOAT64) if terms[0].dtype != terms[1].dtype else x for x in terms)
        )
    return g.cast(result, a.dtype)


@imports("Einsum")
def _einsum(g: Builder, *operands: Node, equation: str) -> Node:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, dots = left.split(","), string.digits
    if not set(left + right) <= set(string.ascii_letters + ".,"):
        raise Unsupported("its equation has other labels than letters")
    spare = [x.rank - len(t) + 3 if "..." in t else 0 for x, t in zip(operands, terms, strict=True)]
    terms = [
        t.replace("...", dots[max(spare) - n : max(spare)])
        for t, n in zip(terms, spare, strict=True)
    ]
    counts = Counter("".join(terms))
    lone = "".join(sorted(x for x in counts if counts[x] == 1 and x.isalpha()))
    wanted = (right if arrow else f"...{lone}").replace("...", dots[: max(spare)])
    labelled = [_diagonals(g, x, term) for x, term in zip(operands, terms, strict=True)]
    x, own = labelled.pop(0)
    while labelled:
        y, other = labelled.pop(0)
        x, own = _contract(g, x, own, y, other, wanted + "".join(term for _, term in labelled))
    x, own = _summed(g, x, own, wanted)
    return g.permute(x, [own.index(label) for label in wanted])


def _diagonals(g: Builder, x: Node, term: str) -> tuple[Node, str]:
    """With each label once."""
    axes = list(zip(term, x.shape, dense_strides(x.shape, range(x.rank)), strict=True))
    extents = {label: n for label, n, _ in axes}
    if len(extents) == len(term):
        return x, term
    for label, n, _ in axes:
        g.equated(n, extents[label])
    steps = [total(step for own, _, step in axes if own == label) for label in extents]
    return g.add(ops.Strided(tuple(extents.values()), tuple(steps)), x), "".join(extents)


def _summed(g: Builder, x: Node, term: str, kept: str) -> tuple[Node, str]:
    sums = g.reduce("add", x, [axis for axis, label in enumerate(term) if label not in kept])
    left = {label: n for label, n in zip(term, x.shape, strict=True) if label in kept}
    return g.reshape(sums, list(left.values())), "".join(left)


def _contract(g: Builder, a: Node, left: str, b: Node, right: str, kept: str) -> tuple[Node, str]:
    (a, left), (b, right) = _summed(g, a, left, right + kept), _summed(g, b, right, left + kept)
    sizes = dict(zip(right + left, b.shape + a.shape, strict=True))
    shared = [x for x in left if x in right]
    sizes |= {x: g.broadcast_shape([[sizes[x]], [b.shape[right.index(x)]]])[0] for x in shared}
    batch, depth = [x for x in shared if x in kept], [x for x in shared if x not in kept]
    rows, columns = ([x for x in term if x not in shared] for term in (left, right))

    def matrices(x: Node, term: str, *sides: Sequence[str]) -> Node:
        order = [*batch, *sides[0], *sides[1]]
        spread = g.broadcast(
            g.permute(x, [term.index(y) for y in order]), [sizes[y] for y in order]
        )
        return g.reshape(
            spread,
            [*(sizes[y] for y in batch), *(product(sizes[y] for y in side) for side in sides)],
        )

    result = g.add(ops.MatMul(), matrices(a, left, rows, depth), matrices(b, right, depth, columns))
    labels = "".join([*batch, *rows, *columns])
    return g.reshape(result, [sizes[x] for x in labels]), labels


@imports("Det")
def _determinant(g: Builder, x: Node) -> Node:
    return g.reshape(linalg.PivotedLU.of(g, x).determinant(), x.shape[:-2])


def affine(g: Builder, x: Node, scale: Node, bias: Node | None) -> Node:
    x = g.apply("multiply", x, g.towards(g.cast(scale, x.dtype), x.shape))
    return g.apply("add", x, g.towards(g.cast(bias, x.dtype), x.shape)) if bias else x


def _by_channel(g: Builder, x: Node, scale: Node, bias: Node) -> Node:
    return affine(g, x, per_channel(g, scale, x.rank), per_channel(g, bias, x.rank))


@imports("BatchNormalization")
def _batch_norm(
    g: Builder,
    x: Node,
    *statistics: Node,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> Node:
    if training_mode or any(g.wanted[1:]):
        raise Unsupported("the model was exported for training")
    weight, bias, centre, variance = (g.term(y).to(x.dtype) for y in statistics)
    scale = weight / (variance + epsilon).call("sqrt")
    apply = _by_channel if spatial or scale.value.rank == 1 else affine
    return apply(g, x, scale.value, (bias - centre * scale).value)


@imports("InstanceNormalization")
def _instance_norm(g: Builder, x: Node, scale: Node, bias: Node, epsilon: float) -> Node:
    return _by_channel(g, standardise(g, x, range(2, x.rank), epsilon)[0], scale, bias)


@imports("LayerNormalization")
def layer_norm(
    g: Builder,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Node, ...]:
    result, *statistics = standardise(g, x, range(axis_in(x.rank, axis), x.rank), epsilon)
    return affine(g, result, scale, bias), *(g.cast(y, FLOAT32) for y in statistics)


@imports("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    g: Builder, x: Node, scale: Node, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    square = g.term(mean(g, g.apply("multiply", x, x), range(axis_in(x.rank, axis), x.rank)))
    return affine(
        g, (g.term(x) * (1 / (square + epsilon).call("sqrt"))).to(scale.dtype).value, scale, None
    )


@imports("LpNormalization")
def _unit_length(g: Builder, x: Node, axis: int, p: int) -> Any:
    y = g.term(x)
    size = g.term(
        g.reduce("add", choose("p", p, {1: abs(y), 2: y * y}).value, [axis_in(x.rank, axis)])
    )
    return size.equals(0).pick(0, y / (size if p == 1 else size.call("sqrt"))).value


@imports("LRN")
def _local_response_norm(
    g: Builder, x: Node, size: int, alpha: float, beta: float, bias: float
) -> Any:
    rows: Sequence[Size] = x.shape[0], 1, x.shape[1], product(x.shape[2:])
    squares = g.pad(
        g.reshape(g.apply("multiply", x, x), rows), [((size - 1) // 2, size // 2), (0, 0)]
    )
    sums = g.add(ops.Pool("add", ops.Window((size, 1), (1, 1), (1, 1))), squares)
    base = g.term(g.reshape(sums, x.shape)) * (alpha / size) + bias
    return (g.term(x) * (base.call("log") * -beta).call("exp")).value
