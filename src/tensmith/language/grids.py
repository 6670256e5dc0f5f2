"""The sizes of grids and of tiles."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from tensmith.errors import TensmithError

MAX_PROGRAMS = 2**31 - 1


def cdiv(x: Any, y: Any) -> Any:
    """The quotient, rounded up."""
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(0, int(n) - 1).bit_length()


def extents_of(name: str, grid: Any, arguments: Mapping[str, Any], symbolic: type) -> list[Any]:
    """The grid's three extents. While a model is traced, one may be of the type `symbolic`."""
    extents = grid(dict(arguments)) if callable(grid) else grid
    if not isinstance(extents, (tuple, list)) or not 1 <= len(extents) <= 3:
        raise TensmithError(
            f"the grid of {name} must be a tuple of one to three integers, got {extents!r:.80}"
        )
    programs = 1
    for extent in extents:
        if isinstance(extent, (int, Integral)) and int(extent) >= 0:
            programs *= max(1, int(extent))
        elif not isinstance(extent, symbolic):
            raise TensmithError(f"the grid of {name} has an extent of {extent!r:.80}")
    if programs > MAX_PROGRAMS:
        raise TensmithError(f"the grid of {name} is over the limit of {MAX_PROGRAMS:,} programs")
    return [*extents, 1, 1][:3]
