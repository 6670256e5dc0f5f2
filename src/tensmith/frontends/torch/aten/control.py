"""Branches, loops and recurrent layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from tensmith.core.dtypes import BOOL, INT64, NARROW_FLOATS
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.table import Builder, Operand, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.frontends.torch.recurrent import KINDS
from tensmith.graph import ops
from tensmith.graph.formulas import sigmoid
from tensmith.graph.ir import Node
from tensmith.graph.random import inner_keys

# Adds a traced function's operators to a builder, for these arguments, and gives its results.
Subgraph: TypeAlias = Callable[[Builder, Sequence[Any]], list[Any]]


def _inside(g: Builder) -> Builder:
    inner = Builder()
    inner.origins = g.origins
    return inner


def _is_weight(x: Node) -> bool:
    """A constant, or a narrow one as the importer widens it."""
    is_widened = isinstance(x.op, ops.Cast) and x.operands[0].dtype in NARROW_FLOATS and not x.after
    return isinstance((x.operands[0] if is_widened else x).op, ops.Constant)


def _passed(values: Sequence[Any]) -> list[Node]:
    """What an inner graph takes as inputs. It holds constants itself, and so can pack them."""
    return [x for x in values if isinstance(x, Node) and not _is_weight(x)]


def _receive(inner: Builder, values: Sequence[Any]) -> list[Any]:
    def receive(x: Any) -> Any:
        if not isinstance(x, Node):
            return x
        if not _is_weight(x):
            return inner.input("", x.dtype, x.shape)
        return inner.add(x.op, *map(receive, x.operands))

    return list(map(receive, values))


def _flag(g: Builder, value: Operand) -> Node:
    return g.reshape(g.operand(value, BOOL), ())


def _tensors(values: Sequence[Any]) -> Sequence[Node]:
    if not all(isinstance(value, Node) for value in values):
        raise Unsupported("a branch or loop can give only tensors")
    return values


def _cond(
    g: Builder, flag: Operand, then: Subgraph, otherwise: Subgraph, operands: Any
) -> list[Node]:
    sides = {_inside(g): then, _inside(g): otherwise}
    results = {x: _tensors(branch(x, _receive(x, operands))) for x, branch in sides.items()}
    key = inner_keys(g.random, [inner.random for inner in sides])
    graphs = tuple(inner.finish(outputs) for inner, outputs in results.items())
    return g.results(ops.Branch(graphs), _flag(g, flag), *_passed(operands), *key)


def _while_loop(
    g: Builder, goes_on: Subgraph, body: Subgraph, carried: Any, fixed: Any
) -> list[Node]:
    carried = [x if isinstance(x, Node) else g.literal(x, INT64) for x in carried]
    inner = _inside(g)
    inner.random.iteration = inner.input("", INT64, ())
    state = [inner.input("", x.dtype, x.shape) for x in carried]
    others = _receive(inner, fixed)
    state = list(_tensors(body(inner, [*state, *others])))
    graph = inner.finish([_flag(inner, *goes_on(inner, [*state, *others])), *state])
    flag = _flag(g, *goes_on(g, [*carried, *fixed]))
    loop, key = ops.Loop((graph,), len(carried), None), inner_keys(g.random, [inner.random])
    return g.results(loop, flag, *carried, *_passed(fixed), *key)


HIGHER_ORDER: dict[Any, Callable[..., Any]] = {
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
}


def _linear(g: Builder, x: Node, weights: Node, bias: Node | None = None) -> Node:
    result = g.add(ops.MatMul(), x, g.permute(weights, (1, 0)))
    return result if bias is None else g.apply("add", result, bias)


def _cell(g: Builder, kind: str, seen: Node, recalled: Node, state: Sequence[Term]) -> list[Term]:
    """The next state, from the input's and the last output's shares of the gates."""
    count = {"lstm": 4, "gru": 3}.get(kind, 1)
    width = seen.shape[-1] // count
    x, h = (
        [g.term(g.slice(y, 1, n * width, width)) for n in range(count)] for y in (seen, recalled)
    )
    if kind == "lstm":
        take, keep, new, show = (a + b for a, b in zip(x, h, strict=True))
        cell = sigmoid(keep) * state[1] + sigmoid(take) * new.call("tanh")
        return [sigmoid(show) * cell.call("tanh"), cell]
    if kind == "gru":
        new = (x[2] + sigmoid(x[0] + h[0]) * h[2]).call("tanh")
        return [new + sigmoid(x[1] + h[1]) * (state[0] - new)]
    return [(x[0] + h[0]).call("tanh") if kind == "rnn_tanh" else (x[0] + h[0]).call("maximum", 0)]


def _fused_cell(
    kind: str, g: Builder, seen: Node, recalled: Node, state: Node, *biases: Any
) -> Any:
    """What `nn.LSTMCell` and `nn.GRUCell` are traced to on a GPU."""
    pairs = zip((seen, recalled), biases, strict=True)
    seen, recalled = (x if bias is None else g.apply("add", x, bias) for x, bias in pairs)
    return [term.value for term in _cell(g, kind, seen, recalled, [g.term(state)] * 2)]


for _kind in ("lstm", "gru"):
    imports(f"_thnn_fused_{_kind}_cell")(partial(_fused_cell, _kind))


def _run_layer(
    g: Builder,
    kind: str,
    x: Node,
    state: Sequence[Node],
    weights: Sequence[Node],
    has_biases: bool,
    mask: Node | None,
) -> list[Node]:
    """The last state, and then the outputs. The inputs' product is made for all steps at once."""
    from_input, from_output, *rest = weights
    input_bias, output_bias, *projection = rest if has_biases else (None, None, *rest)
    fixed = [_linear(g, x, from_input, input_bias), mask, from_output, output_bias, *projection]
    inner = _inside(g)
    step = inner.input("", INT64, ())
    old = [inner.input("", y.dtype, y.shape) for y in state]
    seen, is_live, from_output, output_bias, *narrowing = _receive(inner, fixed)
    recalled = _linear(inner, old[0], from_output, output_bias)
    terms = _cell(inner, kind, inner.take(seen, [step]), recalled, list(map(inner.term, old)))
    new = [term.value for term in terms]
    new[0] = _linear(inner, new[0], *narrowing) if narrowing else new[0]
    if is_live is not None:
        flags = inner.reshape(inner.take(is_live, [step]), (x.shape[1], 1))
        new = [inner.apply("select", flags, *pair) for pair in zip(new, old, strict=True)]
    graph = inner.finish([inner.literal(True, BOOL), *new, new[0]])
    loop = ops.Loop((graph,), len(state), x.shape[0])
    return g.results(loop, g.literal(True, BOOL), *state, *_passed(fixed))


