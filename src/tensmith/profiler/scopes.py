"""Scopes and states, which name regions of the user's code in a profile."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Self, TypeVar, cast

from tensmith.errors import TensmithError
from tensmith.profiler import recording, tree
from tensmith.profiler.recorder import RECORDER
from tensmith.profiler.stacks import DEEPEST, SCOPES, STATES, Names
from tensmith.profiler.tree import Value
from tensmith.profiler.user_metrics import checked_metrics

Function = TypeVar("Function", bound=Callable[..., Any])

_IDS = itertools.count()
# What this thread has begun with `enter_scope`, and when it began each `cpu_timed_scope`.
_ENTERED: ContextVar[tuple[tuple[int, str], ...]] = ContextVar("entered", default=())
_TIMERS: ContextVar[tuple[tuple[object, int], ...]] = ContextVar("timers", default=())


class scope:
    """Names what runs inside, as a `with` block or a decorator.

    Numbers in `metrics` are added up over its entries, and of a text the last is kept.
    """

    def __init__(self, name: str, metrics: Mapping[str, Any] | None = None) -> None:
        self.name = _checked_name(name)
        self._metrics = {} if metrics is None or _is_traced() else checked_metrics(metrics)

    def __enter__(self) -> Self:
        if not _is_traced():
            _enter(self.name, self._metrics)
        return self

    def __exit__(self, *error: object) -> None:
        if not _is_traced():
            _exit(self.name, {})

    def __call__(self, function: Function) -> Function:
        return wrapped(lambda: self, function)


class cpu_timed_scope(scope):
    """A scope that also records its wall time, with all that is inside, as `cpu_time`."""

    def __init__(self, name: str, metrics: Mapping[str, Any] | None = None) -> None:
        super().__init__(name, metrics)
        if any(key.partition("(")[0].strip() == "cpu_time" for key in self._metrics):
            raise TensmithError("a cpu_timed_scope measures the metric 'cpu_time' itself")

    def __enter__(self) -> Self:
        if not _is_traced():
            _TIMERS.set((*_TIMERS.get(), (self, recording.now())))
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        if _is_traced():
            return
        timers = _TIMERS.get()
        own = [timer for timer in timers if timer[0] is self]
        if own:  # unless it was entered in another thread
            _TIMERS.set(tuple(timer for timer in timers if timer is not own[-1]))
            _exit(self.name, {f"{tree.CPU_TIME}(exc)": recording.now() - own[-1][1]})


class state:
    """Puts a node of this name just above each kernel, below all scopes. The innermost counts."""

    def __init__(self, name: str) -> None:
        self.name = _checked_name(name)

    def __enter__(self) -> Self:
        enter_state(self.name)
        return self

    def __exit__(self, *error: object) -> None:
        exit_state()

    def __call__(self, function: Function) -> Function:
        return wrapped(lambda: self, function)


def enter_state(name: str) -> None:
    if not _is_traced():
        STATES.set((*STATES.get(), _checked_name(name)))


def exit_state() -> None:
    if not _is_traced():
        STATES.set(STATES.get()[:-1])


def enter_scope(name: str, *, metrics: Mapping[str, Any] | None = None) -> int | None:
    """Begins a scope that `exit_scope` ends. It returns an id, if a profile is running."""
    if _is_traced():
        return None
    name, number = _checked_name(name), next(_IDS)
    _enter(name, {} if metrics is None else checked_metrics(metrics))
    _ENTERED.set((*_ENTERED.get(), (number, name)))
    return number if RECORDER.recordings else None


def exit_scope(name: str | None = None, *, metrics: Mapping[str, Any] | None = None) -> int | None:
    """Adds `metrics` to the scope that `enter_scope` began last, ends it, and returns its id."""
    if _is_traced():
        return None
    if not _ENTERED.get():
        if RECORDER.recordings:
            raise TensmithError("exit_scope has no enter_scope before it in this thread")
        return None
    *outer, (number, innermost) = _ENTERED.get()
    if name and name != innermost:
        raise TensmithError(f"cannot exit the scope {name!r}: the innermost is {innermost!r}")
    _exit(innermost, {} if metrics is None else checked_metrics(metrics))
    _ENTERED.set(tuple(outer))
    return number if RECORDER.recordings else None


def wrapped(block: Callable[[], AbstractContextManager[Any]], function: Function) -> Function:
    """The function or coroutine, run inside `with block()`."""
    if not callable(function):
        raise TensmithError(f"only a function can be decorated, got {function!r:.80}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TensmithError(
            f"a scope around the generator {function.__name__} would end before it runs: "
            "use a `with` block inside it"
        )

    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            return function(*args, **kwargs)
        with block():
            return function(*args, **kwargs)

    async def wait(*args: Any, **kwargs: Any) -> Any:
        with block():
            return await function(*args, **kwargs)

    wrapper = wait if inspect.iscoroutinefunction(function) else call
    return cast(Function, functools.wraps(function)(wrapper))


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TensmithError(f"a scope's name must be a string, got {type(name).__name__}")
    return name or "(no name)"  # Hatchet fails on an empty one.


def _is_traced() -> bool:
    """Whether Dynamo is tracing. It would give up on a function in which a scope acted."""
    compiler: Any = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_dynamo_compiling") and bool(compiler.is_dynamo_compiling())


def _enter(name: str, metrics: Mapping[str, Value]) -> None:
    outer = SCOPES.get()
    _move(outer, (*outer, name), metrics)


def _exit(name: str, metrics: Mapping[str, Value]) -> None:
    # A generator may leave its scope after others have been entered, or in another thread.
    names = SCOPES.get()
    if name not in names:
        return
    last = len(names) - 1 - names[::-1].index(name)
    if metrics and last < DEEPEST:
        RECORDER.annotate(names[: last + 1], metrics)
    _move(names, names[:last] + names[last + 1 :], None)


def _move(old: Names, new: Names, metrics: Mapping[str, Value] | None) -> None:
    SCOPES.set(new)
    if RECORDER.recordings and max(len(old), len(new)) <= DEEPEST:
        RECORDER.move(old, new, metrics)
