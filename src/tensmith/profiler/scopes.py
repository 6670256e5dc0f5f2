"""`scope`."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from tensmith.errors import TensmithError
from tensmith.profiler.context import DEEPEST, SCOPES, Names
from tensmith.profiler.recorder import RECORDER
from tensmith.profiler.tree import RESERVED, Value

Function = TypeVar("Function", bound=Callable[..., Any])


class scope:
    """Names what runs inside, as a `with` block or a decorator.

    Numbers in `metrics` are added up over its entries, and of a text the last is kept.
    """

    def __init__(self, name: str, metrics: Mapping[str, Any] | None = None) -> None:
        if not isinstance(name, str):
            raise TensmithError(f"a scope's name must be a string, got {type(name).__name__}")
        self._name, self._metrics = name, {} if metrics is None else _checked(metrics)

    def __enter__(self) -> None:
        _move(outer := SCOPES.get(), (*outer, self._name), self._metrics)

    def __exit__(self, *error: object) -> None:
        # A generator may leave its scope after others have been entered, or in another thread.
        names = SCOPES.get()
        if self._name in names:
            last = len(names) - 1 - names[::-1].index(self._name)
            _move(names, names[:last] + names[last + 1 :], None)

    def __call__(self, function: Function) -> Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TensmithError(
                f"a scope around the generator {function.__name__} would end before it runs: "
                "use a `with` block inside it"
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = wait if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))


def _move(old: Names, new: Names, metrics: Mapping[str, Value] | None) -> None:
    SCOPES.set(new)
    if RECORDER.recordings and max(len(old), len(new)) <= DEEPEST:
        RECORDER.move(old, new, metrics)


def _checked(metrics: object) -> dict[str, Value]:
    if not isinstance(metrics, Mapping):
        raise TensmithError(f"a scope's metrics must be a dict, got {type(metrics).__name__}")
    checked: dict[str, Value] = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or name in RESERVED:
            raise TensmithError(f"{name!r} cannot be the name of a scope's metric")
        if getattr(value, "ndim", None) == 0:  # of NumPy or PyTorch
            value = value.item()
        if isinstance(value, numbers.Integral):
            value = int(value)
        elif isinstance(value, numbers.Real) and math.isfinite(value):
            value = float(value)
        elif isinstance(value, numbers.Real):  # A loss may be NaN, which is no cause to stop.
            continue
        elif not isinstance(value, str):
            raise TensmithError(f"metric {name!r} must be a number or a string, got {value!r}")
        checked[name] = value
    return checked
