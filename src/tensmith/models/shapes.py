"""The shapes of a model's inputs, with named dynamic sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensmith.errors import TensmithError
from tensmith.runtime.manifest import SizeRange

MAX_ELEMENTS = 1 << 31
# What a dynamic size is traced and tuned at, if its range allows: the first axis, and any other.
_TYPICAL_BATCH, _TYPICAL_SIDE = 2, 128


@dataclass(frozen=True)
class InputShape:
    name: str | None  # None for the model's next argument
    shape: tuple[int, ...]  # of the example, once `join_sizes` has chosen the dynamic extents
    dtype: str | None = None  # None to go by the argument's name
    # The dynamic axes. A size whose range is given elsewhere has the bounds 0 and 0.
    dynamic: tuple[tuple[int, SizeRange], ...] = ()


def join_sizes(shapes: Sequence[InputShape]) -> list[InputShape]:
    """Gives each use of a named size its range, and an example's extent."""
    uses = [use for shape in shapes for use in shape.dynamic]
    ranges = {size.name: size for _, size in uses if size.high}
    for _, size in uses:
        if size.name not in ranges:
            raise TensmithError(f"give the size {size.name} a range once, as in {size.name}:1..32")
        if size.high and size != ranges[size.name]:
            raise TensmithError(f"the size {size.name} is given two different ranges")
    batches = {size.name for axis, size in uses if axis == 0}

    def joined(shape: InputShape) -> InputShape:
        dynamic = {axis: ranges[size.name] for axis, size in shape.dynamic}
        extents = list(shape.shape)
        for axis, size in dynamic.items():
            wanted = _TYPICAL_BATCH if size.name in batches else _TYPICAL_SIDE
            extents[axis] = min(max(wanted, size.low), size.high)
        return checked(replace(shape, shape=tuple(extents), dynamic=tuple(dynamic.items())))

    return list(map(joined, shapes))


def checked(shape: InputShape) -> InputShape:
    if not 1 <= math.prod(shape.shape) <= MAX_ELEMENTS:
        spelled = spell_shape(shape.shape)[:200]
        raise TensmithError(f"{spelled} must have from 1 to {MAX_ELEMENTS:,} elements")
    return shape


def spell_shape(shape: Sequence[int | str]) -> str:
    sizes = (f"({size})" if isinstance(size, str) else str(size) for size in shape)
    return "x".join(sizes) or "scalar"
