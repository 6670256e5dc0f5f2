"""Refuses a model that does not fit a small part, and says what fills it."""

from collections.abc import Iterable
from typing import NamedTuple

from tensmith.core.units import spell_bytes
from tensmith.errors import TensmithError

ADDRESSABLE = (1 << 31) - 1
_MOST_NAMED = 8


class Budget(NamedTuple):
    ram: int = ADDRESSABLE
    flash: int = ADDRESSABLE

    def limited(self, ram: int | None, flash: int | None) -> "Budget":
        return Budget(ram or self.ram, flash or self.flash)

    def holds(self, needed: "Budget") -> bool:
        return needed.ram <= self.ram and needed.flash <= self.flash


def check_fit(
    part: str,
    has: Budget,
    needed: Budget,
    weights: int,
    peak: Iterable[tuple[int, str]],
    is_partial: bool = False,
    advice: str = "",
) -> None:
    """`peak` has the bytes and a description of each thing in RAM. `advice` is for too little."""
    problems, least = [], "at least " * is_partial
    if needed.flash > has.flash:
        problems.append(
            f"it needs {least}{_exactly(needed.flash)} of flash, and has {_exactly(has.flash)}. "
            f"The weights take {spell_bytes(weights)}"
        )
    if needed.ram > has.ram:
        held = sorted(peak, key=lambda entry: -entry[0])
        if rest := held[_MOST_NAMED:]:
            held[_MOST_NAMED:] = [(sum(size for size, _ in rest), f"{len(rest)} more")]
        problems.append(
            f"it needs {least}{_exactly(needed.ram)} of RAM, and has {_exactly(has.ram)}. "
            "At the peak, that holds:"
            + "".join(f"\n  {spell_bytes(size):>10}  {what}" for size, what in held if size)
            + f"\n{advice}" * bool(advice)
        )
    if problems:
        raise TensmithError(f"the model does not fit {part}: " + "\nAlso, ".join(problems))


def _exactly(count: int) -> str:
    return f"{spell_bytes(count)} ({count:,} bytes)" if count >= 1024 else f"{count} bytes"
