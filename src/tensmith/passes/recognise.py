"""Recognises attention, norms, GELU and a spectrum's phase where a model spells them out.

softmax(q @ k * scale + bias) @ v   ->   attention(q, k.T, v, bias)
x / sqrt(variance)                  ->   x * (1 / sqrt(variance))
erf(x / c)                          ->   erf(x * (1 / c))
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from tensmith.core.dtypes import FLOAT32, convert
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite
from tensmith.graph.transcendental import atan2

Step = tuple[Node, int]  # a node, and which of its operands the scores are

_PI = convert(math.pi, FLOAT32)
_MASKING = -1e30  # To add so low a number to a score gives that number.


def recognise(graph: Graph) -> Graph:
    users, new = graph.users(), dict[Node, Node]()
    for output in graph.outputs:
        users[output].append(output)

    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node:
        result = None
        if node.op == ops.MatMul() and node.dtype == FLOAT32:
            result = _attention(g, node, users, new)
        elif _is(node, "select") and (parts := _parts_of_phase(node)):
            result = atan2(*(g.term(new[part]) for part in parts)).value
        elif _is(node, "divide"):
            divisor = node.operands[1]
            is_norm = _is(divisor, "sqrt") and divisor.shape != node.shape
            is_gelu = _factor(divisor) and all(_is(x, "erf") for x in users[node])
            if is_norm or is_gelu:
                result = g.apply("multiply", operands[0], g.apply("divide", 1, operands[1]))
        new[node] = result or g.add(node.op, *operands)
        return new[node]

    return rewrite(graph, rule)


def _is(node: Node, function: str) -> bool:
    return node.op == ops.Elementwise(function)


def _number(node: Node) -> float | None:
    op = (node.operands[0] if isinstance(node.op, ops.Broadcast) else node).op
    return op.value if isinstance(op, ops.Literal) and isinstance(op.value, float) else None


def _factor(node: Node) -> float | None:
    """Its value, if that is one ordinary positive number."""
    value = _number(node)
    return value if value and 1e-9 < value < 1e9 else None


def _parts_of_phase(node: Node) -> Sequence[Node]:
    """`y` and `x`, if this is PyTorch's export of `atan2(y, x)` on a Fourier transform.

    That spelling is NaN at the origin, and -pi for pi where `y` is 0. It works in engines whose
    transforms leave rounding noise. Ours give exact zeros, as in the first bin and in silence.
    """
    match node.operands:
        case [
            is_left,
            Node(_, [is_up, above, below]),
            Node(_, [Node(_, [y, x]) as ratio]) as angle,
        ]:
            spelled = is_left, node.operands[1], is_up, above, below, angle, ratio
            names = "less", "select", "less", "add", "subtract", "atan", "divide"
            if not all(map(_is, spelled, names)):
                return ()
            tested = is_left.operands[0], is_up.operands[1], above.operands[0], below.operands[0]
            bounds = is_left.operands[1], is_up.operands[0], above.operands[1], below.operands[1]
            source = y
            while isinstance(source.op, ops.View):
                source = source.operands[0]
            is_atan2 = tested == (x, y, angle, angle) and list(map(_number, bounds)) == [
                0,
                0,
                _PI,
                _PI,
            ]
            return (y, x) if is_atan2 and isinstance(source.op, ops.Fourier) else ()
    return ()


def _unguarded(node: Node) -> tuple[Node, Node | None]:
    """Exporters give zeros for a row that is all masked, as attention does, some by its bias."""
    if _is(node, "select") and _number(node.operands[1]) == 0:
        test, _, kept = node.operands
        if _is(test, "not_equal") and test.operands == (kept, kept):
            return kept, None
        if _is(test, "equal") and _number(test.operands[1]) == -math.inf:
            peak = test.operands[0]
            if peak.op == ops.Reduce("maximum", (peak.rank - 1,)):
                return kept, peak.operands[0]
    return node, None


def _before_softmax(node: Node) -> Node | None:
    """As `formulas.softmax` builds it, along the last axis."""
    if not (
        _is(node, "multiply") and _is(node.operands[0], "exp") and _is(node.operands[1], "divide")
    ):
        return None
    weights, last = node.operands[0], (node.rank - 1,)
    (shifted,), (one, total) = weights.operands, node.operands[1].operands
    if not _is(shifted, "subtract") or _factor(one) != 1:
        return None
    scores, peak = shifted.operands
    found = (peak.op, peak.operands), (total.op, total.operands)
    wanted = (ops.Reduce("maximum", last), (scores,)), (ops.Reduce("add", last), (weights,))
    return scores if found == wanted else None


def _unscaled(x: Node) -> tuple[Node, float]:
    scale = 1.0
    while (_is(x, "multiply") or _is(x, "divide")) and x.operands[0].shape == x.shape:
        if not (factor := _factor(x.operands[1])):
            break
        x, scale = x.operands[0], scale * (factor if _is(x, "multiply") else 1 / factor)
    return x, scale


def _readings(scores: Node, depth: int = 3) -> Iterator[tuple[Node, tuple[Step, ...]]]:
    """The ways to take them as products with later steps, which add biases or select a mask."""
    yield scores, ()
    if _is(scores, "add"):
        kept = [0, 1]
    else:
        is_mask = _is(scores, "select")
        kept = [n for n in (1, 2) if is_mask and (_number(scores.operands[3 - n]) or 0) < _MASKING]
    for n in kept if depth else ():
        for inner, steps in _readings(scores.operands[n], depth - 1):
            yield inner, (*steps, (scores, n))


def _attention(
    g: GraphBuilder, node: Node, users: Mapping[Node, Sequence[Node]], new: Mapping[Node, Node]
) -> Node | None:
    (weights, tested), values = _unguarded(node.operands[0]), node.operands[1]
    if len(users[node.operands[0]]) > 1 or (scores := _before_softmax(weights)) is None:
        return None
    for side, steps in _readings(scores):
        product, scale = _unscaled(side)
        if product.op != ops.MatMul() or product.shape != scores.shape:
            continue
        (queries, a), (keys, b) = map(_unscaled, product.operands)
        added = [x.operands[1 - n] for x, n in steps if _is(x, "add")]
        if isinstance(keys.op, ops.Constant) or (tested and added != [tested]):
            continue
        given = new[queries], g.move_axis(new[keys], -1, -2), new[values]
        operands = [g.broadcast(x, (*node.shape[:-2], *x.shape[-2:])) for x in given]
        bias = g.literal(-0.0, FLOAT32)
        for count, (step, n) in enumerate(steps):  # The same steps, on scores of zero.
            parts = [bias if k == n else new[x] for k, x in enumerate(step.operands)]
            bias = parts[1 - n] if _is(step, "add") and not count else g.add(step.op, *parts)
        op = ops.Attention(scale * a * b, masks=len(added) < len(steps))
        return g.add(op, *operands, *[bias] * bool(steps))
    return None
