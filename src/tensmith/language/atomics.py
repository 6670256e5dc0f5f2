"""The language's atomic updates. Each gives the elements' old values."""

from typing import Any

from tensmith.core.dtypes import NARROW_FLOATS, DType
from tensmith.graph.ir import Node
from tensmith.graph.ops import tiles
from tensmith.language.dtypes import KernelError, is_float
from tensmith.language.memory import write_operands
from tensmith.language.primitive import Primitive
from tensmith.language.values import TileBuilder, describe

_ORDERINGS = ("acquire", "release", "acq_rel", "relaxed")
_SCOPES = ("gpu", "cta", "sys")


def _is_defined(function: str, dtype: DType) -> bool:
    """Whether Triton has the update for this type."""
    if function == "cas":
        return dtype.itemsize >= 2
    if dtype in NARROW_FLOATS:
        return function == "add"
    if is_float(dtype):
        return function not in ("and", "or", "xor")
    return dtype.itemsize >= 4


def _update(
    b: TileBuilder, function: str, pointer: Any, mask: Any, values: list[Any], sem: Any, scope: Any
) -> Node:
    """A CPU always gives the strongest ordering and the widest scope."""
    for name, given, choices in (("sem", sem, _ORDERINGS), ("scope", scope, _SCOPES)):
        if given and given not in choices:
            raise KernelError(f"{name} must be one of {', '.join(choices)}, not {describe(given)}")
    operands = write_operands(b, pointer, mask, *values)
    if not _is_defined(function, pointer.dtype):
        raise KernelError(f"tl.atomic_{function} does not take {describe(pointer)}")
    return b.add(tiles.TileAtomic(pointer.array, function), *operands)


def _read_modify_write(function: str) -> Primitive:
    def rule(
        b: TileBuilder, pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None
    ) -> Node:
        return _update(b, function, pointer, mask, [val], sem, scope)

    rule.__name__ = f"atomic_{function}"
    return Primitive(rule)


atomic_add, atomic_max, atomic_min = map(_read_modify_write, ("add", "max", "min"))
atomic_and, atomic_or, atomic_xor = map(_read_modify_write, ("and", "or", "xor"))
atomic_xchg = _read_modify_write("xchg")


@Primitive
def atomic_cas(
    b: TileBuilder, pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None
) -> Node:
    return _update(b, "cas", pointer, None, [val, cmp], sem, scope)


@Primitive
def debug_barrier(b: TileBuilder) -> None:
    """Joins a program's threads on a GPU. On a CPU a program is one thread, and runs in order."""
