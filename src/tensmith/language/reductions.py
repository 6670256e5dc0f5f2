"""The language's reductions, scans and `dot`. Narrow types widen as in Triton."""

from typing import Any

from tensmith.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT32, working
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops import tiles
from tensmith.language.dtypes import KernelError, is_float
from tensmith.language.math import exp, extreme
from tensmith.language.primitive import Primitive
from tensmith.language.shapes import axis_among, element_type
from tensmith.language.values import TileBuilder, describe


def _reduce(b: TileBuilder, function: str, x: Node, axis: object, keep_dims: bool) -> Node:
    axes = range(x.rank) if axis is None else [axis_among(x.rank, axis)]
    result = b.cast(x, working(x.dtype))
    for each in reversed(axes):
        result = b.reduce(function, result, [each])
    shape = [extent for each, extent in enumerate(result.shape) if keep_dims or each not in axes]
    return b.cast(b.reshape(result, shape), x.dtype)


def _summed(b: TileBuilder, x: Node, dtype: object) -> Node:
    if dtype is not None:
        return b.cast(x, element_type(dtype))
    if is_float(x.dtype) or x.dtype.itemsize >= 4:
        return x
    return b.cast(x, INT32 if x.dtype.kind == "i" else UINT32)


def _extreme(b: TileBuilder, name: str, input: object, axis: object, keep_dims: bool) -> Node:
    x = b.tile(input)
    if x.dtype.itemsize < 4:
        x = b.cast(x, FLOAT32 if is_float(x.dtype) else INT32)
    return _reduce(b, extreme(name, x), x, axis, keep_dims)


def _position(b: TileBuilder, name: str, input: object, axis: object, keep_dims: bool) -> Node:
    """The index of the first maximum or minimum."""
    x = b.tile(input)
    if axis is None:
        x, axis = b.reshape(x, [x.type.size]), 0
    along, best = axis_among(x.rank, axis), _extreme(b, name, x, axis, keep_dims=True)
    length = x.shape[along]
    assert isinstance(length, int)
    positions = b.reshape(b.add(tiles.TileRange(0, length)), (length, *(1,) * (x.rank - 1 - along)))
    is_best = b.apply("or", b.compute("equal", x, best), b.compute("not_equal", best, best))
    return _reduce(b, "minimum", b.apply("select", is_best, positions, length), along, keep_dims)


@Primitive
def sum(
    b: TileBuilder, input: Any, axis: Any = None, keep_dims: bool = False, dtype: Any = None
) -> Node:
    return _reduce(b, "add", _summed(b, b.tile(input), dtype), axis, keep_dims)


def _finding(name: str) -> Primitive:
    def rule(
        b: TileBuilder,
        input: Any,
        axis: Any = None,
        return_indices: bool = False,
        *,
        keep_dims: bool = False,
    ) -> Node | tuple[Node, Node]:
        best = _extreme(b, name, input, axis, keep_dims)
        if not return_indices:
            return best
        return b.cast(best, b.tile(input).dtype), _position(b, name, input, axis, keep_dims)

    rule.__name__ = name[:3]
    return Primitive(rule)


max, min = _finding("maximum"), _finding("minimum")


@Primitive
def argmax(b: TileBuilder, input: Any, axis: Any, *, keep_dims: bool = False) -> Node:
    return _position(b, "maximum", input, axis, keep_dims)


@Primitive
def argmin(b: TileBuilder, input: Any, axis: Any, *, keep_dims: bool = False) -> Node:
    return _position(b, "minimum", input, axis, keep_dims)


@Primitive
def softmax(
    b: TileBuilder, x: Any, dim: Any = None, keep_dims: Any = None, ieee_rounding: bool = False
) -> Node:
    """Along the first axis by default, as in Triton. A CPU's division always rounds as IEEE's."""
    axis = 0 if dim is None else dim
    highest = _extreme(b, "maximum", x, axis, keep_dims=True)
    powers = exp.apply(b, b.compute("subtract", x, highest))
    return b.compute("divide", powers, _reduce(b, "add", powers, axis, keep_dims=True))


@Primitive
def cumsum(b: TileBuilder, input: Any, axis: Any = 0, *, dtype: Any = None) -> Node:
    x = _summed(b, b.tile(input), dtype)
    sums = b.add(ops.Scan("add", axis_among(x.rank, axis)), b.cast(x, working(x.dtype)))
    return b.cast(sums, x.dtype)


@Primitive
def dot(
    b: TileBuilder,
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: Any = None,
    allow_tf32: Any = None,
    *,
    out_dtype: Any = None,
) -> Node:
    """A matrix product. A CPU always multiplies in full precision."""
    left, right = b.tile(input), b.tile(other)
    both = f"{describe(left)} by {describe(right)}"
    if left.rank != 2 or right.rank != 2 or left.shape[1] != right.shape[0]:
        raise KernelError(f"tl.dot multiplies [M, K] by [K, N], not {both}")
    if left.dtype != right.dtype or not (is_float(left.dtype) or left.dtype == INT8):
        raise KernelError(f"tl.dot takes floats of one type, or int8, not {both}")
    sums = INT32 if left.dtype == INT8 else working(left.dtype)
    result = b.add(ops.MatMul(), b.cast(left, sums), b.cast(right, sums))
    if acc is None:
        is_chosen = out_dtype is not None and left.dtype == FLOAT16
        return b.cast(result, element_type(out_dtype)) if is_chosen else result
    total = b.tile(acc)
    if total.shape != result.shape or is_float(total.dtype) != is_float(sums):
        raise KernelError(f"the product is {describe(result)}, but `acc` is {describe(acc)}")
    return b.cast(b.apply("add", b.cast(total, sums), result), total.dtype)
