"""Nodes, graphs, and what an operator has to define."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tensmith.core.dtypes import Array, DType
from tensmith.core.origin import Origin
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Condition, Dimension, Expr, Size, Symbol, product

# Gives the value that a size has in the call being interpreted.
Resolve: TypeAlias = Callable[[Size], int]


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def size(self) -> Size:
        return product(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class IllTyped(Exception):
    """An operator does not take these operands. The text is the rule that they break."""


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise IllTyped(rule)


class Op(ABC):
    """An operator and its attributes. Equal operators compute the same from the same operands."""

    @abstractmethod
    def infer(self, *operands: TensorType) -> TensorType:
        """The type of the result. Raises `IllTyped`."""

    @abstractmethod
    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        """The operator's meaning, in NumPy."""

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        """How many arithmetic operations the meaning has; a multiply-add is two."""
        return 0


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An application of an operator, and the value that it gives."""

    op: Op
    operands: tuple[Node, ...]
    type: TensorType
    origins: tuple[Origin, ...] = ()
    # These must be computed no later than this node, though it does not read them.
    after: tuple[Node, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def flops(self) -> Size:
        return self.op.flops(self.type, *(x.type for x in self.operands))

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def symbols(self) -> set[Symbol]:
        """Those in its shape and in its operator's attributes."""
        return set(_symbols_in((self.shape, *vars(self.op).values())))

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.type}>"


def _symbols_in(value: object) -> Iterator[Symbol]:
    if isinstance(value, Expr):
        yield from value.symbols
    elif isinstance(value, tuple):
        for item in value:
            yield from _symbols_in(item)


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # each comes after its operands and its `after`
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    dimensions: tuple[Dimension, ...] = ()  # each is the extent of some axis of an input
    conditions: tuple[Condition, ...] = ()  # that the dimensions and any computed sizes must meet

    def users(self) -> defaultdict[Node, list[Node]]:
        """For each node, the nodes that read it, once for each time that they do."""
        users = defaultdict(list)
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        return users

    def ordered_nodes(self) -> set[Node]:
        """The nodes at either end of an ordering edge."""
        return {end for node in self.nodes if node.after for end in (node, *node.after)}
