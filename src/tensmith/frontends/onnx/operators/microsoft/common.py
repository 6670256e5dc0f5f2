"""What the rules of this domain share."""

from collections.abc import Callable
from typing import Any

from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.table import imports
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph.ir import Node

Operand = Node | None


def contrib(
    name: str, is_exact: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return imports(f"com.microsoft.{name}", is_exact=is_exact)


def plus(g: Builder, x: Node, *others: Operand) -> Node:
    for other in filter(None, others):
        x = g.apply("add", x, other)
    return x


def refuse(**given: object) -> None:
    if names := [name for name, value in given.items() if value]:
        raise Unsupported(f"its {names[0]} is not supported")
