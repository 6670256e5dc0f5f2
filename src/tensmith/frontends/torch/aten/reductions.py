"""Reductions and scans along axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensmith.core.dtypes import BOOL, FLOAT64, INT64
from tensmith.core.symbolic import is_computed, product
from tensmith.frontends.torch.aten.table import Builder, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.formulas import below_peak, extreme, mean, moments, power, softmax
from tensmith.graph.ir import Node

Dims = Sequence[int] | int | None


def _axes(x: Node, dims: Dims) -> list[int]:
    """To most operators, no axes means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [axis_of(x, dim) for dim in listed] if x.rank else []


def _reduce(function: str, g: Builder, x: Node, dims: Dims = None, *_: Any) -> Node:
    if g.dtype == BOOL:
        function = {"add": "maximum", "multiply": "minimum"}.get(function, function)
    return g.reshape(g.reduce(function, g.operand(x), _axes(x, dims)), g.shape)


imports("sum.dim_IntList")(partial(_reduce, "add"))
imports("prod.dim_int")(partial(_reduce, "multiply"))


def _reduce_some(function: str, g: Builder, x: Node, dims: Dims = None, *_: Any) -> Node:
    """Eager has no extreme of nothing, and the tracer leaves no check of that."""
    if is_computed(count := product(x.shape[axis] for axis in _axes(x, dims))):
        g.insist(g.apply("less", 0, g.literal(count, INT64)), "there is no element to reduce")
    return _reduce(function, g, x, dims)


imports("amax", "max")(partial(_reduce_some, "maximum"))
imports("amin", "min")(partial(_reduce_some, "minimum"))


@imports("prod")
def _product(g: Builder, x: Node, *_: Any) -> Node:
    return _reduce("multiply", g, x)


@imports("any", "any.dim", "any.dims")
def _any(g: Builder, x: Node, dims: Dims = None, *_: Any) -> Node:
    axes = [] if dims == [] else _axes(x, dims)
    return g.operand(g.reshape(g.reduce("maximum", g.cast(x, BOOL), axes), g.shape))


@imports("mean.dim")
def _mean(g: Builder, x: Node, dims: Dims, *_: Any) -> Node:
    return g.reshape(mean(g, g.operand(x), _axes(x, dims)), g.shape)


@imports("mean")
def _mean_of_all(g: Builder, x: Node, *_: Any) -> Node:
    return _mean(g, x, None)


def _spread(
    is_root: bool, g: Builder, x: Node, dims: Dims, correction: float | None, *_: Any
) -> Any:
    """In float64, as in eager, so that no square overflows where the result would not."""
    axes = _axes(x, dims)
    centre, variance = moments(g, g.cast(x, FLOAT64), axes)[1:]
    count = g.t(product(x.shape[axis] for axis in axes), FLOAT64)
    freedom = (count - (1 if correction is None else correction)).call("maximum", 0)
    variance = variance * count / freedom
    spread = variance.call("sqrt") if is_root else variance
    results = [g.reshape(g.operand(y.value), g.shape) for y in (spread, centre)]
    return results if len(g.expected) == 2 else results[0]


imports("var.correction", "var_mean.correction", "prims::var")(partial(_spread, False))
imports("std.correction", "std_mean.correction")(partial(_spread, True))


def _extreme(function: str, g: Builder, x: Node, dim: int, *_: Any) -> list[Node]:
    x = g.with_an_axis(x)
    return [g.reshape(y, g.shape) for y in extreme(g, function, x, axis_of(x, dim))]


def _place_of_extreme(function: str, g: Builder, x: Node, dim: int | None, *_: Any) -> Node:
    return _extreme(function, g, g.flat(x) if dim is None else x, dim or 0)[1]


imports("max.dim")(partial(_extreme, "maximum"))
imports("min.dim")(partial(_extreme, "minimum"))
imports("argmax")(partial(_place_of_extreme, "maximum"))
imports("argmin")(partial(_place_of_extreme, "minimum"))


def _scan(function: str, g: Builder, x: Node, dim: int, *_: Any) -> Node:
    return g.add(ops.Scan(function, axis_of(x, dim)), g.operand(x)) if x.rank else g.operand(x)


imports("cumsum")(partial(_scan, "add"))
imports("cumprod")(partial(_scan, "multiply"))


@imports("_softmax")
def _softmax(g: Builder, x: Node, dim: int, *_: Any) -> Node:
    return softmax(g, g.operand(x), _axes(x, dim))


@imports("_log_softmax")
def _log_softmax(g: Builder, x: Node, dim: int, *_: Any) -> Node:
    axes = _axes(x, dim)
    shifted = below_peak(g, g.operand(x), axes)
    return g.apply(
        "subtract", shifted, g.apply("log", g.reduce("add", g.apply("exp", shifted), axes))
    )


def _distance(g: Builder, a: Node, b: Node, order: float) -> Node:
    """The norm of their difference, along the last axis."""
    gap, axes = abs(g.t(a) - g.t(b)), [max(a.rank, b.rank) - 1]
    if order == math.inf:
        return g.reshape(g.reduce("maximum", g.pad(gap.value, [(0, 1)]), axes), g.shape)
    if order in (0, 1, 2):
        terms = ((gap > 0).pick(1, gap), gap, gap * gap)
        total = g.term(g.reduce("add", terms[int(order)].value, axes))
        return g.reshape((total.call("sqrt") if order == 2 else total).value, g.shape)
    total = g.term(g.reduce("add", power(gap, g.t(order)).value, axes))
    return g.reshape(power(total, g.t(1 / order)).value, g.shape)


@imports("_cdist_forward")
def _cross_distances(g: Builder, a: Node, b: Node, order: float, *_: Any) -> Node:
    rows = g.reshape(a, (*a.shape[:-1], 1, a.shape[-1]))
    return _distance(g, rows, g.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])), order)


@imports("_pdist_forward")
def _pair_distances(g: Builder, x: Node, order: float) -> Node:
    if not isinstance(x.shape[0], int):
        raise Unsupported("the number of rows must not be dynamic")
    a, b = (g.take(x, [g.constant(rows)]) for rows in np.triu_indices(x.shape[0], 1))
    return _distance(g, a, b, order)
