"""Passes what the process does on to the profiles that are running."""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence

from tensmith.core.forking import fork_safe
from tensmith.errors import TensmithError
from tensmith.profiler.attaching import Attachments
from tensmith.profiler.context import Names
from tensmith.profiler.recording import EagerCall, Recording
from tensmith.profiler.tree import Value
from tensmith.runtime.observing import Detail, Timing, observers


class _Pauses(threading.local):
    depth = 0


class Recorder:
    """Holds the running profiles: two if `tensmith profile` runs a script that starts one."""

    def __init__(self) -> None:
        self.recordings: tuple[Recording, ...] = ()
        self._pauses, self._lock = _Pauses(), fork_safe(threading.RLock())
        self._eager = Attachments(self.is_listening, self._record_operator)

    def begin(self, recording: Recording) -> None:
        with self._lock:
            if any(
                other.path == recording.path for other in self.recordings if not other.is_outermost
            ):
                raise TensmithError(
                    f"{recording.path} is being recorded already: finalize it first"
                )
            if not self.recordings:
                self._eager.begin()
                observers.append(self)
                atexit.register(self._end_all)
            recording.begin()
            self.recordings += (recording,)
            self._eager.attach()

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

    def set_active(self, is_active: bool) -> None:
        for recording in self.recordings:
            (recording.clock.resume if is_active else recording.clock.stop)()
        (self._eager.attach if is_active else self._eager.detach)()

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
            recording.add_call(timing)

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

    def _record_operator(self, operator: EagerCall) -> None:
        for recording in self.recordings:
            recording.add_operator(operator)

    def _forget(self, recordings: Sequence[Recording]) -> None:
        self.recordings = tuple(x for x in self.recordings if x not in recordings)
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
