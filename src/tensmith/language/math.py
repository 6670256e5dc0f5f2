"""The language's elementwise functions. docs/kernels.md lists them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensmith.core.dtypes import BOOL, working
from tensmith.core.terms import Term
from tensmith.graph import formulas
from tensmith.graph.ir import Node
from tensmith.language import grids
from tensmith.language.dtypes import KernelError, is_float
from tensmith.language.primitive import Primitive
from tensmith.language.values import Pointer, TileBuilder, describe


def _of_floats(name: str, formula: Callable[[Term], Term] | None = None) -> Primitive:
    def rule(b: TileBuilder, x: Any) -> Node:
        node = b.tile(x)
        if not is_float(node.dtype):
            raise KernelError(f"tl.{name} takes floats, not {describe(node)}: use .to(tl.float32)")
        wide = b.term(b.cast(node, working(node.dtype)))
        return b.cast((formula(wide) if formula else wide.call(name)).value, node.dtype)

    rule.__name__ = name
    return Primitive(rule)


exp, exp2, log, log2 = map(_of_floats, ("exp", "exp2", "log", "log2"))
cos, erf, floor, sin, sqrt = map(_of_floats, ("cos", "erf", "floor", "sin", "sqrt"))
ceil = _of_floats("ceil", formulas.ceil)
rsqrt = _of_floats("rsqrt", lambda x: 1 / x.call("sqrt"))
sigmoid = _of_floats("sigmoid", formulas.sigmoid)


@Primitive
def abs(b: TileBuilder, x: Any) -> Node:
    return b.compute("abs", x)


@Primitive
def fma(b: TileBuilder, x: Any, y: Any, z: Any) -> Node:
    return b.compute("fma", x, y, z)


def extreme(name: str, node: Node) -> str:
    """The function for `maximum` or `minimum` of this type. As on a GPU, it ignores NaN."""
    return f"f{name[:3]}" if is_float(node.dtype) else name


@Primitive
def maximum(b: TileBuilder, x: Any, y: Any) -> Node:
    x, y = b.promoted(x, y)
    return b.compute(extreme("maximum", x), x, y)


@Primitive
def minimum(b: TileBuilder, x: Any, y: Any) -> Node:
    x, y = b.promoted(x, y)
    return b.compute(extreme("minimum", x), x, y)


@Primitive
def clamp(b: TileBuilder, x: Any, min: Any, max: Any) -> Any:
    return minimum.apply(b, maximum.apply(b, x, min), max)


@Primitive
def where(b: TileBuilder, condition: Any, x: Any, y: Any) -> Any:
    if isinstance(x, Pointer) and isinstance(y, Pointer):
        if x.array != y.array:
            raise KernelError("both pointers must be into one array")
        return replace(x, offsets=where.apply(b, condition, x.offsets, y.offsets))
    operands = b.tile(condition, BOOL), *b.promoted(x, y)
    b.common_shape(operands)
    return b.apply("select", *operands)


@Primitive
def cdiv(b: TileBuilder, x: Any, div: Any) -> Any:
    if isinstance(x, int) and isinstance(div, int):
        return grids.cdiv(x, div)
    return b.compute("quotient", b.compute("subtract", b.compute("add", x, div), 1), div)
