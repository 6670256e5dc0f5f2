"""Detects changes to the globals, closure variables and module attributes that a kernel reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensmith.language.dtypes import constexpr

_CONTAINERS = (constexpr, Mapping, np.ndarray, tuple, list, set)


class _Capture(NamedTuple):
    read: Callable[[], Any]
    value: Any
    contents: Sequence[Any]


class Captures:
    """The outer values that a translation took as constants. A change to one invalidates it."""

    def __init__(self) -> None:
        self._captures: dict[tuple[object, str], _Capture] = {}

    def take(self, owner: object, name: str, read: Callable[[], Any]) -> Any:
        value = read()
        self._captures[owner, name] = _Capture(read, value, list(_contents(value)))
        return value

    def are_current(self) -> bool:
        return all(
            read() is value and (not isinstance(value, _CONTAINERS) or _holds(value, contents))
            for read, value, contents in self._captures.values()
        )


def _contents(value: Any) -> Iterator[Any]:
    """All that a container holds, at any depth."""
    if isinstance(value, np.ndarray):
        yield value.tobytes()
        return
    items: Any = ()
    match value:
        case constexpr():
            items = [value.value]
        case Mapping():
            items = [*value, *value.values()]
        case tuple() | list() | set():
            items = value
    for item in items:
        yield item
        yield from _contents(item)


def _holds(container: Any, contents: Sequence[Any]) -> bool:
    """Whether the contents are identical. Equality would take 0.0 for -0.0 and 1 for True."""
    now = list(_contents(container))
    return len(now) == len(contents) and all(
        a is b or (type(a) is type(b) is bytes and a == b)
        for a, b in zip(now, contents, strict=True)
    )
