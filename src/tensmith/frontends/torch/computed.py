"""Turns the integers that a model takes from its data into sizes.

torch.export gives each an unbacked symbol, and may later replace that by what it has assumed of it:
after `zeros(n.item()) + x`, the symbol is simply the length of `x`. Nothing in its graph then looks
at the data, so each such integer is compared here with the size that stands for it.
"""

import math
from collections.abc import Iterable
from typing import Any

import sympy
import torch

from tensmith.core.dtypes import INT64
from tensmith.core.symbolic import ComputedSize, Expr, Room, Size, bounds, minimum
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.problems import Unsupported
from tensmith.frontends.torch.sizes import Sizes
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.interpreter import constant_value
from tensmith.graph.ir import Node

_ASSUMED = "the data gives it another size than the rest of the model takes"


class ComputedSizes:
    def __init__(self, g: GraphBuilder, sizes: Sizes, folds: bool, binds: bool) -> None:
        """It `folds` integers that come from constants, and `binds` the others at run time."""
        self._g, self._sizes, self._folds, self._binds = g, sizes, folds, binds
        self._items: dict[Any, tuple[torch.SymInt, Node]] = {}  # by symbol, until one is a size
        self._unchecked: list[tuple[Any, Node]] = []
        self._count = 0

    def note_item(self, example: int | torch.SymInt, value: Node) -> Node | int:
        """Of `.item()`. It stays a value in the graph unless a shape needs it."""
        expression, constant = _expression(example), self._constant(value)
        if expression.is_Symbol and self._sizes.unknowns(expression):
            assert isinstance(example, torch.SymInt)
            if constant is None:
                self._items.setdefault(expression, (example, value))
            else:
                self._sizes.define(expression, constant)
        self._check(expression, value)
        return value if constant is None else constant

    def require(self, examples: Iterable[object]) -> None:
        """Makes sizes of the items that these traced integers are computed from."""
        for example in examples:
            if isinstance(example, torch.SymInt):
                self._bind_items(self._sizes.unknowns(_expression(example)))

    def bind(self, extent: int | torch.SymInt, count: Node, limit: Size | None) -> None:
        """Gives a traced extent the value of `count`, which is at most `limit`."""
        expression, count = _expression(extent), self._g.reshape(count, ())
        unknowns = self._sizes.unknowns(expression)
        if unknowns and (factor := expression.coeff(unknowns[-1])).is_Integer and factor:
            assert isinstance(extent, torch.SymInt)
            self._bind_items(unknowns[:-1])
            rest = self._sizes.translate(expression - factor * unknowns[-1])
            size = self.size_of(count, limit, internals.bounds_of(extent)[1])
            multiple = size - rest if factor > 0 else rest - size
            self._sizes.define(unknowns[-1], multiple // abs(int(factor)))
        else:
            self._bind_items(unknowns)
        self._check(expression, count)

    def _bind_items(self, symbols: Iterable[Any]) -> None:
        for symbol in (x for x in symbols if x in self._items):
            example, value = self._items[symbol]
            low, high = internals.bounds_of(example)
            item = self._g.term(value)
            # No size is negative, so an integer that may be is the difference of two.
            above = self.size_of(item.call("maximum", 0).value, self._ceiling(example), high)
            below = self.size_of((-item).call("maximum", 0).value, None, -low)
            self._sizes.define(symbol, above - below)
            self._check(symbol, value)

    def _ceiling(self, example: torch.SymInt) -> Size | None:
        """What `torch._check(n <= length)` has said."""
        known = (x for x in internals.upper_bounds_of(example) if not self._sizes.unknowns(x))
        return next(map(self._sizes.translate, known), None)

    def size_of(self, count: Node, limit: Size | None, promised: Any = math.inf) -> Size:
        """`promised` is PyTorch's upper bound, which may be infinite."""
        if promised <= 0 or (limit is not None and bounds(limit)[1] <= 0):
            return 0
        if isinstance(count.op, ops.Literal) and isinstance(count.op.value, Expr):
            return count.op.value
        if (constant := self._constant(count)) is not None:
            return constant
        if not self._binds:
            raise Unsupported("the result's shape depends on the data")
        g, name = self._g, f"count{self._count}"
        self._count += 1
        if promised <= Room.LARGEST:
            limit = int(promised) if limit is None else minimum(limit, int(promised))
        most = Room.LARGEST if limit is None else limit
        reason = f"the data gives it a size over {most}, the most that it may have"
        value = g.term(count)
        count = g.checked(count, (value >= 0).value, "the data gives it a negative size")
        count = g.checked(count, (value <= most).value, reason)
        size = ComputedSize(name, Room(f"room_for_{name}").expr if limit is None else limit)
        g.add(ops.BindSize(size), count)
        return size.expr

    def _constant(self, value: Node) -> int | None:
        array = constant_value(value) if self._folds else None
        return None if array is None else int(array)

    def _check(self, expression: Any, value: Node) -> None:
        """Compares a value with its traced expression, as soon as that is a size."""
        g, waiting = self._g, []
        for pair in (*self._unchecked, (expression, value)):
            if self._sizes.unknowns(pair[0]):
                waiting.append(pair)
            else:
                size = g.literal(self._sizes.translate(pair[0]), INT64)
                g.insist(g.apply("equal", pair[1], size), _ASSUMED)
        # Two items with one symbol were assumed to be equal.
        twin = next((x for other, x in waiting if other == expression and x is not value), None)
        if twin:
            g.insist(g.apply("equal", twin, value), _ASSUMED)
        self._unchecked = waiting


def _expression(example: int | torch.SymInt) -> Any:
    return sympy.Integer(example) if isinstance(example, int) else internals.expression_of(example)
