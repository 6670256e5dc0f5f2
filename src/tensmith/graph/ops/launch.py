"""A launch of a user's kernel, and its meaning in NumPy."""

import itertools
import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tensmith.core import atomics
from tensmith.core.dtypes import FLOAT32, INT32, INT64, Array, DType
from tensmith.core.symbolic import Size
from tensmith.errors import TensmithError
from tensmith.graph.ir import Node, Resolve, TensorType, require
from tensmith.graph.ops import tiles
from tensmith.graph.ops.control import FLAG, Control, Run

# A `triton.jit` function, with its arguments and its keywords.
TritonLaunch: TypeAlias = tuple[Any, list[Any], dict[str, Any]]


class UserKernel(Protocol):
    """One with its types and constants. `language/` makes them."""

    program: tiles.TileProgram

    def run(self, grid: Sequence[int], arrays: Sequence[Any], numbers: Sequence[int]) -> object: ...

    def in_triton(
        self, arrays: Sequence[Any], numbers: Sequence[int]
    ) -> AbstractContextManager[TritonLaunch]: ...


@dataclass(frozen=True, eq=False)
class Launch(Control):
    """The operands are the arrays, in row-major order. The results are those that it writes to."""

    kernel: UserKernel = field(repr=False)
    grid: tuple[Size, ...]
    numbers: tuple[Size, ...]  # a float is the bits of its float32
    types: tuple[TensorType, ...]  # of the operands

    @property
    def program(self) -> tiles.TileProgram:
        return self.kernel.program

    @property
    def results(self) -> list[TensorType]:
        return [self.types[number] for number in self.program.written]

    def infer(self, *operands: TensorType) -> TensorType:
        require(operands == self.types, "the operands must fit")
        return FLAG

    def run(self, resolve: Resolve, run: Run, *operands: Array) -> list[Array]:
        arrays = [np.array(x, order="C") for x in operands]
        numbers = list(map(resolve, self.numbers))
        memories = [KernelMemory(array.reshape(-1)) for array in arrays]
        interpret_tiles(self.program, list(map(resolve, self.grid)), memories, numbers)
        return [arrays[number] for number in self.program.written]


def decoded(number: int, dtype: DType) -> Array:
    return np.array(number, INT32).view(FLOAT32) if dtype == FLOAT32 else np.array(number, dtype)


class KernelMemory(NamedTuple):
    cells: Array  # from an array's first element to its last
    is_own: Array | None = None  # for each cell, if a view leaves some out


def interpret_tiles(
    program: tiles.TileProgram,
    grid: Sequence[int],
    memories: Sequence[KernelMemory],
    numbers: Sequence[int],
) -> None:
    with np.errstate(all="ignore"):
        for place in np.ndindex(*grid[::-1]):
            instance = _Instance(program, memories, place[::-1])
            given = *program.numbers, *program.grid, *program.place
            for node, value in zip(given, (*numbers, *grid, *instance.place), strict=True):
                instance.values[node] = decoded(value, node.dtype)
            instance.run(program.body)


class _Instance:
    def __init__(
        self, program: tiles.TileProgram, memories: Sequence[KernelMemory], place: tuple[int, ...]
    ) -> None:
        self.program, self.memories, self.place = program, memories, place
        self.values: dict[Node, Array] = {}

    def run(self, block: tiles.Block) -> bool:
        """Whether it has run to its end."""
        values = self.values
        for statement in block:
            match statement:
                case Node(op=tiles.Given()):
                    pass
                case Node(op, operands):
                    arrays = [values[x] for x in operands]
                    values[statement] = (
                        self._access(statement, *arrays)
                        if isinstance(op, tiles.Access)
                        else op.evaluate(operator.index, *arrays)
                    )
                case tiles.Exit(flag) if values[flag]:
                    return False
                case tiles.TileBranch(flag, merged, then, otherwise):
                    self.run(then if values[flag] else otherwise)
                    values |= {
                        x.variable: values[x.first if values[flag] else x.second] for x in merged
                    }
                case tiles.TileLoop(turn, limit, carried, body):
                    values |= {x.variable: values[x.first] for x in carried}
                    for number in range(int(values[limit])) if limit else itertools.count():
                        values[turn] = np.array(number, INT64)
                        if not self.run(body):
                            break
                        values |= {x.variable: values[x.second] for x in carried}
        return True

    def _access(self, node: Node, offsets: Array, mask: Array, *operands: Array) -> Array:
        assert isinstance(node.op, tiles.Access)
        (cells, is_own), chosen = self.memories[node.op.array], offsets[mask]
        strays = (chosen < 0) | (chosen >= len(cells))
        if is_own is not None:
            strays[~strays] = ~is_own[chosen[~strays]]
        if strays.any():
            offset = chosen[strays][0]
            extent = "in a gap of the view" if 0 <= offset < len(cells) else f"of {len(cells)}"
            raise TensmithError(
                f"{self.program.stray(node)}: at offset {offset} {extent}, in program {self.place}"
            )
        values = operands[0]
        if isinstance(node.op, tiles.TileAtomic):
            old = np.zeros(values.shape, values.dtype)
            old[mask] = _update(node.op.function, cells, chosen, [x[mask] for x in operands])
            return old
        if isinstance(node.op, tiles.TileStore):
            cells[chosen] = values[mask]
            return values
        result = np.array(values)
        result[mask] = cells[chosen]
        return result


def _update(function: str, cells: Array, offsets: Array, operands: Sequence[Array]) -> Array:
    """Gives the old values. It goes one by one, as an offset may come more than once."""
    old = np.empty(len(offsets), cells.dtype)
    for number, offset in enumerate(offsets):
        old[number] = cells[offset]
        cells[offset] = atomics.updated(function, old[number], *(x[number] for x in operands))
    return old
