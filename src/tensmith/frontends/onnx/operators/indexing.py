"""Reading and writing at positions that tensors give."""

from typing import Any

from tensmith.core.dtypes import BOOL, FLOATS, INT64
from tensmith.core.symbolic import minimum, product
from tensmith.frontends.onnx.builder import Builder, Ints
from tensmith.frontends.onnx.operators.shapes import unsqueeze
from tensmith.frontends.onnx.operators.table import axis_in, choose, imports
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph import formulas, ops
from tensmith.graph.compaction import compacted, coordinates, count_of
from tensmith.graph.ir import Node
from tensmith.graph.unique import order_of_rows, runs

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@imports("Gather")
def _gather(g: Builder, x: Node, index: Node, axis: int) -> Node:
    axis, value = axis_in(x.rank, axis), g.known.get(index)
    if value is None or value.size != 1 or not g.is_settled(value):
        return g.take_along(x, axis, index, wraps=True)
    place, extent = value.item(), x.shape[axis]  # One known position makes it a view.
    place = place if g.is_at_most(0, place) else place + extent
    for slack in (place, extent - 1 - place):
        g.assume(slack, "its index is out of range")
    return g.reshape(
        g.slice(x, axis, place, 1), (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    )


def _along(g: Builder, x: Node, index: Node, axis: int) -> list[Node]:
    if x.rank != index.rank:
        raise Unsupported("the index must have as many axes as the data")
    return g.indices_along(index, axis_in(x.rank, axis))


@imports("GatherElements")
def gather_elements(g: Builder, x: Node, index: Node, axis: int) -> Node:
    return g.take(x, _along(g, x, index, axis), wraps=True)


def _columns(g: Builder, index: Node) -> list[Node]:
    """Exporters stack the coordinates only for this, so the stack need not be stored."""
    *shape, count = index.shape
    is_stack = index.op == ops.Concat(len(shape)) and len(index.operands) == count
    parts = index.operands if is_stack else [g.slice(index, len(shape), n, 1) for n in range(count)]
    return [g.reshape(x, shape) for x in parts]


@imports("GatherND")
def _gather_nd(g: Builder, x: Node, index: Node, batch_dims: int = 0) -> Node:
    columns = _columns(g, index)
    return g.take(
        x, [*(g.positions(columns[0], a) for a in range(batch_dims)), *columns], wraps=True
    )


def scatter(
    g: Builder, x: Node, updates: Node, indices: list[Node], reduction: str = "none"
) -> Node:
    indices = list(g.broadcasting([g.cast(index, INT64) for index in indices]))
    if reduction == "mean":  # of the element that is there, too
        sums = scatter(g, x, updates, indices, "add")
        ones, each = (g.full(y.shape, 1, INT64) for y in (x, updates))
        counts = g.cast(scatter(g, ones, each, indices, "add"), x.dtype)
        if x.dtype in FLOATS:
            return g.apply("divide", sums, counts)
        rest = formulas.modulo(g.term(sums), g.term(counts)).value  # It rounds down.
        return g.apply("quotient", g.apply("subtract", sums, rest), counts)
    function = choose("reduction", reduction, _REDUCTIONS)
    if x.dtype == BOOL:
        function = {"add": "maximum", "multiply": "minimum"}.get(function, function)
    shape = g.take(x, indices, wraps=True).shape
    return g.add(ops.Scatter(function, True), x, g.fitted(updates, shape), *indices)


@imports("Scatter", "ScatterElements")
def _scatter_elements(
    g: Builder, x: Node, index: Node, updates: Node, axis: int, reduction: str = "none"
) -> Node:
    return scatter(g, x, updates, _along(g, x, index, axis), reduction)


@imports("ScatterND")
def _scatter_nd(g: Builder, x: Node, index: Node, updates: Node, reduction: str = "none") -> Node:
    return scatter(g, x, updates, _columns(g, index), reduction)


@imports("TensorScatter")
def _write_cache(
    g: Builder, cache: Node, new: Node, starts: Node | None = None, *, mode: str, axis: int
) -> Node:
    axis = axis_in(cache.rank, axis)
    places = [g.iota(n, axis - a) for a, n in enumerate(new.shape[: axis + 1])]
    place = g.term(places[-1]) + (g.term(g.reshape(starts, places[0].shape)) if starts else 0)
    if choose("mode", mode, {"linear": False, "circular": True}):
        place = formulas.modulo(place, g.term(g.literal(cache.shape[axis], INT64)))
    return scatter(g, cache, new, [*places[:-1], place.value])


def picked(g: Builder, mask: Node) -> Node:
    """The flat position of each element that is not zero."""
    return compacted(g, mask, g.count(count_of(g, mask), mask.type.size), 0)


@imports("NonZero")
def _nonzero(g: Builder, x: Node) -> Node:
    flat = picked(g, x)
    if not x.rank:
        return g.full((0, *flat.shape), 0, INT64)
    # As columns, for most readers transpose it.
    return g.permute(
        g.concat(coordinates(g, g.reshape(flat, (*flat.shape, 1)), x.shape), 1), (1, 0)
    )


@imports("Compress")
def _compress(g: Builder, x: Node, mask: Node, axis: int | None = None) -> Node:
    x, axis = (g.flat(x), 0) if axis is None else (x, axis_in(x.rank, axis))
    (length,) = mask.shape
    return g.take_along(x, axis, picked(g, g.slice(mask, 0, 0, minimum(length, x.shape[axis]))))


@imports("OneHot")
def _one_hot(g: Builder, index: Node, depth: Node, values: Node, axis: int) -> Any:
    count, axis = g.size(g.cast(depth, INT64)), axis_in(index.rank + 1, axis)
    place = g.term(unsqueeze(g, g.cast(index, INT64), [axis]))
    is_on = (place < 0).pick(place + count, place).equals(g.term(g.iota(count, index.rank - axis)))
    off, on = (g.term(g.scalar(g.slice(values, 0, n, 1))) for n in (0, 1))
    return is_on.pick(on, off).value


@imports("ReverseSequence")
def reverse_sequences(g: Builder, x: Node, lengths: Node, batch_axis: int, time_axis: int) -> Node:
    step, example = (g.iota(x.shape[axis], 1 - axis) for axis in (time_axis, batch_axis))
    length, now = g.term(g.reshape(g.cast(lengths, INT64), example.shape)), g.term(step)
    indices = {time_axis: (now < length).pick(length - 1 - now, now).value, batch_axis: example}
    return g.take(x, [indices[0], indices[1]])


@imports("TopK")
def _top(
    g: Builder, x: Node, k: Ints, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Node, Node]:
    axis = axis_in(x.rank, axis)
    count = g.size(k, x.shape[axis])
    g.assume(x.shape[axis] - count, "k is larger than the axis")
    order = g.move_axis(g.add(ops.Order(bool(largest), count), g.move_axis(x, axis, -1)), -1, axis)
    return gather_elements(g, x, order, axis), order


@imports("Unique")
def _unique(g: Builder, x: Node, sorted: int, axis: int | None = None) -> tuple[Node, ...]:
    items = g.flat(x) if axis is None else g.move_axis(x, axis_in(x.rank, axis), 0)
    count, width = items.shape[0], product(items.shape[1:])
    rows = g.reshape(items, (count, width))
    order = order_of_rows(g, rows)
    is_first, groups = runs(g, rows, order)
    firsts = g.take(order, [picked(g, is_first)])
    if not sorted:
        by_arrival = g.add(ops.Order(False, firsts.shape[0]), firsts)
        ranks = g.add(ops.Order(False, firsts.shape[0]), by_arrival)
        firsts, groups = g.take(firsts, [by_arrival]), g.take(ranks, [groups])
    inverse = scatter(g, g.full([count], 0, INT64), groups, [order])
    counts = scatter(g, g.full(firsts.shape, 0, INT64), g.full([count], 1, INT64), [groups], "add")
    return g.move_axis(g.take(items, [firsts]), 0, axis or 0), firsts, inverse, counts
