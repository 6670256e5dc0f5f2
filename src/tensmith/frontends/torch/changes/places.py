"""The places where Python keeps a model's state: namespaces, containers, slots and arrays.

Each is read as a dict, and remembers what it held `before`, so one comparison and one way to undo
a change serve them all.
"""

import contextvars
import types
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from tensmith.frontends.torch.changes.fingerprint import dict_words, field_words

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
# Told apart by spelling, for which 0.0 is not -0.0 and NaN is NaN.
SCALARS = (bool, int, float, complex, type(None), np.generic, range, torch.device)
CONTAINERS = (tuple, list, deque, set, frozenset, dict)

Contents: TypeAlias = dict[Any, Any]


class Place:
    is_sequence = False  # Its keys are positions or members, and mean nothing to a user.

    def __init__(self, target: Any, label: str) -> None:
        self.target, self.label = target, label
        self.before = self.read()

    def read(self) -> Contents:
        raise NotImplementedError

    def write(self, entries: Mapping[Any, Any]) -> None:
        """Sets these entries, and deletes those that are `MISSING`."""
        raise NotImplementedError

    def keys(self, *readings: Contents) -> list[Any]:
        """The keys that the model's code may have used, present or not."""
        return list({key: None for reading in readings for key in reading})

    def words(self) -> Sequence[int] | None:
        """The words of the target that show any change. None if only reading it does."""
        return None

    def name(self, key: Any) -> str:
        return self.label if self.is_sequence else f"{self.label}.{key}"


@dataclass(frozen=True, eq=False)
class Write:
    place: Place
    key: Any
    old: Any
    new: Any

    @property
    def slot(self) -> tuple[Place, Any]:
        return self.place, self.key

    @property
    def name(self) -> str:
        return self.place.name(self.key)

    def inverse(self) -> "Write":
        return Write(self.place, self.key, self.new, self.old)


def apply(writes: Iterable[Write]) -> None:
    entries = defaultdict[Place, Contents](dict)
    for write in writes:
        entries[write.place][write.key] = write.new
    for place, changes in entries.items():
        place.write(changes)


class Table(Place):
    """A dict, any entry of which may matter, and their order too."""

    def read(self) -> Contents:
        return dict(self._kind().items(self.target))

    def write(self, entries: Mapping[Any, Any]) -> None:
        for key, value in entries.items():
            if value is not MISSING:
                self._kind().__setitem__(self.target, key, value)
            elif dict.__contains__(self.target, key):
                self._kind().__delitem__(self.target, key)

    def words(self) -> Sequence[int] | None:
        return dict_words(self.target)

    def name(self, key: Any) -> str:
        return f"{self.label}[{key!r}]"

    def _kind(self) -> Any:
        """The class that stores the entries, past any methods of a subclass."""
        return next(x for x in type(self.target).__mro__ if x.__name__ in ("OrderedDict", "dict"))


class Namespace(Table):
    """An instance's attributes, or a module's globals. Only those that are named count."""

    def __init__(self, target: Contents, label: str, names: Container[str]) -> None:
        super().__init__(target, label)
        self.names = names
        self.globals: set[str] = set()  # that code running in this namespace refers to
        self.is_open = False  # to `getattr` and `vars`, which may take any name

    def keys(self, *readings: Contents) -> list[Any]:
        return [key for key in super().keys(*readings) if self.is_named(key)]

    def is_named(self, key: str) -> bool:
        return self.is_open or key in self.globals or key in self.names

    def name(self, key: Any) -> str:
        return f"{self.label}.{key}" if self.label else str(key)


class ClassNamespace(Namespace):
    def __init__(self, kind: type, table: Contents, names: Container[str]) -> None:
        super().__init__(table, kind.__name__, names)
        self._class = kind

    def is_named(self, key: str) -> bool:
        """Includes special methods, which Python calls without naming them."""
        is_special = key.startswith("__") and isinstance(self.target.get(key), types.FunctionType)
        return is_special or (super().is_named(key) and not key.startswith("__"))

    def write(self, entries: Mapping[Any, Any]) -> None:
        for key, value in entries.items():  # through the class, which caches its lookups
            if value is MISSING:
                type.__delattr__(self._class, key)
            else:
                type.__setattr__(self._class, key, value)


