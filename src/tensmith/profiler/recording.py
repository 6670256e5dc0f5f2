"""One running profile. Each thread adds to totals of its own, which are joined at the end."""

import os
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensmith.core.forking import fork_safe
from tensmith.errors import TensmithError
from tensmith.profiler import tree
from tensmith.profiler.hatchet import write_hatchet
from tensmith.profiler.stacks import DEEPEST, SCOPES, STATES, Names, python_frames
from tensmith.profiler.steps import StepNames, describe_step
from tensmith.profiler.trace import Timeline
from tensmith.profiler.tree import Launch, ProfileNode, Value
from tensmith.runtime.files import check_writable
from tensmith.runtime.observing import Detail, Timing, Workload

CONTEXTS = ("shadow", "python")
HOOKS = ("triton",)
SUFFIXES = {"tree": ".hatchet", "trace": ".chrome_trace"}  # by kind of data

_MAX_PENDING = 64  # workloads whose totals are not yet in a thread's tree


def now() -> int:
    """Nanoseconds on the runtime's clock."""
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


class EagerCall(NamedTuple):
    """One call of an eager operator."""

    name: str
    start: int
    end: int
    flops: int
    bytes: int
    bits: int
    threads: int


class Clock:
    """Counts the nanoseconds for which a profile has been active."""

    def __init__(self) -> None:
        self._state: tuple[int, int | None] = 0, None  # the count, and since when it has grown

    @property
    def is_running(self) -> bool:
        return self._state[1] is not None

    def read(self) -> int:
        count, since = self._state
        return count if since is None else count + now() - since

    def stop(self) -> None:
        self._state = self.read(), None

    def resume(self) -> None:
        self._state = self.read(), now()


@dataclass(slots=True)
class _Calls:
    nanoseconds: np.ndarray  # for each step
    moved: np.ndarray  # for each site
    declared: ProfileNode  # the metrics of a kernel's `launch_metadata`
    count: int = 0


class _ThreadTotals:
    """What one thread has done. Its lock is only ever contended as the profile ends."""

    def __init__(self, mark: int, is_first: bool, namer: StepNames) -> None:
        self.thread, self.lock = threading.current_thread(), fork_safe(threading.RLock())
        self.root, self.threads = ProfileNode(tree.ROOT), 1
        self.scopes, self._mark, self._is_first = SCOPES.get()[:DEEPEST], mark, is_first
        self.depth, self._namer = 0, namer  # `depth` counts the scopes that it has entered itself.
        # For each scope: its time outside the scopes in it, less that of its steps and operators.
        self.host = Counter[Names]()
        self.pending: dict[tuple[Names, Names, Workload, str], _Calls] = {}

    def charge(self, scopes: Names, mark: int) -> None:
        """Adds host time. Outside their own scopes, threads but the first may be idle."""
        if self.depth > 0 or self._is_first:
            self.host[scopes] += mark - self._mark
        self._mark = mark

    def settle_calls(self) -> None:
        for (scopes, frames, workload, label), calls in self.pending.items():
            self.host[scopes] -= int(calls.nanoseconds.sum())
            self.threads = max(self.threads, workload.threads)
            steps = []
            for number, nanoseconds in enumerate(calls.nanoseconds.tolist()):
                names, metrics = describe_step(workload, number, calls.count)
                if label:  # The user has chosen which launches to tell apart.
                    names = (*scopes, *frames, label)
                else:
                    names = self._namer.distinct((*scopes, *frames, *names), workload, number)
                steps.append(self.root.at(names))
                steps[-1].add({tree.TIME: nanoseconds, **metrics, **calls.declared.metrics})
            for site, moved in zip(workload.sites, calls.moved.tolist(), strict=True):
                steps[site.step].at([site.label]).add({tree.MOVED_BYTES: moved})
        self.pending.clear()

    def finish(self, mark: int) -> ProfileNode:
        with self.lock:
            if self.thread.is_alive() or self._is_first:
                self.charge(self.scopes, mark)
            self.settle_calls()
            for scopes, nanoseconds in self.host.items():
                if nanoseconds > 0:
                    self.root.at(scopes).add({tree.TIME: nanoseconds, tree.HOST_TIME: nanoseconds})
            root, self.root = self.root, ProfileNode(tree.ROOT)
            self.host.clear()
            return root


