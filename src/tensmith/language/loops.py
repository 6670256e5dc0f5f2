"""What a `for` can run over."""

import builtins
from typing import Any, NamedTuple

from tensmith.core.dtypes import INT32, INT64
from tensmith.graph.ir import Node
from tensmith.language.dtypes import Mistake, is_float
from tensmith.language.memory import device_assert
from tensmith.language.primitive import Primitive
from tensmith.language.values import MOST_OPERATIONS, TileBuilder, constant_int, describe, known


class Steps(NamedTuple):
    start: Node
    step: Node
    turns: Node  # an int64


def _ends(first: Any, second: Any, step: Any) -> tuple[Any, ...]:
    if known(step) == 0:
        raise Mistake("the step must not be 0")
    return *((0, first) if second is None else (first, second)), 1 if step is None else step


@Primitive
def range(
    b: TileBuilder,
    arg1: Any,
    arg2: Any = None,
    step: Any = None,
    num_stages: Any = None,
    loop_unroll_factor: Any = None,
    *,
    flatten: bool = False,
    warp_specialize: bool = False,
) -> Steps:
    """The settings after the step are for a GPU."""
    ends = list(map(b.tile, _ends(arg1, arg2, step)))
    for end in ends:
        if end.rank or is_float(end.dtype):
            raise Mistake(f"a range takes scalar integers, not {describe(end)}")
    dtype = INT32 if all(x.dtype == INT32 or x.dtype.itemsize < 4 for x in ends) else INT64
    start, stop, stride = (b.term(b.cast(x, INT64)) for x in ends)
    if isinstance(known(ends[2]), Node):
        device_assert.apply(b, stride.differs(0).value, "the step must not be 0")
    distance = (stride < 0).pick(start - stop, stop - start)
    count = (distance + abs(stride) - 1).call("quotient", abs(stride)).call("at_least", 0)
    return Steps(b.cast(ends[0], dtype), b.cast(ends[2], dtype), count.value)


@Primitive
def static_range(b: TileBuilder, arg1: Any, arg2: Any = None, step: Any = None) -> builtins.range:
    """The loop is unrolled, and its variable is a constant."""
    turns = builtins.range(*(constant_int(x, "a static range") for x in _ends(arg1, arg2, step)))
    if turns[MOST_OPERATIONS:]:
        raise Mistake(f"a static range has at most {MOST_OPERATIONS:,} turns: use range")
    return turns
