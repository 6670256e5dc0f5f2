"""`tl.range` and `tl.static_range`, the iterables of a kernel's `for`."""

import builtins
from typing import Any, NamedTuple

from tensmith.core.dtypes import INT32, INT64
from tensmith.graph.ir import Node
from tensmith.language.dtypes import KernelError, is_float
from tensmith.language.memory import device_assert
from tensmith.language.primitive import Primitive
from tensmith.language.values import MAX_OPERATIONS, TileBuilder, constant_int, describe, known


class LoopRange(NamedTuple):
    start: Node
    step: Node
    iterations: Node  # an int64


def _bounds(first: Any, second: Any, step: Any) -> tuple[Any, ...]:
    if known(step) == 0:
        raise KernelError("the step must not be 0")
    return *((0, first) if second is None else (first, second)), 1 if step is None else step


@Primitive
def range(
    b: TileBuilder,
    arg1: Any,
    arg2: Any = None,
    step: Any = None,
    num_stages: Any = None,
    loop_unroll_factor: Any = None,
    disallow_acc_multi_buffer: bool = False,
    flatten: bool = False,
    warp_specialize: bool = False,
    disable_licm: bool = False,
) -> LoopRange:
    """A loop at run time. The settings after the step are for a GPU."""
    bounds = list(map(b.tile, _bounds(arg1, arg2, step)))
    for bound in bounds:
        if bound.rank or is_float(bound.dtype):
            raise KernelError(f"a range takes scalar integers, not {describe(bound)}")
    dtype = INT32 if all(x.dtype == INT32 or x.dtype.itemsize < 4 for x in bounds) else INT64
    start, stop, stride = (b.term(b.cast(x, INT64)) for x in bounds)
    if isinstance(known(bounds[2]), Node):
        device_assert.apply(b, stride.differs(0).value, "the step must not be 0")
    distance = (stride < 0).pick(start - stop, stop - start)
    count = (distance + abs(stride) - 1).call("quotient", abs(stride)).call("at_least", 0)
    return LoopRange(b.cast(bounds[0], dtype), b.cast(bounds[2], dtype), count.value)


@Primitive
def static_range(b: TileBuilder, arg1: Any, arg2: Any = None, step: Any = None) -> builtins.range:
    """An unrolled loop, whose variable is a constant."""
    iterations = builtins.range(
        *(constant_int(x, "a static range") for x in _bounds(arg1, arg2, step))
    )
    if iterations[MAX_OPERATIONS:]:
        raise KernelError(f"a static range has at most {MAX_OPERATIONS:,} iterations: use range")
    return iterations
