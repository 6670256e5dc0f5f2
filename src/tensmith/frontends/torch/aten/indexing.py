"""Reading and writing at positions that tensors give."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensmith.core import functions
from tensmith.core.dtypes import BOOL, FLOATS, INT64
from tensmith.core.shapes import inverse
from tensmith.frontends.torch.aten import masks
from tensmith.frontends.torch.aten.pointwise import floor_divide
from tensmith.frontends.torch.aten.table import Builder, Operand, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.compaction import coordinates, count_of
from tensmith.graph.ir import Node

_COMBINERS = {
    **dict.fromkeys(("add", "sum", "mean"), "add"),
    **dict.fromkeys(("multiply", "prod"), "multiply"),
    "amax": "maximum",
    "amin": "minimum",
}


@imports("embedding")
def _embedding(g: Builder, table: Node, index: Node, *_: Any) -> Node:
    return g.take(table, [index])


@imports("index_select")
def _index_select(g: Builder, x: Node, dim: int, index: Node) -> Node:
    return g.reshape(g.take_along(g.with_an_axis(x), axis_of(x, dim), g.flat(index)), g.shape)


def gather(g: Builder, x: Node, axis: int, index: Node) -> Node:
    return g.take(x, g.indices_along(index, axis))


@imports("gather")
def _gather(g: Builder, x: Node, dim: int, index: Node, *_: Any) -> Node:
    if index.type.size == 0:
        return g.full(g.shape, 0, g.dtype)
    x, index = g.with_an_axis(x), g.with_an_axis(index)
    return g.reshape(gather(g, x, axis_of(x, dim), index), g.shape)


def _lead_with(x: Node, indices: Sequence[Node | None]) -> tuple[list[int], list[Node], int]:
    """An order of axes with the indexed ones first, the indices, and where their shape belongs.

    That is in place of their axes if those are adjacent, and otherwise in front.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    order = [*given, *(axis for axis in range(x.rank) if axis not in given)]
    return order, list(given.values()), min(given) if max(given) - min(given) < len(given) else 0


def _without_masks(g: Builder, indices: Sequence[Node | None]) -> Sequence[Node | None]:
    """Beside other indices, a mask stands for the coordinates of what it picks."""
    if not any(map(masks.is_mask, indices)):
        return indices
    others = [x for x in indices if x is not None and not masks.is_mask(x)]
    count = next((x.shape[-1] for x in others if x.rank and x.shape[-1] != 1), None)
    result: list[Node | None] = []
    for index in indices:
        if index is None or not masks.is_mask(index):
            result.append(index)
            continue
        count = g.size_of(count_of(g, index), index.type.size) if count is None else count
        result += coordinates(g, masks.picked(g, index, count), index.shape)
    return result


def _moving(rank: int, count: int, to: int) -> list[int]:
    """The permutation that moves the first `count` axes to start at `to`."""
    return [*range(count, count + to), *range(count), *range(count + to, rank)]


@imports("index.Tensor", "_unsafe_index.Tensor")
def _index(g: Builder, x: Node, indices: Sequence[Node | None]) -> Node:
    if masked := masks.lone_mask(indices):
        return masks.index_by_mask(g, x, *masked)
    order, given, place = _lead_with(x, _without_masks(g, indices))
    taken = g.take(g.permute(x, order), given, wraps=True)
    count = taken.rank - x.rank + len(given)
    if any(map(masks.is_mask, indices)):
        g.bind(g.literal(taken.shape[count - 1], INT64), taken.shape[count - 1], place + count - 1)
    return g.permute(taken, _moving(taken.rank, count, place))


def scatter(
    g: Builder,
    function: str | None,
    table: Node,
    updates: Node,
    indices: Sequence[Node],
    wraps: bool = False,
) -> Node:
    indices = [g.cast(index, INT64) for index in indices]
    if table.dtype == BOOL and function:
        function = {"add": "maximum", "multiply": "minimum"}.get(function, function)
    shape = g.take(table, indices, wraps).shape
    updates = g.broadcast(g.cast(updates, table.dtype), shape)
    return g.add(ops.Scatter(function, wraps), table, updates, *indices)


@imports("index_put", "_unsafe_index_put")
def _index_put(
    g: Builder, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool
) -> Node:
    if masked := masks.lone_mask(indices):
        return _put_where(g, x, *masked, values, accumulate)
    order, chosen, place = _lead_with(x, _without_masks(g, indices))
    table = g.permute(x, order)
    shape = g.take(table, chosen, wraps=True).shape
    moved = _moving(len(shape), len(shape) - x.rank + len(chosen), place)
    values = g.reshape(values, values.shape[max(0, values.rank - len(shape)) :])
    updates = g.permute(g.broadcast(values, [shape[axis] for axis in moved]), inverse(moved))
    result = scatter(g, "add" if accumulate else None, table, updates, chosen, wraps=True)
    return g.permute(result, inverse(order))


