"""Python's operators, on tiles and pointers."""

import ast
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensmith.core.dtypes import BOOL, FLOAT32, working
from tensmith.core.functions import result_dtype
from tensmith.graph.ir import Node
from tensmith.language.dtypes import KernelError, is_float
from tensmith.language.values import Pointer, TileBuilder, describe

# For each: what it does to constants, and the function of `core.functions` for tiles.
_BINARY: dict[type, tuple[Callable[[Any, Any], Any], str | None]] = {
    ast.Add: (operator.add, "add"),
    ast.Sub: (operator.sub, "subtract"),
    ast.Mult: (operator.mul, "multiply"),
    ast.Div: (operator.truediv, "divide"),
    ast.FloorDiv: (operator.floordiv, "quotient"),
    ast.Mod: (operator.mod, "remainder"),
    ast.Pow: (operator.pow, None),
    ast.MatMult: (operator.matmul, None),
    ast.LShift: (operator.lshift, "shift_left"),
    ast.RShift: (operator.rshift, "shift_right"),
    ast.BitAnd: (operator.and_, "and"),
    ast.BitOr: (operator.or_, "or"),
    ast.BitXor: (operator.xor, "xor"),
    ast.Eq: (operator.eq, "equal"),
    ast.NotEq: (operator.ne, "not_equal"),
    ast.Lt: (operator.lt, "less"),
    ast.LtE: (operator.le, "less_equal"),
    ast.Gt: (operator.gt, "less"),
    ast.GtE: (operator.ge, "less_equal"),
    ast.In: (lambda a, b: a in b, None),
    ast.NotIn: (lambda a, b: a not in b, None),
}
_UNARY: dict[type, Callable[[Any], Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
}


def is_constant(*values: object) -> bool:
    return not any(isinstance(value, Node | Pointer) for value in values)


def binary(b: TileBuilder, op: ast.AST, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Is | ast.IsNot):
        return (left is right) == isinstance(op, ast.Is)
    on_constants, function = _BINARY[type(op)]
    if is_constant(left, right):
        return on_constants(left, right)
    if isinstance(left, Pointer) and function in ("add", "subtract"):
        return b.moved(left, right, backwards=function == "subtract")
    if isinstance(right, Pointer) and function == "add":
        return b.moved(right, left)
    if function is None:
        advice = ": use tl.dot" * isinstance(op, ast.MatMult)
        raise KernelError(f"this operator is not defined for tiles{advice}")
    if isinstance(op, ast.Gt | ast.GtE):
        left, right = right, left
    left, right = b.promoted(left, right, divides=function in ("divide", "remainder"))
    if result_dtype(function, [working(left.dtype)] * 2) is None and function != "divide":
        raise KernelError(
            f"this operator is not defined for {describe(left)}: convert it with .to()"
        )
    if function == "divide" and not is_float(left.dtype):
        left, right = b.cast(left, FLOAT32), b.cast(right, FLOAT32)
    return b.compute(function, left, right)


def unary(b: TileBuilder, op: ast.unaryop, x: Any) -> Any:
    if is_constant(x):
        return _UNARY[type(op)](x)
    if isinstance(op, ast.UAdd):
        return x
    if isinstance(op, ast.USub):
        return b.compute("negate", x)
    return b.compute("not", b.tile(x, BOOL) if isinstance(op, ast.Not) else x)


def subscript(b: TileBuilder, x: Any, key: Any) -> Any:
    """A tile takes only `:` and None, which adds an axis."""
    if is_constant(x):
        return x[key]
    if isinstance(x, Pointer):
        return replace(x, offsets=subscript(b, x.offsets, key))
    items, rest = key if isinstance(key, tuple) else (key,), list(x.shape)
    if any(item not in (None, slice(None)) for item in items):
        raise KernelError("a tile is indexed only with : and None, as in x[:, None]")
    if len(items) - items.count(None) > x.rank:
        raise KernelError(f"{describe(x)} has too few axes for this index")
    shape = [1 if item is None else rest.pop(0) for item in items]
    return b.reshape(x, (*shape, *rest))
