"""Python numbers that vary from call to call, and assertions about them."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tensmith.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, DType
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.aten.pointwise import floor_divide, modulo
from tensmith.frontends.torch.aten.table import Builder, Operand, imports
from tensmith.graph.formulas import power
from tensmith.graph.ir import Node

_ALSO_TAKE_THEM = (
    *("full", "full_like", "scalar_tensor", "_assert_scalar", "sym_constrain_range", "arange"),
    *("select", "select_scatter", "slice", "slice_scatter", "split_with_sizes"),
    "sym_constrain_range_for_size",
)


def takes_varying_numbers(target: Any) -> bool:
    """Whether its rule takes a node for a number. Any other gets a size."""
    name = str(target).split(".")[1]
    return torch.Tag.pointwise in target.tags or name in _ALSO_TAKE_THEM


def _dtype_of(x: Operand) -> DType:
    if isinstance(x, Node):
        return x.dtype
    return BOOL if isinstance(x, bool) else FLOAT64 if isinstance(x, float) else INT64


def _arithmetic(formula: Callable[..., Any], least: DType, g: Builder, *numbers: Operand) -> Node:
    dtype = max([least, *map(_dtype_of, numbers)], key=[BOOL, INT64, FLOAT64].index)
    result: Node = formula(g, *(g.t(x, dtype) for x in numbers)).value
    return result


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda g, *terms: function(*terms)


_FORMULAS: dict[Any, tuple[Callable[..., Any], DType]] = {
    **{f: (_plain(f), INT64) for f in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{f: (_plain(f), INT64) for f in (operator.lt, operator.le, operator.gt, operator.ge)},
    **{f: (_plain(f), BOOL) for f in (operator.and_, operator.or_)},
    operator.eq: (lambda g, a, b: a.equals(b), BOOL),
    operator.ne: (lambda g, a, b: a.differs(b), BOOL),
    operator.abs: (_plain(operator.abs), INT64),
    operator.truediv: (_plain(operator.truediv), FLOAT64),
    operator.floordiv: (floor_divide, INT64),
    operator.mod: (modulo, INT64),
    operator.pow: (lambda g, a, b: power(a, b), FLOAT64),
    math.floor: (lambda g, x: x.call("floor").to(INT64), FLOAT64),
    math.ceil: (lambda g, x: -(-x).call("floor").to(INT64), FLOAT64),
    math.trunc: (lambda g, x: x.to(INT64), FLOAT64),
    torch.sym_ite: (lambda g, test, a, b: test.differs(0).pick(a, b), BOOL),
    torch.sym_float: (lambda g, x: x, FLOAT64),
    torch.sym_not: (_plain(operator.invert), BOOL),
    torch.sym_max: (lambda g, a, b: a.call("maximum", b), INT64),
    torch.sym_min: (lambda g, a, b: a.call("minimum", b), INT64),
    internals.symbolic_root: (lambda g, x: x.call("sqrt"), FLOAT64),
}
PYTHON_FUNCTIONS = {function: partial(_arithmetic, *how) for function, how in _FORMULAS.items()}


@imports("_local_scalar_dense")
def _item(g: Builder, x: Node) -> Node:
    dtype = BOOL if x.dtype == BOOL else FLOAT64 if x.dtype in FLOATS else INT64
    return g.cast(g.reshape(x, ()), dtype)


@imports("_assert_scalar", "_assert_async.msg", "_assert_async")
def _assert(g: Builder, holds: Operand, message: str = "an assertion failed") -> None:
    g.insist(g.operand(holds, BOOL), message)


@imports("_assert_tensor_metadata", "sym_constrain_range_for_size", "sym_constrain_range")
def _inform_tracer(g: Builder, *_: Any) -> None:
    """Types do not change after tracing, and a range comes with an assertion of its own."""
