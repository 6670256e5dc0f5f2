"""The table of rules.

A rule gets a node's operands by position, with None for one that is left out, and its attributes by
name, defaults included. So an attribute that a rule does not know is refused, and one that became
an operand in a later opset is a single parameter. Several results are a tuple.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph.ir import Node

Value: TypeAlias = Node | list[Node] | None  # a tensor, a sequence, or an empty optional
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    build: Callable[..., Any]
    is_exact: bool  # Its operands keep their types. Otherwise float16 is widened, and so on.


@dataclass(frozen=True)
class Subgraph:
    """A graph that is an attribute."""

    inline: Callable[
        [Builder, Sequence[Value], Sequence[Value]], list[Value]
    ]  # arguments, captured
    captured: Sequence[Value]  # what it reads of the graphs around it
    arity: int


RULES: dict[str, Rule] = {}


def imports(*names: str, is_exact: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(function, is_exact)))
        return function

    return register


def tensors_in(values: Iterable[Value]) -> list[Node]:
    return [y for x in values for y in (x if isinstance(x, list) else [x]) if y is not None]


def filled(operands: Sequence[Any], count: int) -> list[Any]:
    """With None for the last ones that are left out."""
    return [*operands, *[None] * (count - len(operands))]


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise Unsupported(f"there is no axis {axis} among {rank}")
    return axis % rank


def choose(what: str, name: object, options: dict[Any, Any]) -> Any:
    if name not in options:
        raise Unsupported(f"its {what} cannot be {name!r}")
    return options[name]
