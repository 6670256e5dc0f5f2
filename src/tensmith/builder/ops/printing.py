"""Printing from a program."""

from typing import Any

from tensmith.builder.checks import caller
from tensmith.builder.graphs import Tensor, current_graph, read, recorder
from tensmith.builder.operation import operation
from tensmith.builder.ops.operands import with_gradient
from tensmith.builder.records import PrintStream, TransferOp
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node

__all__ = ["print_tensor"]


@operation
def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    *formatting: Any,
    **more_formatting: Any,
) -> Tensor:
    """The session prints it after the run, on standard error, in NumPy's format."""
    x, ir, name = read(t), current_graph().ir, t.name if title is None else str(title)

    def show(g: GraphBuilder, value: Node, title: str) -> None:
        ir._streams.append(stream := PrintStream(ir._claim(title, "tensor"), t.spec, caller("")))
        g.add(TransferOp(stream), g.cast(value, x.dtype))

    def pull(g: GraphBuilder, dy: Node, *_: Node) -> list[Node]:
        show(g, dy, f"{name}_gradient")
        return [dy]

    if print_self:
        show(recorder(), x, name)
    return Tensor(with_gradient(x, [x], pull) if print_gradient else x).shaped_like(t)
