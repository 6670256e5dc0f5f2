"""Finds stores of saturated vectors that can share their narrowing.

    x[i] = saturate(a)  ...  x[j] = saturate(d)   ->   x[i], ..., x[j] = saturate(a, ..., d)

Four vectors of int32 pack into one of bytes in four instructions, and one alone takes three. That
is a third of the work of an int8 layer with a short sum.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensmith.kernel import ir

_TOGETHER = 4


@dataclass(frozen=True)
class PackedStores:
    """Each store's value is the int32 vector that is yet to be saturated."""

    stores: tuple[ir.Store, ...]


def pack_stores(
    block: ir.Block, is_whole: Callable[[ir.Store], bool]
) -> Iterator[ir.Statement | PackedStores]:
    """A store waits for others while nothing could see it. An unused `saturate` costs nothing."""
    wide: dict[ir.Register, ir.Register] = {}
    waiting: list[ir.Store] = []

    def release() -> Iterator[ir.Statement | PackedStores]:
        stores = tuple(ir.Store(x.buffer, x.offset, wide[x.value], x.origin) for x in waiting)
        yield from [PackedStores(stores)] if len(stores) > 1 else waiting
        waiting.clear()

    for statement in block:
        match statement:
            case ir.Store(value=value) if value in wide and is_whole(statement):
                waiting.append(statement)
                if len(waiting) == _TOGETHER:
                    yield from release()
                continue
            case ir.Compute(result, "saturate", (x,)) if not isinstance(x, ir.Variable):
                wide[result] = x
            case ir.Compute():
                pass
            case ir.Load(buffer=buffer) if all(buffer is not x.buffer for x in waiting):
                pass
            case _:
                yield from release()
        yield statement
    yield from release()
