"""The hook into builds for `tensmith profile --instrument`."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tensmith.core.forking import fork_safe
from tensmith.runtime.observing import AccessSite


@dataclass
class Listing:
    """Shows a row for each site of each kernel, once."""

    show: Callable[[str], None]
    gpu: str | None = None  # With one, it lists what that GPU's compiler makes, and nothing else.
    _shown: set[str] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=lambda: fork_safe(threading.Lock()))

    def add(self, names: Sequence[str], sites: Iterable[AccessSite]) -> None:
        """`names` are by step."""
        with self._lock:
            for row in (f"{names[site.step]} {site.label}" for site in sites):
                if row not in self._shown:
                    self.show(f"{len(self._shown)} {row}")
                    self._shown.add(row)


class ByteCount:
    """Has each build for the CPU count the bytes at its sites."""


instruments: list[Listing | ByteCount] = []


def listing() -> Listing | None:
    return next((x for x in instruments if isinstance(x, Listing)), None)


def counts_bytes() -> bool:
    return any(isinstance(x, ByteCount) for x in instruments)
