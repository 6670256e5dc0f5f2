"""Translates PyTorch's symbolic sizes, and the assumptions that it made about them."""

import copy
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from tensmith.core.shapes import LARGEST_EXTENT, Shape
from tensmith.core.symbolic import (
    Condition,
    Dimension,
    Size,
    Symbol,
    at_most,
    ceil_divide,
    evaluate,
    maximum,
    minimum,
    product,
    total,
)
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.problems import Unsupported


@dataclass(frozen=True)
class Range:
    """Of an axis whose extent is `factor * root + offset`, for a root that others may share."""

    name: str
    low: int
    high: int
    root: str | None = None
    factor: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Guard:
    """Something that held when the model was traced, and on which its graph may depend."""

    condition: Condition
    is_threshold: bool  # It only tells small sizes from others.


class Sizes:
    def __init__(self, inputs: Sequence[Tensor], ranges: Mapping[tuple[int, int], Range]) -> None:
        """`ranges` has an entry for each input's number and axis whose traced extent varies."""
        self.dimensions: list[Dimension] = []
        self.guards: list[Guard] = []
        self.declared: list[Size] = []  # Each is negative at sizes that the user has left out.
        self.has_computed = False  # Some sizes come from the data, or from constants.
        self._symbols: dict[Any, Size] = {}
        self._roots: dict[str | None, Size] = {}
        self._extents: dict[tuple[int, int], Size] = {}
        symbolic = {place: inputs[place[0]].shape[place[1]] for place in ranges}
        expressions = {place: internals.expression_of(x) for place, x in symbolic.items()}
        for place in sorted(ranges, key=lambda p: (not expressions[p].is_Symbol, ranges[p].factor)):
            self._bind(place, expressions[place], ranges[place], internals.hint_of(symbolic[place]))
        self.input_shapes: list[Shape] = [
            tuple(
                self._extents[n, axis] if (n, axis) in self._extents else self.size(extent)
                for axis, extent in enumerate(tensor.shape)
            )
            for n, tensor in enumerate(inputs)
        ]
        self._traced = [(symbolic[place], expressions[place]) for place in ranges]
        self.note_guards()

    def note_guards(self) -> None:
        """Takes on all that the tracer has assumed so far."""
        for extent, _ in self._traced[:1]:
            for guard in internals.guards_beside(extent):
                self.assume(guard)
        # It keeps an equality by replacing a symbol, as when a pass takes `int` of a size.
        for extent, first in self._traced:
            self.assume(sympy.Eq(first, internals.expression_of(extent)))

    def size(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self.translate(internals.expression_of(size))

    def knows(self, value: object) -> bool:
        """Whether a traced number follows from the shapes of the inputs alone."""
        is_symbolic = isinstance(value, torch.SymInt | torch.SymBool)
        return is_symbolic and internals.expression_of(value).free_symbols <= self._symbols.keys()

    def own_copy(self) -> "Sizes":
        """For one import, which may add computed sizes. The guards stay shared."""
        twin = copy.copy(self)
        twin._symbols = dict(self._symbols)
        return twin

    def unknowns(self, expression: Any) -> list[Any]:
        """Its symbols that stand for no size yet, the oldest first."""
        found = expression.free_symbols - self._symbols.keys()
        return sorted(found, key=lambda symbol: (len(symbol.name), symbol.name))

    def define(self, symbol: Any, size: Size) -> None:
        self._symbols[symbol], self.has_computed = size, True

    def assume(self, fact: Any) -> None:
        if not fact.free_symbols <= self._symbols.keys():
            return  # It is about the data, and the graph itself checks it.
        names = {symbol: sympy.Symbol(str(self._symbols[symbol])) for symbol in fact.free_symbols}
        text = re.sub(r"\((\w+)\)", r"\1", str(fact.xreplace(names)))
        try:
            slack = self._slack(fact)
        except Unsupported:
            raise TensmithError(
                f"the model's graph holds only where {text}, which cannot be checked at run "
                "time: make those sizes static"
            ) from None
        if not at_most(0, slack):
            parts = sympy.preorder_traversal(fact)
            is_periodic = any("Mod" in type(x).__name__ and x.args[1].is_Integer for x in parts)
            is_threshold = not is_periodic and not isinstance(fact, sympy.Eq)
            condition = Condition(slack, f"the model was traced only for sizes where {text}")
            self.guards.append(Guard(condition, is_threshold))

    def refuse_one(self, reason: str) -> None:
        """No dimension may be 0 or 1."""
        slacks = (d.expr - 2 for d in self.dimensions if d.low <= 1)
        self.guards += [Guard(Condition(slack, reason), is_threshold=False) for slack in slacks]

    def conditions(self, distrusted: Iterable[Mapping[Symbol, int]]) -> list[Condition]:
        """What a call must meet.

        torch.export never traces a size of 1, so it records thresholds that rarely matter. One
        that the lowest sizes just miss is moved to admit them, and the build is then compared with
        eager there. `distrusted` lists the sizes at which that found a difference.
        """
        distrusted = list(distrusted)
        conditions = [self._leave_out(values) for values in distrusted]
        for guard in self.guards:
            slack = guard.condition.slack
            missed = [values for values in self.lowest() if evaluate(slack, values) == -1]
            if guard.is_threshold and missed and not any(values in distrusted for values in missed):
                slack = slack + 1
            conditions.append(Condition(slack, guard.condition.message))
        return [c for c in dict.fromkeys(conditions) if not at_most(0, c.slack)]

    def lowest(self) -> list[dict[Symbol, int]]:
        """The traced sizes, with some of the dimensions as low as they go without being 0."""
        return self._corners(self.dimensions, lambda d: max(d.low, 1))

    def emptiest(self) -> list[dict[Symbol, int]]:
        """The traced sizes, with some of the dimensions at 0."""
        return self._corners([d for d in self.dimensions if not d.low], lambda d: 0)

    def _corners(
        self, moved: Sequence[Dimension], low: Callable[[Dimension], int]
    ) -> list[dict[Symbol, int]]:
        count, usual = len(moved), dict[Symbol, int]((d, d.typical) for d in self.dimensions)
        every = 2**count - 1
        choices = range(1, every + 1) if count <= 3 else [*(2**n for n in range(count)), every]
        return [
            usual | {d: low(d) for n, d in enumerate(moved) if choice >> n & 1}
            for choice in choices
        ]

    def _leave_out(self, values: Mapping[Symbol, int]) -> Condition:
        lowered = [d for d in self.dimensions if values[d] <= max(d.low, 1)]
        where = " and ".join(f"{d.name} is {values[d]}" for d in lowered)
        slack = functools.reduce(maximum, (d.expr - values[d] - 1 for d in lowered))
        return Condition(slack, f"the model fails, or takes another path, where {where}")

    def _bind(self, place: tuple[int, int], expression: Any, bounds: Range, hint: int) -> None:
        """Makes an extent a dimension, if it brings in a new symbol: `s`, or `a*s + b`."""
        new = list(expression.free_symbols - self._symbols.keys())
        if not new:
            return
        offset = expression.subs(new[0], 0)
        factor = sympy.simplify((expression - offset) / new[0])
        if not (factor.is_Integer and factor > 0 and offset.is_Integer):
            raise TensmithError(f"no input has a size that sets those in {bounds.name}")
        if bounds.root and bounds.root in self._roots:
            extent = self._extents[place] = self._roots[bounds.root] * bounds.factor + bounds.offset
            self._symbols[new[0]] = (extent - int(offset)) // int(factor)
            return
        taken = {dimension.name for dimension in self.dimensions}
        name = f"{bounds.name}_{len(taken)}" if bounds.name in taken else bounds.name
        dimension = Dimension(name, bounds.low, bounds.high, hint)
        self.dimensions.append(dimension)
        self._extents[place] = dimension.expr
        self._roots[bounds.root] = (dimension.expr - bounds.offset) // bounds.factor
        self._symbols[new[0]] = (dimension.expr - int(offset)) // int(factor)
        self.declared.append(-((dimension.expr - bounds.offset) % bounds.factor))
        if factor != 1:
            message = f"{name} must be {offset} more than a multiple of {factor}"
            slack = -((dimension.expr - int(offset)) % int(factor))
            self.guards.append(Guard(Condition(slack, message), False))

    def translate(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression in self._symbols:
            return self._symbols[expression]
        if expression.is_Symbol:
            raise Unsupported("the result's shape depends on the data")
        match type(expression).__name__, expression.args:
            case "Add", terms:
                return total(map(self.translate, terms))
            case "Mul", factors if all(x.is_Integer or not x.is_Number for x in factors):
                return product(map(self.translate, factors))
            case "Pow" | "PowByNatural", (base, power) if power.is_Integer and power >= 0:
                return product([self.translate(base)] * int(power))
            case "Max" | "Min" as name, parts:
                pick = maximum if name == "Max" else minimum
                return functools.reduce(pick, map(self.translate, parts))
            case "FloorDiv" | "CleanDiv", (above, below):
                return self.translate(above) // self._divisor(below)
            case "Mod" | "PythonMod", (above, below):
                return self.translate(above) % self._divisor(below)
            case "FloorToInt" | "CeilToInt" | "TruncToInt" as name, (real,):
                above, below = self._fraction(real)
                return ceil_divide(above, below) if name == "CeilToInt" else above // below
        raise Unsupported(f"the size {expression} is not supported")

    def _divisor(self, expression: Any) -> Size:
        divisor = self.translate(expression)
        if at_most(divisor, 0):
            raise Unsupported(f"dividing a size by {expression} is not supported")
        return divisor

    def _fraction(self, real: Any) -> tuple[Size, Size]:
        """A float that is computed from sizes, as in resizing, if no rounding can touch it."""
        match type(real).__name__, real.args:
            case "ToFloat", (whole,):
                return self.translate(whole), 1
            case "IntTrueDiv", (above, below):
                return self.translate(above), self._divisor(below)
            case "Float", _:
                if float(real).as_integer_ratio()[1] > 1024:
                    raise Unsupported(f"a dynamic size times {float(real)} depends on rounding")
                return float(real).as_integer_ratio()
            case "Mul", factors:
                aboves, belows = zip(*map(self._fraction, factors), strict=True)
                return product(aboves), product(belows)
            case "Add", terms:
                parts = map(self._fraction, terms)
                return functools.reduce(
                    lambda x, y: (x[0] * y[1] + y[0] * x[1], x[1] * y[1]), parts
                )
            case "FloatTrueDiv", (left, right) if right.is_positive:
                (a, b), (c, d) = self._fraction(left), self._fraction(right)
                return a * d, b * c
        return self.translate(real), 1

    def _slack(self, fact: Any) -> Size:
        """A size that is negative exactly where the fact is false."""
        if fact in (sympy.true, sympy.false):
            return 0 if fact == sympy.true else -1
        if isinstance(fact, sympy.Not):
            return -1 - self._slack(fact.args[0])
        if isinstance(fact, sympy.And | sympy.Or):
            pick = minimum if isinstance(fact, sympy.And) else maximum
            return functools.reduce(pick, map(self._slack, fact.args))
        if not isinstance(fact, sympy.Rel):
            raise Unsupported
        (a, b), (c, d) = self._fraction(fact.lhs), self._fraction(fact.rhs)
        excess = a * d - c * b
        slacks: dict[str, Size] = {
            "==": minimum(excess, -excess),
            "!=": maximum(excess, -excess) - 1,
            ">=": excess,
            ">": excess - 1,
            "<=": -excess,
            "<": -excess - 1,
        }
        return slacks[fact.rel_op]


def bounded(high: Any) -> int:
    """An upper bound of PyTorch's, which may be infinite."""
    return int(high) if float(high) < LARGEST_EXTENT else LARGEST_EXTENT
