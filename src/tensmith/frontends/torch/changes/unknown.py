"""A symbolic value for Python state that differs from call to call, to learn if it matters."""

import sys
import threading
from collections.abc import Callable, Container, Hashable, Mapping
from types import CodeType
from typing import Any, NoReturn

_MAX_TESTS = 10_000  # Past them, it is taken to end a loop.


class Path:
    """One way through the branches that test unknown values. A branch not in `taken` is false."""

    def __init__(self, taken: Mapping[Hashable, bool]) -> None:
        self.taken, self._given = dict(taken), len(taken)
        self.needed_value = False  # A use needed the real value, even if the error was caught
        self._tests = 0

    def answer(self, branch: Hashable) -> bool:
        self._tests += 1
        if self._tests > _MAX_TESTS:
            self.fail()
        return self.taken.setdefault(branch, False)

    def fail(self) -> NoReturn:
        self.needed_value = True
        raise TypeError("this value changes from call to call")

    def forks(self) -> list["Path"]:
        """The paths that part from this one at a branch which it was the first to meet."""
        branches = list(self.taken.items())
        ends = range(self._given, len(branches))
        return [Path({**dict(branches[:n]), branches[n][0]: True}) for n in ends]


class Unknown:
    """An unknown value, as is all that is computed from it. It can be printed and tested."""

    __slots__ = ("_path",)

    def __init__(self, path: Path) -> None:
        self._path = path

    def __bool__(self) -> bool:
        caller = sys._getframe(1)
        return self._path.answer((caller.f_code, caller.f_lasti))

    def __getattr__(self, name: str) -> "Unknown":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __format__(self, spec: str) -> str:
        return "?"

    def _same(self, *args: Any, **kwargs: Any) -> "Unknown":
        return self

    def _changed(self, *args: Any, **kwargs: Any) -> None:
        """Returns None, as a hook may end in `return features.append(y)`."""

    append = appendleft = extend = insert = add = update = clear = _changed

    def _needed(self, *args: Any) -> NoReturn:
        self._path.fail()


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "round", "call", "next")
for _name in (*_BINARY, *(f"r{x}" for x in _BINARY), *_OTHERS, "getitem", "setitem", "contains"):
    setattr(Unknown, f"__{_name}__", Unknown._same)
for _name in ("index", "int", "float", "len", "iter", "hash"):
    setattr(Unknown, f"__{_name}__", Unknown._needed)


def unknown_to(
    callers: Container[CodeType], function: Callable[..., Any], unknown: Unknown
) -> Callable[..., Any]:
    """Makes a function such as `time.time` unknown to these callers in this thread only."""
    thread = threading.get_ident()

    def patched(*args: Any, **kwargs: Any) -> Any:
        is_model = threading.get_ident() == thread and sys._getframe(1).f_code in callers
        return unknown if is_model else function(*args, **kwargs)

    return patched
