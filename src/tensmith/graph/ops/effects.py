"""Operators whose code does more than give a value."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.core.dtypes import INT64, Array
from tensmith.core.functions import FUNCTIONS
from tensmith.core.symbolic import ComputedSize
from tensmith.graph.ir import Op, Resolve, TensorType, require


@dataclass(frozen=True)
class BindSize(Op):
    """Gives a size the value of its operand, for the nodes after it. It is never dead code."""

    size: ComputedSize

    def infer(self, *operands: TensorType) -> TensorType:
        require(operands == (TensorType(INT64, ()),), "a size is one int64")
        return operands[0]

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return operands[0]


@dataclass(frozen=True)
class WriteRows(Op):
    """A scatter in place: `table.flat[offsets[n] :][: width] = rows[n]`, for each `n` in order.

    The operands are the table, the rows and the offsets, which are inside it. The table is an
    input, a copy or another such write, and all that reads it must come first.
    """

    function: str | None  # as for `Scatter`
    is_logged: bool  # for undoing, as a write into an input must be

    def infer(self, *operands: TensorType) -> TensorType:
        table, rows, offsets = operands
        require(rows.dtype == table.dtype and len(rows.shape) == 2, "the rows must be a matrix")
        require(offsets == TensorType(INT64, rows.shape[:1]), "each row needs an offset")
        return table

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        table, rows, offsets = operands
        result, places = table.flatten(), offsets[:, None] + np.arange(rows.shape[1])
        if self.function:
            combine: Any = FUNCTIONS[self.function].meaning
            combine.at(result, places, rows)
        else:
            result[places] = rows
        return result.reshape(table.shape)
