"""`scope`, which names a region of the user's code in a profile."""

import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from tensmith.errors import TensmithError
from tensmith.profiler import tree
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
        self._name = name or "(no name)"  # Hatchet fails on an empty one.
        self._metrics = {} if metrics is None or _is_traced() else _checked(metrics)

    def __enter__(self) -> None:
        if not _is_traced():
            _move(outer := SCOPES.get(), (*outer, self._name), self._metrics)

    def __exit__(self, *error: object) -> None:
        # A generator may leave its scope after others have been entered, or in another thread.
        names = () if _is_traced() else SCOPES.get()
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
            if _is_traced():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = wait if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))


def _is_traced() -> bool:
    """Whether Dynamo is tracing. It would give up on a function in which a scope acted."""
    compiler: Any = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_dynamo_compiling") and bool(compiler.is_dynamo_compiling())


def _move(old: Names, new: Names, metrics: Mapping[str, Value] | None) -> None:
    SCOPES.set(new)
    if RECORDER.recordings and max(len(old), len(new)) <= DEEPEST:
        RECORDER.move(old, new, metrics)


def _checked(metrics: object) -> dict[str, Value]:
    if not isinstance(metrics, Mapping):
        raise TensmithError(f"a scope's metrics must be a dict, got {type(metrics).__name__}")
    checked: dict[str, Value] = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or RESERVED.fullmatch(name):
            raise TensmithError(f"{name!r} cannot be the name of a scope's metric")
        if getattr(value, "ndim", None) == 0:  # of NumPy or PyTorch
            value = value.item()
        if isinstance(value, numbers.Real):
            number: Any = value
            if abs(number) < 1e99:  # A loss may be NaN, which is no cause to stop.
                is_whole = isinstance(value, numbers.Integral) and abs(number) < 2**53
                checked[name] = int(number) if is_whole else float(number)
        elif isinstance(value, str) and not name.startswith((tree.FLOPS, tree.BYTES)):
            checked[name] = value
        else:
            raise TensmithError(f"metric {name!r} must be a number, got {value!r}")
    return checked
