"""Passes what the process does on to the profiles that are running."""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensmith.core.forking import fork_safe
from tensmith.errors import TensmithError
from tensmith.profiler.attaching import Attachments
from tensmith.profiler.recording import EagerCall, Recording
from tensmith.profiler.stacks import Names
from tensmith.profiler.tree import Launch, Value
from tensmith.profiler.user_metrics import described_launch
from tensmith.runtime.launch_hooks import launch_hooks
from tensmith.runtime.observing import Detail, Timing, observers


class _Pauses(threading.local):
    depth = 0


class _Current(threading.local):
    launch: Launch | None = None


class Recorder:
    """Holds the running profiles. Each is a session, whose id counts from 0 in a process."""

    def __init__(self) -> None:
        self.recordings: tuple[Recording, ...] = ()
        self._sessions: dict[Recording, int] = {}
        self._next_session, self._current = 0, _Current()
        self._pauses, self._lock = _Pauses(), fork_safe(threading.RLock())
        self._eager = Attachments(self.is_listening, self._record_operator)

    def begin(self, recording: Recording) -> int:
        """Starts it, or resumes the profile that has its file. Returns the session's id."""
        with self._lock:
            for other in self.recordings:
                if other.path != recording.path or other.is_outermost:
                    continue
                if (other.context, other.hook) != (recording.context, recording.hook):
                    raise TensmithError(
                        f"{recording.path} is being recorded already, with another context or "
                        "hook: finalize it first"
                    )
                self.set_active([other], True)
                return self._sessions[other]
            if not self.recordings:
                self._eager.begin()
                observers.append(self)
                atexit.register(self._end_all)
            recording.begin()
            self.recordings += (recording,)
            self._sessions[recording] = self._next_session
            self._next_session += 1
            self._update_hook()
            self._eager.attach()
            return self._sessions[recording]

    def select(self, session: int | None) -> list[Recording]:
        """The profile of one session, or all with None."""
        if session is None:
            return list(self.recordings)
        with self._lock:
            found = [recording for recording, own in self._sessions.items() if own == session]
        if not found or isinstance(session, bool):
            raise TensmithError(
                f"Session has not been initialized: {session!r}. "
                "Give an id that start returned, and that is not finalized"
            )
        return found

    def has_ended(self, session: int) -> bool:
        with self._lock:
            return session in range(self._next_session) and session not in self._sessions.values()

    def end(self, recordings: Sequence[Recording]) -> None:
        """Stops the profiles and writes each, even if another fails."""
        with self._lock:
            ending = [recording for recording in self.recordings if recording in recordings]
            for recording in ending:
                recording.clock.stop()
            self._forget(ending)
        with contextlib.ExitStack() as stack:
            for recording in ending:
                stack.callback(recording.write)

    def set_active(self, recordings: Sequence[Recording], is_active: bool) -> None:
        for recording in recordings:
            (recording.clock.resume if is_active else recording.clock.stop)()
        self._update_hook()
        (self._eager.attach if self.is_listening() else self._eager.detach)()

    def is_listening(self) -> bool:
        return self.detail() is not Detail.NONE

    def detail(self) -> Detail:
        detail = Detail.NONE
        for recording in () if self._pauses.depth else self.recordings:
            if recording.clock.is_running:
                detail = max(detail, recording.detail)
        return detail

    def record(self, timing: Timing) -> None:
        for recording in self.recordings:
            recording.add_call(timing, self._current.launch if recording.hook else None)

    @contextlib.contextmanager
    def _launching(self, metadata: Mapping[str, Any]) -> Iterator[None]:
        """Around the launch of a kernel, with what its `launch_metadata` gave."""
        outer, self._current.launch = self._current.launch, described_launch(metadata)
        try:
            yield
        finally:
            self._current.launch = outer

    def annotate(self, scopes: Names, metrics: Mapping[str, Value]) -> None:
        if not self._pauses.depth:
            for recording in self.recordings:
                recording.annotate(scopes, metrics)

    def move(self, old: Names, new: Names, metrics: Mapping[str, Value] | None) -> None:
        """This thread enters a scope or, with no `metrics`, leaves one."""
        if not self._pauses.depth:
            self._eager.attach()
            for recording in self.recordings:
                recording.move(old, new, metrics)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pauses recording in this thread, so that PyTorch's tracers work as without a profile."""
        self._pauses.depth += 1
        try:
            self._eager.detach()
            yield
        finally:
            self._pauses.depth -= 1
            self._eager.attach()

    def _update_hook(self) -> None:
        """Kernels describe their launches only while an active session has the hook."""
        with self._lock:
            hooks = [hook for hook in launch_hooks if hook != self._launching]
            if any(x.hook and x.clock.is_running for x in self.recordings):
                hooks.append(self._launching)
            launch_hooks[:] = hooks

    def _record_operator(self, operator: EagerCall) -> None:
        for recording in self.recordings:
            recording.add_operator(operator)

    def _forget(self, recordings: Sequence[Recording]) -> None:
        self.recordings = tuple(x for x in self.recordings if x not in recordings)
        self._sessions = {x: self._sessions[x] for x in self.recordings}
        self._update_hook()
        if recordings and not self.recordings:
            atexit.unregister(self._end_all)
            observers.clear()
            self._eager.end()

    def _end_all(self) -> None:
        self.end(self.recordings)

    def _after_fork(self) -> None:
        """Drops the profiles in a child, which must not overwrite its parent's file."""
        self._forget(self.recordings)


RECORDER = Recorder()
os.register_at_fork(after_in_child=RECORDER._after_fork)
