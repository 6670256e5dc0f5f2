"""Guards: checks, before each call, that the Python state a trace may have read is unchanged."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tensmith.frontends.torch import internals
from tensmith.frontends.torch.changes.fingerprint import fetch_order, gather, length_words, locate
from tensmith.frontends.torch.changes.places import (
    MISSING,
    Items,
    Namespace,
    Place,
    SetItems,
    Setting,
    Table,
    is_same,
)
from tensmith.frontends.torch.changes.reach import Reach

EVERY_KEY: Any = type("EveryKey", (), {"__contains__": lambda self, key: True})()


class Guards:
    """Compares most places in bulk, and reads only one that seems to differ."""

    def __init__(self, reach: Reach, ignored: Mapping[Place, Collection[Any]]) -> None:
        """`ignored` has the entries that the model overwrites, and does not depend on."""
        self._by_target, self._objects, self._ignored = reach.by_target, reach.objects, ignored
        self._written = {id(place.target) for place in ignored}  # An equal one would not be.
        self._polled: list[Place] = []  # read for each call
        self._sequences: list[Place] = []
        self._sets: list[Place] = []  # Equality compares these without touching their members.
        self._owners: list[Place] = []  # of each word
        self._settings: list[tuple[Callable[[], object], object, Place]] = []
        words = [np.empty(0, np.int64)]
        idle = {id(x) for module in reach.modules for x in internals.idle_tables(module)}
        for place in reach.places:
            if ignored.get(place) is EVERY_KEY or id(place.target) in idle:
                continue
            is_sequence = isinstance(place, Items | SetItems) and place not in ignored
            if (numbers := _words_if_empty(place) if is_sequence else place.words()) is not None:
                self._owners += [place] * len(numbers)
                words.append(locate([id(place.target)], numbers))
            elif isinstance(place, Setting):
                self._settings.append((place.target, place.before["value"], place))
            elif is_sequence and _holds_names(place):
                self._sets.append(place)
            elif is_sequence:
                self._sequences.append(place)
            else:
                self._polled.append(place)
        order = fetch_order(indices := np.concatenate(words))
        self._words, self._owners = indices[order], [self._owners[n] for n in order]
        self._targets = [place.target for place in self._sequences]
        self._items = _held([place.before.values() for place in self._sequences])
        self._set_targets = [place.target for place in self._sets]
        self._members = [set(place.before) for place in self._sets]
        self._stamp: bytes | None = None  # the words, just before their places were last compared

    def failure(self) -> tuple[Place, Any] | None:
        """An entry that has changed, if any has."""
        words = gather(self._words)
        stamp, suspects = words.tobytes(), self._polled
        if stamp != (known := self._stamp):
            numbers = np.flatnonzero(words != np.frombuffer(known, words.dtype)) if known else ()
            owners = [self._owners[n] for n in numbers] if known else self._owners
            suspects = [*dict.fromkeys([*suspects, *owners])]
        for get, value, place in self._settings:
            if get() is not value:
                suspects = [*suspects, place]
        members, items = self._members, self._items
        if self._set_targets != members:
            suspects, members = [*suspects, *self._sets], list(map(set, self._set_targets))
        if self._targets and _outline(self._targets) != items[0]:
            suspects = [*suspects, *self._sequences]
            items = _held(self._targets)
        for place in suspects:
            if (key := self._changed_key(place)) is not MISSING:
                return place, key
        self._stamp, self._members, self._items = stamp, members, items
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


def _words_if_empty(place: Place) -> Sequence[int] | None:
    kind = type(place.target)
    return length_words(kind) if kind in (list, set) and not place.before else None


def _holds_names(place: Place) -> bool:
    """Whether it is a set of strings or classes, for which equal means interchangeable."""
    return type(place.target) is set and all(isinstance(x, str | type) for x in place.before)


def _held(sequences: list[Any]) -> tuple[list[int], list[Any]]:
    """An outline, and the items, which keeps their addresses from being used again."""
    copies = list(map(list, sequences))
    return _outline(copies), copies


def _outline(sequences: list[Any]) -> list[int]:
    return [*map(len, sequences), *map(id, chain.from_iterable(sequences))]
