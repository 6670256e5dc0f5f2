"""The sizes of grids and of tiles."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from tensmith.errors import TensmithError

MOST_PLACES = 2**31 - 1


def cdiv(x: Any, y: Any) -> Any:
    """The quotient, rounded up."""
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    """The least one that is not below `n`."""
    return 1 << max(0, int(n) - 1).bit_length()


def extents_of(name: str, grid: Any, arguments: Mapping[str, Any], symbolic: type) -> list[Any]:
    """All three. While a model is traced, an extent may be of the type `symbolic`."""
    extents = grid(dict(arguments)) if callable(grid) else grid
    if not isinstance(extents, (tuple, list)) or not 1 <= len(extents) <= 3:
        raise TensmithError(
            f"the grid of {name} must be a tuple of one to three integers, got {extents!r:.80}"
        )
    places = 1
    for extent in extents:
        if isinstance(extent, (int, Integral)) and int(extent) >= 0:
            places *= max(1, int(extent))
        elif not isinstance(extent, symbolic):
            raise TensmithError(f"the grid of {name} has an extent of {extent!r:.80}")
    if places > MOST_PLACES:
        raise TensmithError(f"the grid of {name} is over the limit of {MOST_PLACES:,} programs")
    return [*extents, 1, 1][:3]