def _recur(
    kind: str, g: Builder, x: Node, hidden: Any, weights: Sequence[Node], *settings: Any
) -> list[Node]:
    has_biases, layers, _, _, bidirectional, batch_first, *masks = settings
    mask = masks[0] if masks else None
    states = [hidden] if isinstance(hidden, Node) else hidden
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    x = g.permute(x, (1, 0, 2)) if batch_first else x
    length, finals = x.shape[0], []

    def ordered(y: Node, direction: int) -> Node:
        return g.slice(y, 0, length - 1, length, -1) if direction else y

    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            n = layer * directions + direction
            first = [g.reshape(g.slice(y, 0, n, 1), y.shape[1:]) for y in states]
            own = weights[n * each : (n + 1) * each]
            live = mask and ordered(mask, direction)
            *last, output = _run_layer(g, kind, ordered(x, direction), first, own, has_biases, live)
            finals.append([g.reshape(y, (1, *y.shape)) for y in last])
            outputs.append(ordered(output, direction))
        x = g.concat(outputs, 2)
    x = g.permute(x, (1, 0, 2)) if batch_first else x
    return [x, *(g.concat(parts, 0) for parts in zip(*finals, strict=True))]


for _kind in KINDS:
    imports(f"{_kind}.input", f"tensmith::{_kind}")(partial(_recur, _kind))