class Recording:
    def __init__(
        self,
        name: object,
        context: str,
        data: str,
        hook: str | None = None,
        is_outermost: bool = False,
    ) -> None:
        """`is_outermost` marks the command's profile, which a script's `finalize` skips."""
        if context not in CONTEXTS:
            raise TensmithError(f"context must be {' or '.join(CONTEXTS)}, got {context!r}")
        if not isinstance(data, str) or data not in SUFFIXES:
            raise TensmithError(f"data must be {' or '.join(SUFFIXES)}, got {data!r}")
        if hook is not None and hook not in HOOKS:
            raise TensmithError(f"hook must be None or 'triton', got {hook!r}")
        text = os.fsdecode(name) if isinstance(name, str | os.PathLike) else ""
        if not text or text.endswith(os.sep) or "\0" in text:
            raise TensmithError(f"a profile's name must be the path of a file, got {name!r}")
        path = Path(text.removesuffix(SUFFIXES[data]) + SUFFIXES[data])
        check_writable(path)
        self.path, self.is_outermost = path.absolute(), is_outermost
        self.clock, self.context, self.hook = Clock(), context, hook
        self._trace = Timeline() if data == "trace" else None
        self.detail = Detail.THREADS if self._trace else Detail.STEPS
        self._own, self._lock = threading.local(), fork_safe(threading.RLock())
        self._lanes: list[_ThreadTotals] = []
        self._namer = StepNames()
        self._finished, self._threads = ProfileNode(tree.ROOT), 1
        self._gpu = ""

    def begin(self) -> None:
        self._lane(is_first=True)
        self.clock.resume()

    def move(self, old: Names, new: Names, metrics: Mapping[str, Value] | None) -> None:
        lane = self._lane()
        with lane.lock:
            lane.charge(old, self.clock.read())
            lane.scopes, lane.depth = new, max(0, lane.depth + len(new) - len(old))
            if metrics is not None and self.clock.is_running:
                lane.root.at(new).add({tree.ENTRIES: 1})
                if metrics:
                    lane.root.at((*new, *STATES.get()[-1:])).add(metrics)
        if self._trace:
            self._trace.move(old, new, metrics, now(), self.clock.is_running)

    def annotate(self, scopes: Names, metrics: Mapping[str, Value]) -> None:
        """Adds metrics to a scope that this thread is in."""
        if not self.clock.is_running:
            return
        if self._trace:
            self._trace.annotate(scopes, metrics)
            return
        lane = self._lane()
        with lane.lock:
            lane.root.at((*scopes, *STATES.get()[-1:])).add(metrics)

    def add_call(self, timing: Timing, launch: Launch | None) -> None:
        if not self.clock.is_running:
            return
        lane, frames = self._lane(), self._frames()
        if self._trace:
            self._trace.add_call(timing, frames, launch)
            return
        key = SCOPES.get()[:DEEPEST], frames, timing.workload, launch.name if launch else ""
        with lane.lock:
            if (calls := lane.pending.get(key)) is None:
                if len(lane.pending) == _MAX_PENDING:
                    lane.settle_calls()
                moved = np.zeros(len(timing.workload.sites), np.int64)
                calls = lane.pending[key] = _Calls(
                    np.zeros_like(timing.steps), moved, ProfileNode("")
                )
                self._gpu = timing.workload.gpu or self._gpu
            if timing.moved is not None:
                calls.moved += timing.moved
            if launch:
                calls.declared.add(launch.metrics)
            calls.nanoseconds += timing.steps
            calls.count += 1

    def add_operator(self, operator: EagerCall) -> None:
        if not self.clock.is_running:
            return
        lane, frames = self._lane(), self._frames()
        metrics = tree.work(1, operator.flops, operator.bytes, operator.bits)
        if self._trace:
            self._trace.add_operator(operator.name, operator.start, operator.end, metrics, frames)
            return
        scopes, nanoseconds = SCOPES.get()[:DEEPEST], operator.end - operator.start
        with lane.lock:
            lane.root.at((*scopes, *frames, operator.name)).add({tree.TIME: nanoseconds, **metrics})
            lane.host[scopes] -= nanoseconds
            lane.threads = max(lane.threads, operator.threads)

    def write(self) -> None:
        try:
            if self._trace:
                self._trace.write(self.path, now())
                return
            with self._lock:
                self._retire(list(self._lanes))
            write_hatchet(self.path, self._finished, self._threads, self._gpu)
        except OSError as error:
            raise TensmithError(f"cannot write {str(self.path)!r}: {error.strerror}") from None

    def _frames(self) -> Names:
        """What stands between the scopes and a leaf: Python's calls if wanted, then the state."""
        calls = python_frames() if self.context == "python" else ()
        return calls + STATES.get()[-1:]

    def _lane(self, is_first: bool = False) -> _ThreadTotals:
        lane: _ThreadTotals | None = getattr(self._own, "lane", None)
        if lane is None:
            lane = self._own.lane = _ThreadTotals(self.clock.read(), is_first, self._namer)
            with self._lock:  # So a server with a thread for each request takes no more memory.
                self._retire([other for other in self._lanes if not other.thread.is_alive()])
                self._lanes.append(lane)
        return lane

    def _retire(self, lanes: list[_ThreadTotals]) -> None:
        for lane in lanes:
            self._finished.merge(lane.finish(self.clock.read()))
            self._threads = max(self._threads, lane.threads)
            self._lanes.remove(lane)
