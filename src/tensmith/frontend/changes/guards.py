"""Checks before each call that the Python state which a trace may have read is as it was."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import numpy as np

from tensmith.frontend.changes.fingerprint import gather, locate
from tensmith.frontend.changes.places import (
    MISSING,
    Items,
    Members,
    Namespace,
    Place,
    Table,
    is_same,
)
from tensmith.frontend.changes.reach import Reach

EVERY_KEY: Any = type("EveryKey", (), {"__contains__": lambda self, key: True})()


class Guards:
    """Most places are compared in bulk, and only one that seems to differ is read."""

    def __init__(self, reach: Reach, ignored: Mapping[Place, Collection[Any]]) -> None:
        """`ignored` has the entries that the model overwrites, and does not depend on."""
        self._by_target, self._objects, self._ignored = reach.by_target, reach.objects, ignored
        self._written = {id(place.target) for place in ignored}  # An equal one would not be.
        self._polled: list[Place] = []  # read for each call
        self._sequences: list[Place] = []
        self._owners: list[Place] = []  # of each word
        words = [np.empty(0, np.int64)]
        for place in reach.places:
            if ignored.get(place) is EVERY_KEY:
                continue
            if isinstance(place, Items | Members) and place not in ignored:
                self._sequences.append(place)
            elif (numbers := place.words()) is None:
                self._polled.append(place)
            else:
                self._owners += [place] * len(numbers)
                words.append(locate([id(place.target)], numbers))
        order = np.argsort(indices := np.concatenate(words))
        self._words, self._owners = indices[order], [self._owners[n] for n in order]
        self._targets = [place.target for place in self._sequences]
        self._items = _held([place.before.values() for place in self._sequences])
        self._stamp: bytes | None = None  # the words, just before their places were last compared

    def failure(self) -> tuple[Place, Any] | None:
        """An entry that has changed, if any has."""
        words = gather(self._words)
        stamp, suspects = words.tobytes(), self._polled
        if stamp != (known := self._stamp):
            numbers = np.flatnonzero(words != np.frombuffer(known, words.dtype)) if known else ()
            owners = [self._owners[n] for n in numbers] if known else self._owners
            suspects = [*dict.fromkeys([*suspects, *owners])]
        items = self._items
        if _outline(self._targets) != items[0]:
            suspects = [*suspects, *self._sequences]
            items = _held(self._targets)
        for place in suspects:
            if (key := self._changed_key(place)) is not MISSING:
                return place, key
        self._stamp, self._items = stamp, items
        return None

    def _is_foreign_class(self, key: object) -> bool:
        return isinstance(key, type) and id(key) not in self._objects

    def _changed_key(self, place: Place) -> Any:
        before, now = place.before, place.read()
        ignored = self._ignored.get(place, ())
        # A library's registry grows as other models are loaded.
        now = {k: v for k, v in now.items() if k in before or not self._is_foreign_class(k)}
        keys = [key for key in place.keys(before, now) if key not in ignored]
        for key in keys:
            old, new = before.get(key, MISSING), now.get(key, MISSING)
            if old is not new:
                if id(old) in self._written or not is_same(old, new, self._by_target):
                    return key
                if isinstance(new, list | dict | set | tuple) and place not in self._polled:
                    self._polled = [*self._polled, place]  # No word shows a change inside `new`.
        if isinstance(place, Table) and not isinstance(place, Namespace):
            order = (key for key in now if key not in ignored)
            return next((a for a, b in zip(keys, order, strict=True) if a != b), MISSING)
        return MISSING


def _held(sequences: list[Any]) -> tuple[list[int], list[Any]]:
    """An outline, and the items, which keeps their addresses from being used again."""
    copies = list(map(list, sequences))
    return _outline(copies), copies


def _outline(sequences: list[Any]) -> list[int]:
    return [*map(len, sequences), *map(id, chain.from_iterable(sequences))]
