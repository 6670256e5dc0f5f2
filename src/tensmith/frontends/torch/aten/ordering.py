"""Sorting, and what follows from it."""

from functools import partial
from typing import Any

from tensmith.core.dtypes import BOOL, INT64, UINT8
from tensmith.core.shapes import replaced
from tensmith.core.symbolic import Size, at_most
from tensmith.frontends.torch.aten.indexing import gather
from tensmith.frontends.torch.aten.table import Builder, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node


def _order(g: Builder, x: Node, axis: int, descending: bool, count: Size, *rank: Node) -> Node:
    operands = (g.cast(x, UINT8) if x.dtype == BOOL else x, *rank)
    rows = (g.move_axis(y, axis, -1) for y in operands)
    return g.move_axis(g.add(ops.Order(descending, count), *rows), -1, axis)


def _rows(g: Builder, x: Node, dim: int) -> tuple[Node, int]:
    return g.with_an_axis(x), axis_of(x, dim)


def _found(g: Builder, x: Node, axis: int, places: Node) -> list[Node]:
    return [g.reshape(y, g.shape) for y in (gather(g, x, axis, places), places)]


@imports("sort")
def _sort(g: Builder, x: Node, dim: int, descending: bool) -> list[Node]:
    x, axis = _rows(g, x, dim)
    return _found(g, x, axis, _order(g, x, axis, descending, x.shape[axis]))


@imports("sort.stable")
def _stable_sort(g: Builder, x: Node, stable: bool, dim: int, descending: bool) -> list[Node]:
    return _sort(g, x, dim, descending)


@imports("topk")
def _top(g: Builder, x: Node, count: Size, dim: int, largest: bool, *_: Any) -> list[Node]:
    x, axis = _rows(g, x, dim)
    return _found(g, x, axis, _order(g, x, axis, largest, count if g.shape else 1))


@imports("kthvalue")
def _kth(g: Builder, x: Node, count: Size, dim: int, *_: Any) -> list[Node]:
    x, axis = _rows(g, x, dim)
    k = g.t(count, INT64)
    if not (at_most(1, count) and at_most(count, x.shape[axis])):
        g.insist(((k > 0) & (k <= x.shape[axis])).value, "k is out of range")
        k = k.call("minimum", x.shape[axis]).call("maximum", 1)
    rank = g.broadcast((k - 1).value, replaced(x.shape, axis, 1))
    return _found(g, x, axis, _order(g, x, axis, False, 1, rank))


def _median(skips_nan: bool, g: Builder, x: Node, dim: int, *_: Any) -> list[Node]:
    """The lower of two middle elements. NaNs come last in the order."""
    x, axis = _rows(g, x, dim)
    length = x.shape[axis]
    if length == 0:
        raise Unsupported("nothing has no median")
    numbers = g.term(g.reduce("add", g.cast(g.apply("equal", x, x), INT64), [axis]))
    rank = (numbers - 1).call("maximum", 0) >> 1
    rank = rank if skips_nan else (numbers < length).pick(numbers, rank)
    return _found(g, x, axis, _order(g, x, axis, False, 1, rank.value))


def _median_of_all(skips_nan: bool, g: Builder, x: Node) -> Node:
    return _median(skips_nan, g, g.flat(x), 0)[0]


for _name in ("median", "nanmedian"):
    imports(f"{_name}.dim")(partial(_median, _name == "nanmedian"))
    imports(_name)(partial(_median_of_all, _name == "nanmedian"))


def _running_extreme(function: str, g: Builder, x: Node, dim: int) -> list[Node]:
    """With the last place so far that has it."""
    x, axis = _rows(g, x, dim)
    best = g.add(ops.Scan(function, axis), x)
    leads = g.term(x).equals(g.term(best)) | g.term(x).differs(g.term(x))
    places = g.add(ops.Scan("maximum", axis), leads.pick(g.term(g.positions(x, axis)), 0).value)
    return [g.reshape(y, g.shape) for y in (best, places)]


imports("cummax")(partial(_running_extreme, "maximum"))
imports("cummin")(partial(_running_extreme, "minimum"))
