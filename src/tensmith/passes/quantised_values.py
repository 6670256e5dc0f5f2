"""A dequantised tensor taken apart, for the rules that lower it to integers."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tensmith.core import functions
from tensmith.core.dtypes import BYTES, INT8, INT32, Array
from tensmith.core.symbolic import Expr
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node

TO_INT8 = ops.Quantize(INT8, -128, 127)


class Scale(NamedTuple):
    """The scale and the zero point of a whole int8 tensor."""

    step: float
    zero: int

    def quantize(self, values: Array) -> Array:
        multiplier = np.asarray(1 / np.float32(self.step))
        return TO_INT8.evaluate(operator.index, values, multiplier, np.asarray(self.zero, INT32))


@dataclass(frozen=True)
class Quantised:
    """The operands of a `Dequantize`, which gives `(q - zero) * scale`."""

    q: Node
    scale: Node
    zero: Node

    @staticmethod
    def of(node: Node) -> "Quantised | None":
        return Quantised(*node.operands) if isinstance(node.op, ops.Dequantize) else None

    @property
    def is_bytes(self) -> bool:
        return self.q.dtype in BYTES

    @property
    def is_centred(self) -> bool:
        """Whether its zero point is known to be 0."""
        zero = known(self.zero)
        return zero is not None and not zero.any()

    @property
    def varying_axes(self) -> set[int]:
        """The axes along which the scale or the zero point may change."""
        rank = self.q.rank
        axes = (enumerate(x.shape, rank - x.rank) for x in (self.scale, self.zero))
        return {axis for extents in axes for axis, extent in extents if extent != 1}

    def holding(self, q: Node) -> Self:
        return replace(self, q=q)

    def build(self, g: GraphBuilder) -> Node:
        return g.add(ops.Dequantize(), self.q, self.scale, self.zero)


def known(node: Node) -> Array | None:
    """The value of a constant, in a shape that broadcasts to the node's."""
    match node.op:
        case ops.Constant(data):
            return data.read()
        case ops.Literal(value, dtype) if not isinstance(value, Expr):
            return np.asarray(value, dtype)
        case ops.Broadcast():
            return known(node.operands[0])
    return None


def combined(g: GraphBuilder, function: str, a: Node, b: Node) -> Node:
    """An elementwise function of two nodes, as a constant if both are."""
    first, second = known(a), known(b)
    if first is None or second is None:
        return g.apply(function, a, b)
    return g.constant(functions.apply(function, (first, second)))


def with_rank(g: GraphBuilder, x: Node, rank: int, axes: Sequence[int] | None = None) -> Node:
    """A scale or a zero point, brought to the rank of its tensor and then permuted."""
    value, order = known(x), range(rank) if axes is None else axes
    if value is None:
        return g.permute(g.reshape(x, (1,) * (rank - x.rank) + x.shape), order)
    return g.constant(value.reshape((1,) * (rank - value.ndim) + value.shape).transpose(order))


def scalar(g: GraphBuilder, x: Node) -> Node:
    """A tensor of one element, without its axes."""
    value = known(x)
    if value is None or not x.rank:
        return g.reshape(x, ())
    return g.literal(value.item(), x.dtype) if x.dtype == INT32 else g.constant(value.reshape(()))
