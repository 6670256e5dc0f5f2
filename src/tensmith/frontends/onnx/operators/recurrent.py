"""The recurrent layers, as loops. The inputs' product is made for all steps at once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tensmith.core.dtypes import BOOL, INT64
from tensmith.core.terms import Term
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.indexing import reverse_sequences
from tensmith.frontends.onnx.operators.layers import matmul
from tensmith.frontends.onnx.operators.pointwise import FORMULAS
from tensmith.frontends.onnx.operators.shapes import cut, squeeze, unsqueeze
from tensmith.frontends.onnx.operators.table import choose, filled, imports
from tensmith.graph import ops
from tensmith.graph.ir import Node

Activation = Callable[[Term], Term]

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each with the number of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Term], int]] = {
    **{x.lower(): (FORMULAS[x], 0) for x in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    **{x.lower(): (FORMULAS[x], 1) for x in ("LeakyRelu", "ThresholdedRelu", "Elu")},
    "hardsigmoid": (FORMULAS["HardSigmoid"], 2),
    "affine": (lambda x, alpha, beta: x * alpha + beta, 2),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).call("tanh") * alpha, 2),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    given = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        function, count = choose("activation", name.lower(), _ACTIVATIONS)
        yield partial(function, **{key: x.pop(0) for key, x in list(given.items())[:count] if x})


def _cell(
    kind: str,
    g: Builder,
    seen: Node,
    state: Sequence[Term],
    weights: Sequence[Any],
    functions: Sequence[Activation],
    clip: float | None = None,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[Term]:
    matrix, bias, peepholes = weights
    width = matrix.shape[1]

    def recalled(h: Term, first: int, count: int) -> list[Term]:
        rows = partial(g.slice, axis=0, start=first * width, length=count * width)
        sums = matmul(g, h.value, g.permute(rows(matrix), (1, 0)))
        sums = g.apply("add", sums, rows(bias)) if bias else sums
        return list(map(g.term, cut(g, sums, 1, [width] * count)))

    def activated(number: int, x: Term) -> Term:
        return functions[number](x.call("maximum", -clip).call("minimum", clip) if clip else x)

    x, h = list(map(g.term, cut(g, seen, 1, [width] * _GATES[kind]))), state[0]
    if kind == "RNN":
        return [activated(0, x[0] + recalled(h, 0, 1)[0])]
    if kind == "GRU":
        gates = recalled(h, 0, 3 if linear_before_reset else 2)
        keep, reset = (activated(0, x[n] + gates[n]) for n in (0, 1))
        new = activated(
            1, x[2] + (reset * gates[2] if linear_before_reset else recalled(reset * h, 2, 1)[0])
        )
        return [(1 - keep) * new + keep * h]
    sums = [a + b for a, b in zip(x, recalled(h, 0, 4), strict=True)]

    def gate(number: int, cell: Term) -> Term:
        peek = g.term(g.slice(peepholes, 0, number * width, width)) * cell if peepholes else None
        return activated(0, sums[number] if peek is None else sums[number] + peek)

    take = gate(0, state[1])
    cell = (1 - take if input_forget else gate(2, state[1])) * state[1] + take * activated(
        1, sums[3]
    )
    return [gate(1, cell) * functions[2](cell), cell]


def _run(
    g: Builder,
    cell: Callable[..., list[Term]],
    seen: Node,
    first: Sequence[Node],
    weights: Sequence[Any],
    lengths: Node | None,
) -> list[Node]:
    """The last state, and then the outputs. Past its length, a sequence gives zeros."""
    inner, fixed = g.inner(), [seen, lengths, *weights]
    step = inner.input("", INT64, ())
    old = [inner.term(inner.input("", x.dtype, x.shape)) for x in first]
    rows = inner.receive(g, seen)
    limits, *own = (x and inner.receive(g, x) for x in fixed[1:])
    new = cell(inner, inner.take(rows, [step]), old, own)
    output = new[0]
    if limits:
        is_live = inner.term(step) < inner.term(unsqueeze(inner, limits, [1])).to(INT64)
        new, output = (
            [is_live.pick(*pair) for pair in zip(new, old, strict=True)],
            is_live.pick(output, 0),
        )
    graph = inner.finish([inner.literal(True, BOOL), *(x.value for x in (*new, output))])
    loop = ops.Loop((graph,), len(first), seen.shape[0])
    return g.results(loop, g.literal(True, BOOL), *first, *g.passed(filter(None, fixed)))


def _recur(
    kind: str,
    g: Builder,
    x: Node,
    *operands: Any,
    direction: str,
    hidden_size: int = 0,
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **settings: Any,
) -> tuple[Node, ...]:
    from_input, from_state, bias, lengths, *initial, peepholes = filled(operands, 7)
    ways, count, width = (
        choose("direction", direction, _DIRECTIONS),
        len(_DEFAULTS[kind]),
        from_state.shape[2],
    )
    g.fitted(from_state, (len(ways), _GATES[kind] * (hidden_size or width), width))
    functions = list(
        _activations(activations or _DEFAULTS[kind] * 2, activation_alpha, activation_beta)
    )
    x, *initial = (
        y and g.permute(y, (1, 0, 2)) if layout else y
        for y in (x, *initial[: 1 + (kind == "LSTM")])
    )
    (length, batch, _), results = x.shape, []
    lengths = lengths and g.fitted(lengths, [batch])

    def ordered(y: Node, is_reversed: bool) -> Node:
        if is_reversed and lengths:
            return reverse_sequences(g, y, lengths, 1, 0)
        return g.slice(y, 0, length - 1, length, -1) if is_reversed else y

    for number, way in enumerate(ways):
        w, r, b, p, *first = (
            y and squeeze(g, g.slice(y, 0, number, 1), [0])
            for y in (from_input, from_state, bias, peepholes, *initial)
        )
        own, other = cut(g, b, 0, [r.shape[0]] * 2) if b else (None, None)
        seen = matmul(g, x, g.permute(w, (1, 0)))
        seen = ordered(g.apply("add", seen, own) if own else seen, way)
        first = [
            g.fitted(y, (batch, width)) if y else g.full((batch, width), 0, x.dtype) for y in first
        ]
        cell = partial(_cell, kind, functions=functions[number * count :], **settings)
        *last, output = _run(g, cell, seen, first, (r, other, p), lengths)
        if lengths:  # As in ONNX Runtime, an empty sequence does not pass its first state on.
            is_empty = g.term(unsqueeze(g, lengths, [1])).equals(0)
            last = [is_empty.pick(0, g.term(y)).value for y in last]
        results.append(
            [unsqueeze(g, ordered(output, way), [2]), *(unsqueeze(g, y, [1]) for y in last)]
        )
    # The directions are joined where exporters want them next.
    outputs, *finals = (g.concat(each, each[0].rank - 2) for each in zip(*results, strict=True))
    if layout:
        return g.permute(outputs, (1, 0, 2, 3)), *finals
    return g.permute(outputs, (0, 2, 1, 3)), *(g.permute(y, (1, 0, 2)) for y in finals)


for _kind in _GATES:
    imports(_kind)(partial(_recur, _kind))
