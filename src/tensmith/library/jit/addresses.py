"""Affine analysis of a tile's loads and stores: their addresses and masks along a row.

    offsets = start + arange(0, 1024);  load(x + offsets, mask=offsets < n)

Here element `column` is `x[start + column]`, for as long as `n - 1 - start - column` is not
negative and the array has not ended. That part of the row takes plain vector loads. From where
that slack is negative the mask stays false, and there is nothing to load.
"""

from collections.abc import Callable, Mapping

from tensmith.core.dtypes import INT32, INT64
from tensmith.core.shapes import Index, broadcast_index
from tensmith.core.symbolic import Size, Symbol, at_most, stride, substitute, symbols
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops import tiles
from tensmith.kernel.builder import KernelBuilder
from tensmith.kernel.ir import Register


class NotAffine(Exception):
    """A value does not step evenly along the row."""


class AffineAnalysis:
    """Integers and masks as affine functions of the column. Assumes no offset overflows."""

    def __init__(
        self,
        k: KernelBuilder,
        column: Symbol,
        read: Callable[[Node, Index], Register],
        shifted: Mapping[Node, tuple[Node, Register]],
    ) -> None:
        self.k, self.column, self._read, self._shifted = k, column, read, shifted
        self.slacks: list[Size] = []  # The formulas hold where none of these is negative.
        self.limits: list[Size] = []  # A mask is false where one of these is.
        self._known: dict[tuple[Node, Index], Size] = {}

    def value(self, node: Node, index: Index) -> Size:
        key = node, (index := broadcast_index(index, node.shape))
        if key not in self._known:
            self._known[key] = self._find(node, index)
        if stride(self._known[key], self.column) is None:
            raise NotAffine
        return self._known[key]

    def add_mask(self, mask: Node, index: Index) -> None:
        """Adds the bounds under which a mask is true to `limits`."""
        index = broadcast_index(index, mask.shape)
        match mask.op:
            case _ if not self._varies(index):
                self.limits.append(self._scalar(mask, index) - 1)
            case ops.View() as view:
                self.add_mask(mask.operands[0], view.locate(index, mask.operands[0].shape))
            case ops.Elementwise("and"):
                for operand in mask.operands:
                    self.add_mask(operand, index)
            case ops.Elementwise("less" | "less_equal" as function):
                low, high = (self._compared(x, index) for x in mask.operands)
                self.limits.append(high - low - (function == "less"))
            case _:
                raise NotAffine

    def _compared(self, node: Node, index: Index) -> Size:
        """A compared value, with the slacks that rule out wrap-around, as in a hash."""
        value, reach = self.value(node, index), 1 << 31 if node.dtype == INT32 else 1 << 61
        step = stride(value, self.column)
        if not isinstance(step, int) or abs(step) >= 1 << 31:
            raise NotAffine
        self.slacks += [x for x in (value + reach, reach - 1 - value) if not at_most(0, x)]
        return value

    def _scalar(self, node: Node, index: Index) -> Size:
        """A value that is the same in all columns, whatever computes it."""
        return self.k.to_offset(self._read(node, index))

    def _varies(self, index: Index) -> bool:
        return any(self.column in symbols(i) for i in index)

    def _find(self, node: Node, index: Index) -> Size:
        if node.dtype not in (INT32, INT64):
            raise NotAffine
        match node.op:
            case _ if not self._varies(index):
                return self._scalar(node, index)
            case tiles.TileRange(start):
                return start + index[0]
            case tiles.Given() if node in self._shifted:
                first, shift = self._shifted[node]
                return self.value(first, index) + self.k.to_offset(shift)
            case ops.View() as view:
                return self.value(node.operands[0], view.locate(index, node.operands[0].shape))
            case ops.Cast() if node.dtype == INT64:
                return self.value(node.operands[0], index)
            case ops.Elementwise(function):
                return self._combine(function, [self.value(x, index) for x in node.operands])
        raise NotAffine

    def _combine(self, function: str, operands: list[Size]) -> Size:
        match function, operands:
            case "add", [a, b]:
                return a + b
            case "subtract", [a, b]:
                return a - b
            case "multiply", [a, b]:
                return a * b
            case "negate", [a]:
                return -a
            case "remainder", [a, b]:  # as when columns wrap around, to need no mask
                self.slacks += [a, b - 1 - a]
                return a
        raise NotAffine


def at(formula: Size, column: Symbol, position: Size) -> Size:
    return substitute(formula, lambda symbol: position if symbol is column else symbol.expr)


def columns_within(k: KernelBuilder, slacks: list[Size], column: Symbol) -> Register:
    """How many columns there are before the first in which a slack is negative."""
    count = k.immediate(column.high + 1, INT64)
    for slack in dict.fromkeys(slacks):
        step, first = stride(slack, column), at(slack, column, 0)
        if isinstance(step, int) and step < 0:
            count = k.apply("at_most", count, k.from_index(first // -step + 1))
            continue
        for end in (first,) if isinstance(step, int) else (first, at(slack, column, column.high)):
            if not isinstance(end, int) or end < 0:
                count = k.apply("select", k.apply("less", k.from_index(end), 0), 0, count)
    return k.apply("at_least", count, 0)


def columns_in_use(k: KernelBuilder, mask: AffineAnalysis) -> Register:
    """How many columns there are before a mask is false for good."""
    column, length = mask.column, mask.column.high + 1
    falling = [x for x in mask.limits if at_most(stride(x, column) or 0, 0)]
    is_known = k.apply("equal", columns_within(k, mask.slacks, column), length)
    return k.apply("select", is_known, columns_within(k, falling, column), length)
