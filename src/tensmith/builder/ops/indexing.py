"""Scatters, grouped gathers, and operations that sort elements into classes."""

import itertools
from typing import Any

import numpy as np

from tensmith.builder.checks import axis_of, integer, real
from tensmith.builder.graphs import Tensor, read, recorder
from tensmith.builder.operation import operation
from tensmith.builder.ops.operands import alike, narrowed, positions, widened
from tensmith.builder.ops.shapes import gather, within
from tensmith.builder.replication import rows_of, stack
from tensmith.core.dtypes import BOOL, FLOAT64, INT64, UINT32
from tensmith.core.functions import identity
from tensmith.core.shapes import replaced
from tensmith.graph import ops
from tensmith.graph.ir import Node, require

__all__ = ["groupedgather", "histogram", "onehot", "scatter", "scatter_reduce", "tied_gather"]

_REDUCTIONS = {"sum": "add", "min": "minimum", "max": "maximum", "mul": "multiply", "none": None}

tied_gather = gather


@operation
def groupedgather(
    t: Tensor,
    indices: Any,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """With several groups, the first axis of both counts them, and each has its own gather."""
    if integer(group_size, "group_size", 1) == 1:
        return gather(t, indices, axis, zero_OOR=zero_OOR)
    g, x, index = recorder(), read(t), positions(indices)
    axis = axis_of(axis, x.rank)
    require(axis > 0, "axis 0 counts the groups")
    require(x.shape[:1] == index.shape[:1] == (group_size,), "both need a row for each group")
    pairs = zip(rows_of(g, x, 0), rows_of(g, index, 0), strict=True)
    parts = (gather(Tensor(a), Tensor(b), axis - 1, zero_OOR=zero_OOR) for a, b in pairs)
    return Tensor(stack(g, list(map(read, parts)), 0))


def _scattered(function: str | None, table: Node, values: Node, indices: Any, axis: int) -> Node:
    g, index = recorder(), positions(indices)
    require(table.rank == values.rank >= index.rank, "the operands must have one rank")
    shapes = (replaced(x.shape, axis, 0) for x in (values, table))
    require(all(map(int.__le__, *shapes)), "the values do not fit in the tensor")
    if index.rank == 1 < values.rank:
        index = g.reshape(index, (*index.shape, *(1,) * (values.rank - 1 - axis)))
    extent = integer(table.shape[axis], "the extent")
    index = g.broadcast(within(index, -extent, extent - 1), values.shape)
    return g.add(ops.Scatter(function, True), table, values, *g.indices_along(index, axis))


@operation
def scatter(
    t: Tensor,
    indices: Any,
    values: Any,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """As ONNX's ScatterElements. Of two writes to one place, the later wins."""
    table, updates = alike(t, values)
    return Tensor(_scattered(None, table, updates, indices, axis_of(axis, table.rank)))


@operation
def scatter_reduce(
    data: Tensor,
    indices: Any,
    reduction: str,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Without initial values, a place that nothing is written to is 0."""
    require(reduction in _REDUCTIONS, f"the reduction must be one of {', '.join(_REDUCTIONS)}")
    g, function, axis = recorder(), _REDUCTIONS[reduction], axis_of(axis, read(data).rank)
    if initial_values is not None:
        values, table = widened(data, initial_values)
        require(
            axis_size in (None, *table.shape[axis:][:1]), "axis_size is not the initial values'"
        )
        return narrowed(_scattered(function, table, values, indices, axis), data)
    (values,) = widened(data)
    shape = replaced(
        values.shape, axis, integer(axis_size, "axis_size, with no initial values,", 1)
    )
    start = g.full(shape, identity(function or "add", values.dtype), values.dtype)
    marks = g.full(shape, False, BOOL), g.full(values.shape, True, BOOL)
    is_written = _scattered(None, *marks, indices, axis)
    result = _scattered(function, start, values, indices, axis)
    return narrowed(g.apply("select", is_written, result, 0), data)


@operation
def onehot(t: Tensor, num_classes: Any, values: Tensor, axis: int) -> Tensor:
    """`values` has what is off and what is on. An index out of range turns nothing on."""
    if isinstance(num_classes, Tensor):
        require(num_classes._is_constant and num_classes.nelms == 1, "num_classes must be constant")
        num_classes = np.asarray(num_classes._data).item()
    g, count, index = recorder(), integer(num_classes, "num_classes", 1), positions(t)
    require(read(values).shape == (2,), "values must have two elements")
    off, on = rows_of(g, read(values), 0)
    label = g.term(g.reshape(index, (*index.shape, 1)))
    is_on = (label < 0).pick(label + count, label).equals(g.term(g.iota(count)))
    result = g.apply("select", is_on.value, on, off)
    return Tensor(g.move_axis(result, -1, axis_of(axis, result.rank)))


@operation
def histogram(t: Tensor, levels: Any, absolute_of_input: bool) -> Tensor:
    """How many elements are below the first level, from there to below the next, and so on."""
    g, (x,), edges = recorder(), widened(t), [real(level, "a level") for level in levels]
    require(all(a < b for a, b in itertools.pairwise(edges)), "the levels must rise")
    x = g.reshape(g.apply("abs", x) if absolute_of_input else x, (x.type.size, 1))
    limits = np.array(edges, x.dtype if x.dtype.kind == "f" else FLOAT64)
    has_passed = g.apply("less_equal", g.constant(limits), g.cast(x, limits.dtype))
    passed = g.flat(g.reduce("add", g.cast(has_passed, INT64), [0]))
    counts = g.apply("subtract", g.pad(passed, [(1, 0)], t.nelms), g.pad(passed, [(0, 1)]))
    return Tensor(g.cast(counts, UINT32))
