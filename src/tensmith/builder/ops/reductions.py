"""Reductions, scans and sorting along axes."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

from tensmith.builder.checks import axes_of, axis_of, integer
from tensmith.builder.graphs import Tensor, recorder
from tensmith.builder.operation import operation
from tensmith.builder.ops.operands import narrowed, widened
from tensmith.core.dtypes import FLOAT32, INT32, INT64
from tensmith.graph import formulas, ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node, require

__all__ = [
    "argmax", "argmin", "cumsum", "l1", "l2", "lamb_square", "logsum", "logsumexp", "max", "mean",
    "median", "min", "prod", "softmax", "sum", "sumsquare", "topk",
]  # fmt: skip

Formula = Callable[[GraphBuilder, Node, Sequence[int]], Node]


def _without(x: Node, axes: Sequence[int], keeps: bool) -> Node:
    return recorder().reshape(x, [n for a, n in enumerate(x.shape) if keeps or a not in axes])


def _reduction(name: str, formula: Formula, floats: bool = False) -> Callable[..., Tensor]:
    def function(t: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        (x,) = widened(t, floats=floats)
        axes = axes_of(range(x.rank) if axis is None else axis, x.rank)
        return narrowed(_without(formula(recorder(), x, axes), axes, keepdims), t)

    return operation(function, name)


def _extreme(function: str) -> Formula:
    def formula(g: GraphBuilder, x: Node, axes: Sequence[int]) -> Node:
        require(all(x.shape[axis] for axis in axes), "an empty axis has no extreme")
        return g.reduce(function, x, axes)

    return formula


def _squares(g: GraphBuilder, x: Node, axes: Sequence[int]) -> Node:
    return g.reduce("add", g.apply("multiply", x, x), axes)


def _log_sum_exp(g: GraphBuilder, x: Node, axes: Sequence[int]) -> Node:
    peak = g.term(g.reduce("maximum", x, axes))
    shift = (peak.call("abs") < math.inf).pick(peak, 0)
    total = g.reduce("add", (g.term(x) - shift).call("exp").value, axes)
    return g.apply("add", g.apply("log", total), shift.value)


def _median(g: GraphBuilder, x: Node, axes: Sequence[int]) -> Node:
    """The lower of two in the middle."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    count = integer(math.prod(x.shape[axis] for axis in axes), "the number of elements", 1)
    rows = g.reshape(g.permute(x, [*kept, *axes]), (x.type.size // count, count))
    middle = g.add(ops.Order(False, 1), rows, g.full((rows.shape[0], 1), (count - 1) // 2, INT64))
    picked = g.take(rows, g.indices_along(middle, 1))
    return g.reshape(picked, [1 if axis in axes else n for axis, n in enumerate(x.shape)])


sum = _reduction("sum", lambda g, x, axes: g.reduce("add", x, axes))
prod = _reduction("prod", lambda g, x, axes: g.reduce("multiply", x, axes))
max, min = _reduction("max", _extreme("maximum")), _reduction("min", _extreme("minimum"))
mean = _reduction("mean", formulas.mean, floats=True)
sumsquare = _reduction("sumsquare", _squares)
l1 = _reduction("l1", lambda g, x, axes: g.reduce("add", g.apply("abs", x), axes))
l2 = _reduction("l2", lambda g, x, axes: g.apply("sqrt", _squares(g, x, axes)), floats=True)
logsumexp = _reduction("logsumexp", _log_sum_exp, floats=True)
logsum = _reduction("logsum", lambda g, x, axes: g.apply("log", g.reduce("add", x, axes)), True)
median = _reduction("median", _median)


@operation
def lamb_square(t: Tensor) -> Tensor:
    """The sum of all squares, in float32."""
    g, (x,) = recorder(), widened(t, floats=True)
    return Tensor(g.cast(g.reshape(_squares(g, x, range(x.rank)), ()), FLOAT32))


def _index_of(name: str, extreme: str) -> Callable[..., Tensor]:
    def function(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
        """The first index of the greatest element, or of the least, as int32."""
        g, (x,) = recorder(), widened(t)
        axis = axis_of(dim, x.rank)
        integer(x.shape[axis], "the extent of the axis", 1, 2**31)
        _, index = formulas.extreme(g, extreme, x, axis)
        return Tensor(g.cast(_without(index, [axis], keepdim), INT32))

    return operation(function, name)


argmax, argmin = _index_of("argmax", "maximum"), _index_of("argmin", "minimum")


@operation
def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    (x,) = widened(t)
    return narrowed(recorder().add(ops.Scan("add", axis_of(dim, x.rank)), x), t)


@operation
def softmax(t: Tensor, axis: int) -> Tensor:
    (x,) = widened(t, floats=True)
    return narrowed(formulas.softmax(recorder(), x, [axis_of(axis, x.rank)]), t)


@operation
def topk(
    t: Tensor, k: int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The elements, always sorted, and their indices as int32."""
    g, (x,) = recorder(), widened(t)
    axis = axis_of(axis, x.rank)
    rows = g.move_axis(x, axis, -1)
    count = integer(k, "k", 1, builtins.min(t.shape[axis], 2**31))
    indices = g.add(ops.Order(bool(largest), count), rows)
    values = g.take(rows, [*(g.positions(rows, a) for a in range(x.rank - 1)), indices])
    values, indices = (g.move_axis(y, -1, axis) for y in (values, indices))
    return narrowed(values, t), Tensor(g.cast(indices, INT32))
