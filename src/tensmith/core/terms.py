"""Lets a formula be written with Python's operators, for a builder of either IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensmith.core.dtypes import DType, Number
from tensmith.core.symbolic import Expr

Operand: TypeAlias = "Term | Number | Expr"


def _operator(function: str, swapped: bool = False) -> Callable[[Term, Operand], Term]:
    def method(self: Term, other: Operand) -> Term:
        return self.apply(function, *((other, self) if swapped else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """Wraps a node or a register. There is no promotion: a number takes the term's type."""

    value: Any
    compute: Callable[..., Any]  # a function of `core.functions` by name, on values and numbers
    convert: Callable[[Any, DType], Any]

    @property
    def dtype(self) -> DType:
        dtype: DType = self.value.dtype
        return dtype

    def like(self, value: Any) -> Term:
        return Term(value, self.compute, self.convert)

    def apply(self, function: str, *operands: Operand) -> Term:
        values = (x.value if isinstance(x, Term) else x for x in operands)
        return self.like(self.compute(function, *values))

    def call(self, function: str, *others: Operand) -> Term:
        return self.apply(function, self, *others)

    def to(self, dtype: DType) -> Term:
        return self.like(self.convert(self.value, dtype))

    def pick(self, then: Operand, otherwise: Operand) -> Term:
        """`select`, with this term as the condition. At least one operand must be a term."""
        return self.call("select", then, otherwise)

    def polynomial(self, coefficients: Sequence[float]) -> Term:
        """Horner's rule, with the coefficients from the constant term up."""
        result = self.call("fma", coefficients[-1], coefficients[-2])
        for coefficient in coefficients[-3::-1]:
            result = result.call("fma", self, coefficient)
        return result

    def __neg__(self) -> Term:
        return self.call("negate")

    def __abs__(self) -> Term:
        return self.call("abs")

    def __invert__(self) -> Term:
        return self.call("not")

    def __bool__(self) -> bool:
        raise TypeError("the truth of a term is not known before run time")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    equals, differs = _operator("equal"), _operator("not_equal")
