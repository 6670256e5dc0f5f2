"""Reductions and running sums along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensmith.core.dtypes import FLOAT64, FLOATS
from tensmith.core.functions import identity
from tensmith.core.symbolic import product
from tensmith.core.terms import Term
from tensmith.frontends.onnx.builder import Builder, Ints
from tensmith.frontends.onnx.operators.table import axis_in, imports
from tensmith.graph import formulas, ops
from tensmith.graph.ir import Node
from tensmith.graph.special import log1p

Axes = Sequence[int]


def _over(function: str, g: Builder, x: Term, axes: Axes) -> Term:
    return g.term(g.reduce(function, x.value, axes))


_sum = partial(_over, "add")


def _in_floats(formula: Callable[[Builder, Term, Axes], Term]) -> Callable[..., Term]:
    return lambda g, x, axes: formula(g, x if x.dtype in FLOATS else x.to(FLOAT64), axes).to(
        x.dtype
    )


def _log_sum_exp(g: Builder, x: Term, axes: Axes) -> Term:
    peak = _over("maximum", g, x, axes)
    peak = (abs(peak) < math.inf).pick(peak, 0)
    return _sum(g, (x - peak).call("exp"), axes).call("log") + peak


_REDUCTIONS: dict[str, Callable[[Builder, Term, Axes], Term]] = {
    "Sum": _sum,
    "Prod": partial(_over, "multiply"),
    "Max": partial(_over, "maximum"),
    "Min": partial(_over, "minimum"),
    "Mean": _in_floats(lambda g, x, axes: g.term(formulas.mean(g, x.value, axes))),
    "L1": lambda g, x, axes: _sum(g, abs(x), axes),
    "L2": _in_floats(lambda g, x, axes: _sum(g, x * x, axes).call("sqrt")),
    "SumSquare": lambda g, x, axes: _sum(g, x * x, axes),
    "LogSum": _in_floats(lambda g, x, axes: _sum(g, x, axes).call("log")),
    "LogSumExp": _in_floats(_log_sum_exp),
}


def _without(g: Builder, x: Node, axes: Axes) -> Node:
    return g.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])


def _reduce(
    name: str,
    g: Builder,
    x: Node,
    axes: Ints | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Node:
    listed = sorted({axis_in(x.rank, axis) for axis in ([] if axes is None else g.ints(axes))})
    listed = listed if listed or noop_with_empty_axes else list(range(x.rank))
    result: Node = _REDUCTIONS[name](g, g.term(x), listed).value
    return result if keepdims else _without(g, result, listed)


for _name in _REDUCTIONS:
    imports(f"Reduce{_name}")(partial(_reduce, _name))


def _place_of(
    function: str, g: Builder, x: Node, axis: int, keepdims: int, select_last_index: int = 0
) -> Node:
    last = x.shape[axis := axis_in(x.rank, axis)] - 1
    g.assume(last, "an empty axis has no extreme")
    if select_last_index:
        place = formulas.extreme(g, function, g.slice(x, axis, last, last + 1, -1), axis)[1]
        place = g.apply("subtract", last, place)
    else:
        place = formulas.extreme(g, function, x, axis)[1]
    return place if keepdims else _without(g, place, [axis])


imports("ArgMax")(partial(_place_of, "maximum"))
imports("ArgMin")(partial(_place_of, "minimum"))


def _running(
    function: str, g: Builder, x: Node, along: Ints, reverse: int = 0, exclusive: int = 0
) -> Node:
    (axis,) = g.ints(along)
    extent = x.shape[axis := axis_in(x.rank, axis)]

    def ordered(y: Node) -> Node:
        return g.slice(y, axis, extent - 1, extent, -1) if reverse else y

    result = g.add(ops.Scan(function, axis), ordered(x))
    margins = [(int(bool(exclusive)), 0), *[(0, 0)] * (x.rank - 1 - axis)]
    return ordered(g.slice(g.pad(result, margins, identity(function, x.dtype)), axis, 0, extent))


imports("CumSum")(partial(_running, "add"))
imports("CumProd")(partial(_running, "multiply"))
imports("LogCumSumExp")(lambda g, x, axis: _running("logaddexp", g, x, axis))


def _log_of_total(g: Builder, shifted: Term, axes: Axes) -> Term:
    """log(sum(exp(shifted))), where the peak is 0. Its 1 would round the small terms away."""
    is_peak = shifted.equals(0)
    rest = _sum(g, is_peak.pick(0, shifted.call("exp")), axes)
    return log1p(rest + (_sum(g, is_peak.to(shifted.dtype), axes) - 1))


def _log_softmax(g: Builder, x: Node, axes: Axes) -> Any:
    shifted = g.term(formulas.below_peak(g, x, axes))
    return (shifted - _log_of_total(g, shifted, axes)).value


@imports("Log")
def _log(g: Builder, x: Node) -> Any:
    """That of a spelled-out `LogSoftmax` is as accurate as the operator's."""
    match x.op, x.operands:
        case ops.Reduce("add", axes), [
            Node(ops.Elementwise("exp"), [Node(op, [y, peak]) as shifted])
        ]:
            found = op, peak.op, peak.operands
            if found == (ops.Elementwise("subtract"), ops.Reduce("maximum", axes), (y,)):
                return _log_of_total(g, g.term(shifted), axes).value
    return g.apply("log", x)


def _hardmax(g: Builder, x: Node, axes: Axes) -> Node:
    first, stop = axes[0], axes[-1] + 1
    rows = g.reshape(x, (*x.shape[:first], product(x.shape[first:stop]), *x.shape[stop:]))
    is_best = g.apply(
        "equal", g.positions(rows, first), formulas.extreme(g, "maximum", rows, first)[1]
    )
    return g.reshape(g.cast(is_best, x.dtype), x.shape)


def _normalised(formula: Callable[..., Node], g: Builder, x: Node, axis: int) -> Node:
    """Until opset 13, all axes from that one on counted as one."""
    axis = axis_in(x.rank, axis)
    return formula(g, x, range(axis, axis + 1 if g.opset >= 13 else x.rank))


imports("Softmax")(partial(_normalised, formulas.softmax))
imports("LogSoftmax")(partial(_normalised, _log_softmax))
imports("Hardmax")(partial(_normalised, _hardmax))