class Items(Place):
    """A list or a deque."""

    is_sequence = True

    def read(self) -> Contents:
        return dict(enumerate(self.target))

    def write(self, entries: Mapping[Any, Any]) -> None:
        items = [x for _, x in sorted((self.read() | dict(entries)).items()) if x is not MISSING]
        self.target.clear()
        self.target.extend(items)


class SetItems(Place):
    """A set."""

    is_sequence = True

    def read(self) -> Contents:
        return {member: member for member in self.target}

    def write(self, entries: Mapping[Any, Any]) -> None:
        self.target.difference_update(entries)
        self.target.update(member for member in entries.values() if member is not MISSING)


class Fields(Place):
    """What an object holds outside any dict: its class, its slots, a closure's variable."""

    def __init__(self, target: object, label: str, fields: Mapping[str, Any]) -> None:
        self._descriptors = fields
        super().__init__(target, label)

    def read(self) -> Contents:
        contents = {}
        for key, descriptor in self._descriptors.items():
            try:
                contents[key] = descriptor.__get__(self.target)
            except (AttributeError, ValueError):  # an empty slot, or cell
                continue
        return contents

    def write(self, entries: Mapping[Any, Any]) -> None:
        for key, value in entries.items():
            if value is MISSING:
                self._descriptors[key].__delete__(self.target)
            else:
                self._descriptors[key].__set__(self.target, value)

    def words(self) -> Sequence[int] | None:
        return field_words(self.target, (x for x in self.before.values() if x is not None))

    def name(self, key: Any) -> str:
        return self.label if isinstance(self.target, types.CellType) else super().name(key)


class Elements(Place):
    """A NumPy array, or another buffer."""

    is_sequence = True

    def read(self) -> Contents:
        array = np.asarray(self.target)
        return {"shape": array.shape, "bytes": array.tobytes()}

    def write(self, entries: Mapping[Any, Any]) -> None:
        array = np.asarray(self.target)
        if (data := entries.get("bytes")) and data != array.tobytes():
            array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


class ThreadLocal(Namespace):
    def read(self) -> Contents:
        return dict(vars(self.target))

    def write(self, entries: Mapping[Any, Any]) -> None:
        Table(vars(self.target), self.label).write(entries)

    def words(self) -> None:
        return None


class Setting(Place):
    """A value behind a getter and a setter, such as PyTorch's default dtype."""

    is_sequence = True

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], Any], label: str) -> None:
        self._put = put
        super().__init__(get, label)

    def read(self) -> Contents:
        return {"value": self.target()}

    def write(self, entries: Mapping[Any, Any]) -> None:
        self._put(entries["value"])


def context_variable(variable: contextvars.ContextVar[Any]) -> Setting:
    def get() -> Any:
        try:
            return variable.get()
        except LookupError:
            return MISSING

    return Setting(get, variable.set, variable.name)


def is_same(old: Any, new: Any, places: Mapping[int, Place]) -> bool:
    """Whether code would take `new` as it took `old`. `places` knows what `old` held, by its id."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, str | bytes):
        return bool(old == new)
    if isinstance(old, SCALARS):
        return repr(old) == repr(new)
    if isinstance(old, types.MethodType):
        return old.__func__ is new.__func__ and old.__self__ is new.__self__
    if type(old) not in CONTAINERS or len(held := _held(old, places)) != len(new):
        return False
    if isinstance(old, set | frozenset):
        return bool({*held.values()} == new)
    if isinstance(old, dict) and list(held) != list(new):
        return False
    values = new.values() if isinstance(new, dict) else new
    return all(is_same(a, b, places) for a, b in zip(held.values(), values, strict=True))


def _held(container: Any, places: Mapping[int, Place]) -> Contents:
    if id(container) in places:
        return places[id(container)].before
    return container if isinstance(container, dict) else dict(enumerate(container))
