"""Operators that move elements without computing."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.core.dtypes import INT64, Array
from tensmith.core.functions import FUNCTIONS
from tensmith.core.shapes import broadcast_shapes, replaced
from tensmith.core.symbolic import Size, at_most, total
from tensmith.graph.ir import IllTyped, Op, Resolve, TensorType, require


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        outlines = {(x.dtype, replaced(x.shape, self.axis, 0)) for x in operands}
        require(len(outlines) == 1, "the parts may differ only along the joined axis")
        extent = total(x.shape[self.axis] for x in operands)
        return TensorType(operands[0].dtype, replaced(operands[0].shape, self.axis, extent))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class Interleave(Op):
    """A `Concat` of two columns along the last axis, whose kernel computes both at once."""

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        require(a == b and a.shape[-1:] == (1,), "it takes two like columns")
        return Concat(len(a.shape) - 1).infer(a, b)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return np.concatenate(operands, -1)


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds the first operand with the second, a scalar."""

    margins: tuple[tuple[Size, Size], ...]  # before and after, for each axis

    def infer(self, *operands: TensorType) -> TensorType:
        x, fill = operands
        require(fill == TensorType(x.dtype, ()), "the fill must be a scalar of the same type")
        require(len(self.margins) == len(x.shape), "each axis has its margins")
        negative = any(at_most(margin, -1) for pair in self.margins for margin in pair)
        require(not negative, "a margin cannot be negative")
        pairs = zip(x.shape, self.margins, strict=True)
        return TensorType(x.dtype, tuple(low + extent + high for extent, (low, high) in pairs))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, fill = operands
        margins = [(resolve(low), resolve(high)) for low, high in self.margins]
        return np.pad(x, margins, constant_values=fill)


@dataclass(frozen=True)
class Gather(Op):
    """`table[i, j, ...]`: the operands after the first broadcast, and index its leading axes.

    An index out of range makes the call fail.
    """

    wraps: bool  # whether a negative index counts from the end

    def infer(self, *operands: TensorType) -> TensorType:
        table, *indices = operands
        require(0 < len(indices) <= len(table.shape), "each index needs an axis")
        require(all(index.dtype == INT64 for index in indices), "indices must be int64")
        shape = broadcast_shapes(*(index.shape for index in indices))
        if shape is None:
            raise IllTyped("the indices do not broadcast")
        return TensorType(table.dtype, shape + table.shape[len(indices) :])

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        table, *indices = operands
        if not self.wraps and any((index < 0).any() for index in indices):
            raise IndexError("an index is negative")
        return np.asarray(table[tuple(indices)])


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of the first operand after `table[i, j, ...] = updates`, as `Gather` indexes.

    The operands are the table, the updates and the indices. With a function, each update is
    combined with what is there. Without, the last update of an element wins.
    """

    function: str | None
    wraps: bool

    def infer(self, *operands: TensorType) -> TensorType:
        table, updates, *indices = operands
        require(Gather(self.wraps).infer(table, *indices) == updates, "each place needs an update")
        return table

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        table, updates, *indices = operands
        Gather(self.wraps).evaluate(resolve, table, *indices)  # checks them
        result = np.array(table)
        if self.function:
            combine: Any = FUNCTIONS[self.function].meaning
            combine.at(result, tuple(indices), updates)
        else:
            result[tuple(indices)] = updates
        return result


@dataclass(frozen=True)
class Shuffle(Op):
    """0, 1, 2 and so on, after each place `n` in turn is swapped with place `picks[n] <= n`."""

    def infer(self, *operands: TensorType) -> TensorType:
        (picks,) = operands
        require(picks.dtype == INT64 and len(picks.shape) == 1, "the picks must be a row of int64")
        return picks

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        order = np.arange(len(operands[0]), dtype=INT64)
        for place, pick in enumerate(operands[0].tolist()):
            order[place], order[pick] = order[pick], place
        return order
