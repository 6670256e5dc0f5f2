"""Graphs that record operations, and the `with` blocks that say where and in what order."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from tensmith.builder.mistakes import Arguments, Result, caller, mistake, public
from tensmith.builder.records import Body
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import IllTyped, Node, require

if TYPE_CHECKING:
    from tensmith.builder.program import Ir
    from tensmith.builder.tensors import Tensor

_open_graphs: ContextVar[tuple[Graph, ...]] = ContextVar("graphs", default=())
_open_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("blocks", default=())


class Graph:
    """Operations go into the graph of the innermost `with` block."""

    def __init__(self, ir: Ir, name: str) -> None:
        self.ir, self.name = ir, name
        self._builder = GraphBuilder()
        self._inputs: list[Tensor] = []  # of the main graph, its variables
        self._outputs: list[Tensor] = []
        self._output_nodes: list[Node] = []
        self._by_reference: set[Tensor] = set()
        self._sealed: Body | None = None
        self._is_recording = False

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return () if self is self.ir.main_graph else tuple(self._inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs)

    def __enter__(self) -> Self:
        _open_graphs.set((*_open_graphs.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _open_graphs.set(_open_graphs.get()[:-1])

    def __repr__(self) -> str:
        return f"graph {self.name!r}"

    def _body(self) -> Body:
        """What has been recorded so far."""
        inputs = tuple(self._builder.inputs)
        lasts = enumerate(tensor._node for tensor in self._inputs)
        changed = {number: last for number, last in lasts if last is not inputs[number]}
        return Body(tuple(self._builder.nodes), inputs, tuple(self._output_nodes), changed)


def current_graph() -> Graph:
    """The graph to add to."""
    graphs = _open_graphs.get()
    require(bool(graphs), "no graph is open: do this inside `with ir.main_graph:`")
    require(graphs[-1]._sealed is None, f"{graphs[-1]} has been called, and so cannot change")
    return graphs[-1]


def recorder() -> GraphBuilder:
    return current_graph()._builder


@public
def gcg() -> Graph:
    """The current graph."""
    return current_graph()


@public
def gmg() -> Graph:
    """The main graph of the current graph's program."""
    return current_graph().ir.main_graph


@dataclass
class _Block:
    is_ordered: bool
    # For each graph, the nodes that finish all that has been recorded in the block.
    ends: defaultdict[Graph, list[Node]] = field(default_factory=lambda: defaultdict(list))

    def note(self, graph: Graph, ends: Sequence[Node]) -> None:
        if self.is_ordered and ends:
            self.ends[graph].clear()
        self.ends[graph] += ends


@contextmanager
def in_sequence(mode: bool = True) -> Iterator[None]:
    """Operations in the block run in the order that they are written in.

    A nested block with `mode=False` is free inside, and takes its turn as a whole.
    """
    outer, block = _open_blocks.get(), _Block(bool(mode))
    _open_blocks.set((*outer, block))
    try:
        yield
    finally:
        _open_blocks.set(outer)
        for graph, ends in block.ends.items() if outer else ():
            outer[-1].note(graph, ends)


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function one step of a sequence, with one origin. If it fails, it adds nothing."""
    name = function.__name__

    @functools.wraps(function)
    def recording(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        graphs = _open_graphs.get()
        if graphs and graphs[-1]._is_recording:  # It is part of another operation.
            return function(*args, **kwargs)
        try:
            with _step(current_graph(), name):
                return function(*args, **kwargs)
        except IllTyped as rule:
            specs = [str(x.spec) for x in (*args, *kwargs.values()) if hasattr(x, "_node")]  # type: ignore[attr-defined]
            raise mistake(caller(f"{name}({', '.join(specs)})" if specs else name), rule) from None

    return recording


@contextmanager
def _step(graph: Graph, name: str) -> Iterator[None]:
    g, blocks, start = graph._builder, _open_blocks.get(), len(graph._builder.nodes)
    module = "" if graph is graph.ir.main_graph else graph.name
    g.origins = (caller(f"ops.{name}", module),)
    before = (block.ends[graph] for block in reversed(blocks) if block.is_ordered)
    g.after = tuple(next(filter(None, before), ()))
    graph._is_recording = True
    try:
        yield
    except BaseException:
        del g.nodes[start:]
        raise
    finally:
        graph._is_recording = False
    added = [node for node in g.nodes[start:] if not isinstance(node.op, ops.Source)]
    used = {operand for node in added for operand in node.operands}
    for block in blocks[-1:]:
        block.note(graph, [node for node in added if node not in used])