def _put_where(g: Builder, x: Node, axis: int, mask: Node, values: Node, accumulate: bool) -> Node:
    """`x[mask] = values`."""
    trailing = x.rank - axis - mask.rank
    rank = axis + 1 + trailing
    values = g.reshape(values, ((1,) * rank + values.shape)[values.rank :])
    if (count := values.shape[axis]) != 1:
        table, places = masks.merged_first(g, x, axis, mask), masks.picked(g, mask, count)
        how, rows = "add" if accumulate else None, g.move_axis(values, axis, 0)
        return g.reshape(g.move_axis(scatter(g, how, table, rows, [places]), 0, axis), x.shape)
    spread = (*values.shape[:axis], *(1,) * mask.rank, *values.shape[axis + 1 :])
    new = g.operand(g.reshape(values, spread))
    if accumulate:
        new = g.apply("or" if x.dtype == BOOL else "add", x, new)
    return g.apply("select", g.reshape(g.cast(mask, BOOL), (*mask.shape, *(1,) * trailing)), new, x)


def _combine(
    g: Builder, how: str | None, x: Node, updates: Node, indices: Sequence[Node], keeps_old: bool
) -> Node:
    """Writes, or reduces, into `x`. A place that no index names always keeps its value."""
    function = _COMBINERS[how] if how else None
    if function and not keeps_old:
        start = g.literal(functions.identity(function, x.dtype), x.dtype)
        x = scatter(g, None, x, start, indices)
    result = scatter(g, function, x, updates, indices)
    if how != "mean":
        return result
    counts = scatter(g, "add", g.full(x.shape, int(keeps_old), x.dtype), g.operand(1), indices)
    sums, divisor = g.term(result), g.term(counts).call("maximum", 1)
    mean: Node = (sums / divisor if x.dtype in FLOATS else floor_divide(g, sums, divisor)).value
    return mean


@imports("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
@imports("scatter_reduce.two")
def _scatter(
    g: Builder,
    x: Node,
    dim: int,
    index: Node,
    source: Operand,
    how: str | None = None,
    keeps_old: bool = True,
) -> Node:
    if index.type.size == 0:
        return x
    index, updates = g.with_an_axis(index), g.operand(source)
    for axis, extent in enumerate(index.shape if updates.rank else ()):
        updates = g.slice(updates, axis, 0, extent)
    indices = g.indices_along(index, axis_of(x, dim))
    return g.reshape(_combine(g, how, g.with_an_axis(x), updates, indices, keeps_old), g.shape)


imports("scatter_add")(partial(_scatter, how="add"))


@imports("index_reduce")
def _index_reduce(
    g: Builder, x: Node, dim: int, index: Node, source: Node, how: str | None, keeps_old: bool
) -> Node:
    axis = axis_of(x, dim)
    table, updates = (g.move_axis(g.with_an_axis(y), axis, 0) for y in (x, source))
    result = _combine(g, how, table, updates, [g.flat(index)], keeps_old)
    return g.reshape(g.move_axis(result, 0, axis), g.shape)


imports("index_copy")(partial(_index_reduce, how=None, keeps_old=True))


@imports("index_add")
def _index_add(g: Builder, x: Node, dim: int, index: Node, source: Node, alpha: Any) -> Node:
    scaled = g.apply("and" if x.dtype == BOOL else "multiply", source, alpha)
    return _index_reduce(g, x, dim, index, scaled, "add", True)


@imports("take")
def _take(g: Builder, x: Node, index: Node) -> Node:
    return g.take(g.flat(x), [index], wraps=True)


@imports("put")
def _put(g: Builder, x: Node, index: Node, source: Node, accumulate: bool) -> Node:
    table, updates, places = (g.flat(y) for y in (x, source, index))
    result = scatter(g, "add" if accumulate else None, table, updates, [places], wraps=True)
    return g.reshape(result, g.shape)


@imports("masked_scatter")
def _masked_scatter(g: Builder, x: Node, mask: Node, source: Node) -> Node:
    picks = g.flat(g.broadcast(mask, g.shape))
    counts = g.term(g.add(ops.Scan("add", 0), g.cast(picks, INT64)))
    taken = g.take(g.flat(source), [g.term(picks).pick(counts - 1, 0).value])
    return g.apply("select", mask, g.reshape(taken, g.shape), x)


@imports("searchsorted.Tensor", "searchsorted.Scalar")
def _search(g: Builder, bounds: Node, x: Operand, narrow: bool, right: bool, *more: Any) -> Node:
    """A binary search of each row, with a step for each bit of its length."""
    side, sorter = more or (None, None)
    bounds, x = g.promoted(bounds, x)
    last = bounds.rank - 1
    bounds = gather(g, bounds, last, sorter) if sorter else bounds
    length, value = bounds.shape[-1], g.term(x)
    if not isinstance(length, int):
        raise Unsupported("the number of boundaries must not be dynamic")
    found = g.term(g.full(g.shape, 0, INT64))
    for bit in reversed(range(length.bit_length())):
        further = found + 2**bit
        place = (further.call("minimum", length) - 1).value
        bound = g.term(gather(g, bounds, last, place) if last else g.take(bounds, [place]))
        is_after = ~(bound > value if right or side == "right" else bound >= value)
        found = ((further <= length) & is_after).pick(further, found)
    return g.operand(found.value)


@imports("bucketize.Tensor")
def _bucketize(g: Builder, x: Node, bounds: Node, narrow: bool, right: bool) -> Node:
    return _search(g, bounds, x, narrow, right)
