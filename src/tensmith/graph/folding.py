"""Applies operators to constant data, in a normal form that later passes can look into.

permute(widen(w))        ->   widen(permute(w))
permute(permute(w))      ->   w, where they cancel
"""

import operator
from dataclasses import dataclass

from tensmith.core.constants import Data, derive
from tensmith.core.dtypes import FLOAT32, NARROW_FLOATS, Array
from tensmith.core.shapes import inverse
from tensmith.graph import ops
from tensmith.graph.ir import Op, TensorType


@dataclass(frozen=True)
class _Evaluation:
    op: Op

    def __call__(self, *operands: Array) -> Array:
        return self.op.evaluate(operator.index, *operands)


def folded(op: Op, *operands: Data) -> Data:
    first = operands[0] if operands else None
    if first and (narrow := before_widening(first)):
        if op == ops.Cast(narrow.dtype):
            return narrow
        if isinstance(op, ops.View):
            return folded(ops.Cast(FLOAT32), folded(op, narrow))
    if first and isinstance(op, ops.Permute):
        undoing = _Evaluation(ops.Permute(tuple(inverse(op.axes))))
        if first.function == undoing:
            return first.operands[0]
    kind = op.infer(*(TensorType(x.dtype, x.shape) for x in operands))
    return derive(_Evaluation(op), kind.dtype, list(map(operator.index, kind.shape)), *operands)


def transposed(matrix: Data) -> Data:
    return folded(ops.Permute((1, 0)), matrix)


def before_widening(data: Data) -> Data | None:
    """The weights as they are stored, if these are the float32 of a narrower float."""
    is_cast = data.function == _Evaluation(ops.Cast(FLOAT32))
    return data.operands[0] if is_cast and data.operands[0].dtype in NARROW_FLOATS else None


def are_same(a: Data, b: Data) -> bool:
    """Whether they are known to be, with no look at their values."""
    if a is b or a.weights != b.weights or a.dtype != b.dtype:
        return a is b
    if not a.weights:
        return a.read().__array_interface__ == b.read().__array_interface__
    return (
        bool(a.operands) and a.function == b.function and all(map(are_same, a.operands, b.operands))
    )
