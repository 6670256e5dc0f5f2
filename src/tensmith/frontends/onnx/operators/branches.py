"""`If`, and what all operators with graphs inside them share."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensmith.core.dtypes import INT64
from tensmith.core.symbolic import maximum
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.table import (
    Subgraph,
    Value,
    imports,
    tensors_in,
)
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.random import inner_keys


def received(inner: Builder, g: Builder, values: Sequence[Value]) -> list[Value]:
    return [
        [inner.receive(g, y) for y in x] if isinstance(x, list) else x and inner.receive(g, x)
        for x in values
    ]


def only_tensors(values: Sequence[Any]) -> Sequence[Node]:
    if not all(isinstance(x, Node) for x in values):
        raise Unsupported("the data decides the length of a sequence")
    return values


def known_flag(g: Builder, flag: Node) -> bool | None:
    is_known = flag in g.known and g.is_settled(g.known[flag])
    return bool(g.known[flag].item()) if is_known else None


@imports("If", is_exact=True)
def _if(g: Builder, flag: Node, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    """A native branch cannot compute sizes. Then one side is taken for good, or both run."""
    if known_flag(g, flag) is None and not g.is_of_sizes(flag):
        with suppress(Unsupported), g.trial():
            return _branch(g, flag, then_branch, else_branch)
    branch = None
    with suppress(Unsupported):
        branch = None if g.is_of_floats(flag) else then_branch if g.item(flag) else else_branch
    if branch:
        return tuple(branch.inline(g, (), branch.captured))
    sides = (only_tensors(x.inline(g, (), x.captured)) for x in (then_branch, else_branch))
    return tuple(_either(g, g.scalar(flag), a, b) for a, b in zip(*sides, strict=True))


def _either(g: Builder, flag: Node, a: Node, b: Node) -> Node:
    if a.rank != b.rank:
        raise Unsupported("the data decides between results of different ranks")
    shape = [
        m if m == n else g.count(g.apply("select", flag, m, g.literal(n, INT64)), maximum(m, n))
        for m, n in zip(a.shape, b.shape, strict=True)
    ]

    def resized(x: Node) -> Node:
        x = g.pad(x, [(0, maximum(n - own, 0)) for own, n in zip(x.shape, shape, strict=True)])
        for axis, n in enumerate(shape):
            x = g.slice(x, axis, 0, n)
        return x

    return g.apply("select", flag, resized(a), resized(b))


def _branch(g: Builder, flag: Node, *branches: Subgraph) -> tuple[Node, ...]:
    captured, inners, results = [x.captured for x in branches], [g.inner(), g.inner()], []
    for number, (inner, branch) in enumerate(zip(inners, branches, strict=True)):
        own = [received(inner, g, values) for values in captured][number]
        results.append(only_tensors(branch.inline(inner, (), own)))
    if [x.type for x in results[0]] != [x.type for x in results[1]]:
        raise Unsupported("its branches give different shapes")
    key = inner_keys(g.random, [inner.random for inner in inners])
    graphs = tuple(inner.finish(outputs) for inner, outputs in zip(inners, results, strict=True))
    passed = g.passed(tensors_in([*captured[0], *captured[1]]))
    return tuple(g.results(ops.Branch(graphs), g.scalar(flag), *passed, *key))
