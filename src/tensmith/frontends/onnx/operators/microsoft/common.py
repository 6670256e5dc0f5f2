"""What the rules of this domain share."""

from collections.abc import Callable
from typing import Any

from tensmith.core.dtypes import FLOATS
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.table import Function, imports
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph.ir import Node

Operand = Node | None


def contrib(
    name: str, is_exact: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return imports(f"com.microsoft.{name}", is_exact=is_exact)


def typed_by(name: str, position: int) -> Callable[[Function], Function]:
    """As `contrib`, where the first operand is no float: another tells the type of the results."""

    def register(rule: Function) -> Function:
        def build(g: Builder, *operands: Any, **settings: Any) -> tuple[Node, ...]:
            made = rule(g, *(x and g.widened(x) for x in operands), **settings)
            results, dtype = made if isinstance(made, tuple) else (made,), operands[position].dtype
            return tuple(g.narrowed(x, dtype) if x.dtype in FLOATS else x for x in results)

        contrib(name, is_exact=True)(build)
        return rule

    return register


def plus(g: Builder, x: Node, *others: Operand) -> Node:
    for other in filter(None, others):
        x = g.apply("add", x, other)
    return x


def refuse(**given: object) -> None:
    if names := [name for name, value in given.items() if value]:
        raise Unsupported(f"its {names[0]} is not supported")
