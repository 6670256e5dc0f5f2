"""Sequences and optionals, which exist only while a graph is built."""

from collections.abc import Callable
from typing import Any

from tensmith.core.dtypes import BOOL, INT64
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.shapes import concat, cut, squeeze, unsqueeze
from tensmith.frontends.onnx.operators.table import (
    Subgraph,
    Value,
    axis_in,
    imports,
)
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph.ir import Node

MOST_UNROLLED = 1024


def unstacked(g: Builder, x: Node, axis: int) -> list[Node]:
    return [squeeze(g, y, [axis]) for y in _pieces(g, x, axis, 1)]


def _pieces(g: Builder, x: Node, axis: int, length: int) -> list[Node]:
    extent = g.item(g.literal(x.shape[axis], INT64))
    if length < 1 or extent > length * MOST_UNROLLED:
        raise Unsupported(f"a sequence has {MOST_UNROLLED} tensors at the most")
    return cut(g, x, axis, [min(length, extent - start) for start in range(0, extent, length)])


@imports("SplitToSequence", is_exact=True)
def _split(
    g: Builder, x: Node, split: Node | None = None, *, axis: int, keepdims: int
) -> list[Node]:
    axis = axis_in(x.rank, axis)
    if split is None:
        return _pieces(g, x, axis, 1) if keepdims else unstacked(g, x, axis)
    return cut(g, x, axis, g.sizes(split)) if split.rank else _pieces(g, x, axis, g.item(split))


@imports("ConcatFromSequence", is_exact=True)
def _join(g: Builder, each: list[Node], axis: int, new_axis: int) -> Node:
    return concat(g, *(unsqueeze(g, x, [axis]) if new_axis else x for x in each), axis=axis)


@imports("SequenceInsert", is_exact=True)
def _insert(g: Builder, each: list[Node], x: Node, position: Node | None = None) -> list[Node]:
    place = len(each) if position is None else g.item(position)
    if abs(place) > len(each):
        raise Unsupported("its position is out of range")
    return [*each[:place], x, *each[place:]]


@imports("SequenceErase", is_exact=True)
def _erase(g: Builder, each: list[Node], position: Node | None = None) -> list[Node]:
    rest = list(each)
    del rest[-1 if position is None else g.item(position)]
    return rest


@imports("SequenceMap", is_exact=True)
def _map(g: Builder, *operands: Any, body: Subgraph) -> tuple[Any, ...]:
    count = len(g.wanted)  # The body's nodes will change that.
    calls = (
        [x[n] if isinstance(x, list) else x for x in operands] for n in range(len(operands[0]))
    )
    results = [body.inline(g, given, body.captured) for given in calls]
    return tuple([x[n] for x in results] for n in range(count))


_PLAIN: dict[str, Callable[..., Value]] = {
    "Identity": lambda g, x=None: x,
    "Optional": lambda g, x=None, type=None: x,
    "OptionalGetElement": lambda g, x: x,
    "OptionalHasElement": lambda g, x=None: g.literal(x is not None, BOOL),
    "SequenceEmpty": lambda g, dtype=None: [],
    "SequenceConstruct": lambda g, *each: list(each),
    "SequenceAt": lambda g, each, position: each[g.item(position)],
    "SequenceLength": lambda g, each: g.literal(len(each), INT64),
}
for _name, _rule in _PLAIN.items():
    imports(_name, is_exact=True)(_rule)
