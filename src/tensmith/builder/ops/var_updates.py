"""Updates of a variable, or of any other tensor, in place."""

from typing import Any

from tensmith.builder.graphs import Tensor, read, recorder, write
from tensmith.builder.operation import operation
from tensmith.builder.ops.elementwise import cast, mul_, scaled_add_
from tensmith.builder.ops.operands import alike

__all__ = ["accumulate_", "accumulator_scale_", "accumulator_zero_", "copy_var_update_"]


@operation
def copy_var_update_(t: Tensor, X: Any) -> Tensor:
    read(t, "the tensor to change")
    return write(t, alike(t, X)[1])


@operation
def accumulate_(t: Tensor, X: Tensor, f: Any = None) -> Tensor:
    """`t += f*X`, where `X` and `f` may have other types than `t`."""
    kind = read(t, "the tensor to change").dtype
    factor = cast(f, kind) if isinstance(f, Tensor) else 1 if f is None else f
    return scaled_add_(t, cast(X, kind), 1, factor)


@operation
def accumulator_scale_(t: Tensor, f: Any) -> Tensor:
    """A factor that is the number zero clears even a NaN."""
    if isinstance(f, int | float) and f == 0:
        return accumulator_zero_(t)
    return mul_(t, cast(f, read(t).dtype) if isinstance(f, Tensor) else f)


@operation
def accumulator_zero_(t: Tensor) -> Tensor:
    node = read(t, "the tensor to change")
    return write(t, recorder().broadcast(alike(t, 0)[1], node.shape))
