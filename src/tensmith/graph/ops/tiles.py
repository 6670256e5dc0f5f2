"""A user's kernel, as a program on tiles.

A tile is a node with a small, static shape, and the graph's own operators compute on it. This file
adds what a pure graph lacks: accesses to arrays, and statements that run in order.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from tensmith.core.dtypes import BOOL, INT32, INT64, Array, DType
from tensmith.core.origin import JIT, Origin
from tensmith.errors import CompilerBug
from tensmith.graph.ir import Node, Op, Resolve, TensorType, require
from tensmith.graph.ops.arithmetic import Checked
from tensmith.graph.ops.sources import Source


@dataclass(frozen=True, eq=False)
class Given(Source):
    """An argument, a place in the grid, or a variable of a loop or a branch."""

    type: TensorType

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        raise CompilerBug("a variable has no value until there is a launch")


@dataclass(frozen=True)
class TileRange(Source):
    start: int
    length: int

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(INT32, (self.length,))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return np.arange(self.start, self.start + self.length, dtype=INT32)


@dataclass(frozen=True)
class Access(Op):
    """The operands are offsets into an array, a mask and values, all of one shape.

    An offset outside the array, where the mask is true, makes the launch fail.
    """

    array: int

    def infer(self, *operands: TensorType) -> TensorType:
        offsets, mask, values = operands
        wanted = TensorType(INT64, values.shape), TensorType(BOOL, values.shape)
        require((offsets, mask) == wanted, "each value needs an offset and a bool")
        return values

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        raise CompilerBug("an access needs the arrays of a launch")


class TileLoad(Access):
    """The elements where the mask is true, and the values elsewhere."""


class TileStore(Access):
    """Writes the values where the mask is true."""


@dataclass(frozen=True)
class TileAtomic(Access):
    """Updates each element where the mask is true, and gives its old value. Elsewhere it gives 0.

    The function is one of `core.atomics`. "cas" has the expected values as a fourth operand.
    """

    function: str

    def infer(self, *operands: TensorType) -> TensorType:
        expected = operands[2:3] if self.function == "cas" else ()
        require(operands[3:] == expected, "only a swap has an expected value for each value")
        return super().infer(*operands[:3])


@dataclass(frozen=True, eq=False)
class TileChoice:
    """A variable takes the one value or the other, by the way that the program has come."""

    variable: Node
    first: Node  # before a loop's first iteration, or at the end of a branch's first block
    second: Node  # after each iteration, by a node of the loop's own; or after the second block


@dataclass(frozen=True, eq=False)
class TileLoop:
    turn: Node  # an int64, from 0
    limit: Node | None  # which is not negative. Without one, an `Exit` ends the loop.
    carried: tuple[TileChoice, ...]
    body: Block


@dataclass(frozen=True, eq=False)
class Exit:
    """Breaks out of the innermost loop if the flag is set. It precedes the iteration's own work."""

    flag: Node


@dataclass(frozen=True, eq=False)
class TileBranch:
    flag: Node
    merged: tuple[TileChoice, ...]
    then: Block
    otherwise: Block


Statement: TypeAlias = Node | TileLoop | Exit | TileBranch
Block: TypeAlias = tuple[Statement, ...]


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, TileLoop):
            yield from walk(statement.body)
        elif isinstance(statement, TileBranch):
            yield from walk(statement.then + statement.otherwise)


@dataclass(frozen=True)
class Parameter:
    """An array."""

    name: str
    dtype: DType


@dataclass(frozen=True, eq=False)
class TileProgram:
    """`body` runs once for each place in a grid of three axes, in any order."""

    origin: Origin
    arrays: tuple[Parameter, ...] = field(repr=False)
    numbers: tuple[Node, ...] = field(repr=False)  # the other arguments
    place: tuple[Node, ...] = field(repr=False)
    grid: tuple[Node, ...] = field(repr=False)
    body: Block = field(repr=False)

    @property
    def name(self) -> str:
        return self.origin.op.removeprefix(JIT)

    @property
    def identifier(self) -> str:
        """The name, as generated code can have it."""
        return re.sub(r"\W", "_", self.name, flags=re.ASCII)

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The numbers of the arrays that it stores into."""
        ops = (x.op for x in walk(self.body) if isinstance(x, Node))
        return tuple(sorted({op.array for op in ops if isinstance(op, TileStore | TileAtomic)}))

    @property
    def asserts(self) -> bool:
        return any(isinstance(x, Node) and isinstance(x.op, Checked) for x in walk(self.body))

    def stray(self, access: Node) -> str:
        """The message for an access that leaves its array."""
        assert isinstance(access.op, Access)
        verb = "reads" if isinstance(access.op, TileLoad) else "writes"
        array = self.arrays[access.op.array].name
        return f"{access.origins[0].exact_position}: {self.name} {verb} outside {array}"
