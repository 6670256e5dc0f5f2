"""The language's functions for the grid and for arrays."""

from typing import Any

from tensmith.core.dtypes import BOOL
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops import tiles
from tensmith.language.dtypes import FailedAssertion, KernelError
from tensmith.language.primitive import Primitive
from tensmith.language.values import Pointer, TileBuilder, constant_int, describe, known


def _grid_axis(axis: object) -> int:
    if (number := constant_int(axis, "the axis")) not in (0, 1, 2):
        raise KernelError(f"the grid has the axes 0, 1 and 2, not {number}")
    return number


@Primitive
def program_id(b: TileBuilder, axis: Any) -> Node:
    return b.place[_grid_axis(axis)]


@Primitive
def num_programs(b: TileBuilder, axis: Any) -> Node:
    return b.grid[_grid_axis(axis)]


def _operands(b: TileBuilder, pointer: object, mask: object, *values: object) -> list[Node]:
    if not isinstance(pointer, Pointer):
        raise KernelError(f"expected a pointer, got {describe(pointer)}: add offsets to a tensor")
    wanted = b.tile(True if mask is None else mask)
    if wanted.dtype != BOOL:
        raise KernelError(f"a mask must be the result of a comparison, but is {describe(mask)}")
    operands = [pointer.offsets, wanted, *(b.tile(x, pointer.dtype) for x in values)]
    shape = b.common_shape(operands)
    return [b.broadcast(x, shape) for x in operands]


def write_operands(b: TileBuilder, pointer: Any, mask: object, *values: object) -> list[Node]:
    """The offsets, the mask and the values of a store or an atomic update, in one shape."""
    operands = _operands(b, pointer, mask, *values)
    if not pointer.offsets.rank and operands[0].type.size != 1:
        raise KernelError(
            f"a scalar pointer cannot take {describe(operands[2])}: add offsets to it"
        )
    return operands


@Primitive
def load(
    b: TileBuilder,
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    *,
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> Node:
    if mask is None and other is not None:
        raise KernelError("`other` stands in where a mask is false, and there is no mask")
    operands = _operands(b, pointer, mask, 0 if other is None else other)
    return b.add(tiles.TileLoad(pointer.array), *operands)


@Primitive
def store(
    b: TileBuilder,
    pointer: Any,
    value: Any,
    mask: Any = None,
    *,
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    operands = write_operands(b, pointer, mask, value)
    b.add(tiles.TileStore(pointer.array), *operands)


@Primitive
def static_assert(b: TileBuilder, cond: Any, msg: str = "") -> None:
    if isinstance(known(cond), Node):
        raise KernelError("the condition is not a constant: use tl.device_assert")
    if not known(cond):
        raise FailedAssertion(f"the assertion fails{f': {msg}' * bool(msg)}")


@Primitive
def device_assert(b: TileBuilder, cond: Any, msg: str = "") -> None:
    holds = b.tile(cond, BOOL)
    message = f"{b.origins[0].exact_position}: an assertion fails{f': {msg}' * bool(msg)}"
    b.add(ops.Checked(message), holds, holds)


# A GPU's compiler takes these as hints.


@Primitive
def multiple_of(b: TileBuilder, input: Any, values: Any) -> Any:
    return input


@Primitive
def max_contiguous(b: TileBuilder, input: Any, values: Any) -> Any:
    return input


@Primitive
def assume(b: TileBuilder, cond: Any) -> None:
    pass
