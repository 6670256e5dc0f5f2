"""The decorator that records an operation, and `in_sequence`, which orders operations."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tensmith.builder.checks import Arguments, Result, caller, error_at
from tensmith.builder.graphs import OPERATIONS, Graph, Tensor, current_graph, open_graphs
from tensmith.graph import ops
from tensmith.graph.ir import IllTyped, Node


@dataclass
class _Block:
    is_ordered: bool
    # For each graph, the nodes that finish all that has been recorded in the block.
    sinks: defaultdict[Graph, list[Node]] = field(default_factory=lambda: defaultdict(list))

    def note(self, graph: Graph, sinks: Sequence[Node]) -> None:
        if self.is_ordered and sinks:
            self.sinks[graph].clear()
        self.sinks[graph] += sinks


_open_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("blocks", default=())


@contextmanager
def in_sequence(mode: bool = True) -> Iterator[None]:
    """Operations in the block run in the order that they are written in.

    A nested block with `mode=False` is unordered inside, and is ordered as a whole.
    """
    outer, block = _open_blocks.get(), _Block(bool(mode))
    _open_blocks.set((*outer, block))
    try:
        yield
    finally:
        _open_blocks.set(outer)
        for graph, sinks in block.sinks.items() if outer else ():
            outer[-1].note(graph, sinks)


def operation(function: Callable[Arguments, Result], name: str = "") -> Callable[Arguments, Result]:
    """Records a call as one step of `in_sequence`, with one origin. A failure adds no nodes."""
    if name:
        function.__name__ = function.__qualname__ = name
    name = function.__name__

    @functools.wraps(function)
    def recording(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        graphs = open_graphs.get()
        if graphs and graphs[-1]._is_recording:  # It is part of another operation.
            return function(*args, **kwargs)
        try:
            with _step(current_graph(), name):
                return function(*args, **kwargs)
        except IllTyped as rule:
            specs = [str(x.spec) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            raise error_at(caller(f"{name}({', '.join(specs)})" if specs else name), rule) from None

    OPERATIONS[name] = recording
    return recording


@contextmanager
def _step(graph: Graph, name: str) -> Iterator[None]:
    g, blocks, start = graph._builder, _open_blocks.get(), len(graph._builder.nodes)
    module = "" if graph is graph.ir.main_graph else graph.name
    g.origins = (caller(f"ops.{name}", module),)
    before = (block.sinks[graph] for block in reversed(blocks) if block.is_ordered)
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
