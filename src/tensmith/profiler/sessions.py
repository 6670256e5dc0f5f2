"""Starts, pauses and ends profiles, which Proton calls sessions."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from tensmith.errors import TensmithError
from tensmith.profiler.recorder import RECORDER
from tensmith.profiler.recording import Recording
from tensmith.profiler.scopes import wrapped

DEFAULT_PROFILE_NAME = "tensmith"

# Proton's names for the libraries that time whole kernels. Our runtime does that itself.
_BACKENDS = ("cupti", "rocprofiler", "roctracer")


def start(
    name: str | os.PathLike[str] | None = None,
    *,
    context: str = "shadow",
    data: str = "tree",
    backend: str | None = None,
    mode: str | None = None,
    hook: str | None = None,
) -> int:
    """Starts a profile for `NAME.hatchet` or `NAME.chrome_trace`, and returns its session's id.

    If that file is being recorded already, its session is activated.
    """
    check_backend(backend, mode)
    name = DEFAULT_PROFILE_NAME if name is None else name
    return RECORDER.begin(Recording(name, context, data, hook))


def check_backend(backend: object, mode: object) -> None:
    if backend is not None and backend not in _BACKENDS:
        raise TensmithError(
            f"there is no backend {backend!r}: whole kernels are timed, under any of the names "
            f"{', '.join(_BACKENDS)}. To look inside them, see `tensmith profile --instrument`"
        )
    if mode:
        raise TensmithError(f"there is no mode {mode!r}: whole kernels are timed, so leave it out")


def activate(session: int | None = None) -> None:
    """Resumes one session, or all."""
    RECORDER.set_active(RECORDER.select(session), True)


def deactivate(session: int | None = None, flushing: bool = False) -> None:
    """Stops the clock of one session or of all, in every thread. No record waits for `flushing`."""
    RECORDER.set_active(RECORDER.select(session), False)


def finalize(session: int | None = None, output_format: str | None = "") -> None:
    """Ends and writes one session, or all that `start` began. Python's exit does the rest."""
    if session is None:
        ending = [recording for recording in RECORDER.recordings if not recording.is_outermost]
    elif RECORDER.has_ended(session):
        return
    else:
        ending = RECORDER.select(session)
    for recording in ending:
        if output_format and f".{output_format}" != recording.path.suffix:
            raise TensmithError(
                f"{recording.path.name} cannot be written as {output_format!r}: "
                "a tree's format is hatchet, and a trace's is chrome_trace"
            )
    RECORDER.end(ending)


def profile(
    func: Callable[..., Any] | None = None,
    *,
    name: str | os.PathLike[str] | None = None,
    context: str = "shadow",
    data: str = "tree",
    backend: str | None = None,
    mode: str | None = None,
    hook: str | None = None,
) -> Callable[..., Any]:
    """A decorator: a session is active while the function runs, and `finalize` writes it."""
    calls: list[int] = []  # the session of each that is in progress

    @contextlib.contextmanager
    def active() -> Iterator[None]:
        session = start(name, context=context, data=data, backend=backend, mode=mode, hook=hook)
        calls.append(session)
        try:
            yield
        finally:
            calls.remove(session)
            if session not in calls and not RECORDER.has_ended(session):
                deactivate(session)

    decorate = functools.partial(wrapped, active)
    return decorate if func is None else decorate(func)
