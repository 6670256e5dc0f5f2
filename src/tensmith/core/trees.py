"""How tensors nest in a model's arguments and results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

FORWARD = "forward"  # the entry point that calling a model itself runs

KeyPath: TypeAlias = tuple[str | int, ...]


def trace_name(entry: str, number: int) -> str:
    """An entry's further traces, for sizes that its first does not serve, are entries too."""
    return f"{entry}#{number}"


def entry_of(name: str) -> str:
    return name.partition("#")[0]


@dataclass(frozen=True)
class Tree:
    """Its tensors are numbered from left to right."""

    kind: Literal["tensor", "constant", "tuple", "list", "dict"]
    children: tuple["Tree", ...] = ()
    keys: tuple[str | int, ...] = ()  # of a dict, one for each child
    # Of a constant. A tensor argument that has one is optional: if a call leaves it out, it is
    # filled with this value, in the shape of the first input.
    value: bool | int | float | str | None = None

    @staticmethod
    def of_names(names: Sequence[str]) -> "Tree":
        return Tree("dict", (Tree("tensor"),) * len(names), tuple(names))

    def items(self) -> Iterator[tuple[str | int, "Tree"]]:
        return zip(self.keys or range(len(self.children)), self.children, strict=True)

    def tensors(self, path: KeyPath = ()) -> Iterator[tuple[KeyPath, "Tree"]]:
        """Each with the keys that lead to it."""
        if self.kind == "tensor":
            yield path, self
        for key, child in self.items():
            yield from child.tensors((*path, key))

    def nest(self, tensors: Iterator[Any]) -> Any:
        if self.kind == "tensor":
            return next(tensors)
        if self.kind == "constant":
            return self.value
        children = [child.nest(tensors) for child in self.children]
        if self.kind == "dict":
            return dict(zip(self.keys, children, strict=True))
        return tuple(children) if self.kind == "tuple" else children
