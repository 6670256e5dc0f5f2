"""The language's functions that make tiles, and that rearrange or convert them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensmith.core.dtypes import INT32, DType
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops import tiles
from tensmith.language.dtypes import ElementType, KernelError, fits
from tensmith.language.primitive import Primitive
from tensmith.language.values import Pointer, TileBuilder, constant_int, constant_shape, describe


def element_type(value: object) -> DType:
    if not isinstance(value, ElementType):
        raise KernelError(f"expected a type such as tl.float32, got {describe(value)}")
    return value.dtype


def axis_among(rank: int, axis: object) -> int:
    if not -rank <= (number := constant_int(axis, "the axis")) < rank:
        raise KernelError(f"there is no axis {number} among {rank}")
    return number % rank


@Primitive
def arange(b: TileBuilder, start: Any, end: Any) -> Node:
    start, end = constant_int(start, "the start"), constant_int(end, "the end")
    if not (fits(start, INT32) and fits(end, INT32)):
        raise KernelError("the range must fit in int32")
    return b.add(tiles.TileRange(start, *constant_shape(end - start)))


@Primitive
def full(b: TileBuilder, shape: Any, value: Any, dtype: Any) -> Node:
    if (scalar := b.tile(value, element_type(dtype))).rank:
        raise KernelError(f"the value must be a scalar, but is {describe(value)}")
    return b.broadcast(scalar, constant_shape(shape))


@Primitive
def zeros(b: TileBuilder, shape: Any, dtype: Any) -> Any:
    return full.apply(b, shape, 0, dtype)


@Primitive
def zeros_like(b: TileBuilder, input: Any) -> Node:
    node = b.tile(input)
    return b.full(node.shape, 0, node.dtype)


@Primitive
def cast(b: TileBuilder, input: Any, dtype: Any, *, bitcast: bool = False) -> Node:
    target = element_type(dtype)
    return b.add(ops.Bitcast(target), b.tile(input)) if bitcast else b.cast(b.tile(input), target)


def _viewed(b: TileBuilder, x: object, view: Callable[[Node], Node]) -> Node | Pointer:
    return replace(x, offsets=view(x.offsets)) if isinstance(x, Pointer) else view(b.tile(x))


def _listed(items: tuple[Any, ...]) -> Any:
    """Extents or axes, given one by one or as a sequence."""
    return items[0] if len(items) == 1 and isinstance(items[0], tuple) else items


@Primitive
def reshape(b: TileBuilder, input: Any, *shape: Any, can_reorder: bool = False) -> Any:
    extents = constant_shape(_listed(shape))

    def view(x: Node) -> Node:
        if x.type.size != math.prod(extents):
            raise KernelError(f"{describe(x)} does not have the elements for {list(extents)}")
        return b.reshape(x, extents)

    return _viewed(b, input, view)


@Primitive
def broadcast_to(b: TileBuilder, input: Any, *shape: Any) -> Any:
    return _viewed(b, input, lambda x: b.broadcast(x, constant_shape(_listed(shape))))


@Primitive
def expand_dims(b: TileBuilder, input: Any, axis: Any) -> Any:
    def view(x: Node) -> Node:
        position = axis_among(x.rank + 1, axis)
        return b.reshape(x, (*x.shape[:position], 1, *x.shape[position:]))

    return _viewed(b, input, view)


@Primitive
def permute(b: TileBuilder, input: Any, *dims: Any) -> Any:
    return _viewed(b, input, lambda x: b.permute(x, [axis_among(x.rank, n) for n in _listed(dims)]))


@Primitive
def trans(b: TileBuilder, input: Any, *dims: Any) -> Any:
    if dims:
        return permute.apply(b, input, *dims)
    return _viewed(b, input, lambda x: b.move_axis(x, -1, axis_among(x.rank, -2)))
