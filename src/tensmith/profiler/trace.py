"""A profile as a timeline, in Chrome's trace format."""

import json
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensmith.profiler.stacks import Names
from tensmith.profiler.steps import describe_step
from tensmith.profiler.tree import Launch, Value, bare_name
from tensmith.runtime.files import replacing
from tensmith.runtime.observing import Timing

MAX_EVENTS = 1_000_000

_FIRST_WORKER = 1 << 24  # as a thread's id; real ones are smaller


class _Span(NamedTuple):
    lane: int
    category: str
    name: str
    start: int
    end: int
    details: Mapping[str, Any]


class Timeline:
    """Keeps calls as the runtime gave them, and turns them into events only when written."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._calls: list[tuple[int, Timing, Names, Launch | None]] = []
        self._open: dict[tuple[int, Names], list[_Span]] = {}  # the scopes that threads are in
        self._lanes: dict[int, str] = {}
        self._events = 0

    def move(
        self, old: Names, new: Names, metrics: Mapping[str, Value] | None, now: int, is_active: bool
    ) -> None:
        lane = self._lane()
        if metrics is None:
            # A generator may leave a scope that is not the innermost.
            depth = next((n for n, name in enumerate(new) if name != old[n]), len(new))
            if entered := self._open.get((lane, old[: depth + 1])):
                self._spans.append(entered.pop()._replace(end=now))
            for inner in range(depth + 1, len(old)):
                self._open[lane, new[:inner]] = self._open.pop((lane, old[: inner + 1]), [])
        elif is_active and self._has_room(1):
            span = _Span(lane, "scope", new[-1], now, now, metrics)
            self._open.setdefault((lane, new), []).append(span)

    def annotate(self, scopes: Names, metrics: Mapping[str, Value]) -> None:
        if entered := self._open.get((self._lane(), scopes)):
            entered[-1] = entered[-1]._replace(details={**entered[-1].details, **metrics})

    def add_operator(
        self, name: str, start: int, end: int, metrics: Mapping[str, Value], frames: Names
    ) -> None:
        if self._has_room(1):
            self._spans.append(
                _Span(self._lane(), "operator", name, start, end, _with(metrics, frames))
            )

    def add_call(self, timing: Timing, frames: Names, launch: Launch | None) -> None:
        if self._has_room(len(timing.steps) + (0 if timing.shares is None else len(timing.shares))):
            self._calls.append((self._lane(), timing, frames, launch))

    def write(self, path: Path, now: int) -> None:
        spans = list(self._spans)
        spans += [x._replace(end=now) for entered in list(self._open.values()) for x in entered]
        for call in list(self._calls):
            spans += self._spans_of(*call)
        spans.sort(key=lambda span: (span.start, -span.end))
        with replacing(path) as file:
            file.write(b'{"displayTimeUnit":"ns","traceEvents":[')
            for number, event in enumerate(self._events_of(spans)):
                file.write(b"," * bool(number) + b"\n" + json.dumps(event).encode())
            file.write(b"\n]}\n")
        if self._events > MAX_EVENTS:
            warnings.warn(f"{path} has only the first {MAX_EVENTS:,} events", stacklevel=1)

    def _has_room(self, events: int) -> bool:
        self._events += events
        return self._events <= MAX_EVENTS

    def _lane(self) -> int:
        lane = threading.get_native_id()
        if self._events <= MAX_EVENTS:
            self._lanes[lane] = threading.current_thread().name
        return lane

    def _spans_of(
        self, lane: int, timing: Timing, frames: Names, launch: Launch | None
    ) -> Iterator[_Span]:
        """The steps in the caller's lane, and what each thread did of them in its own."""
        ends, names = timing.start + timing.steps.cumsum(), []
        starts = ends - timing.steps
        bounds = list(zip(starts.tolist(), ends.tolist(), strict=True))
        for number, (start, end) in enumerate(bounds):
            (*_, name), metrics = describe_step(timing.workload, number, 1)
            if launch:
                name, metrics = launch.name or name, {**metrics, **launch.metrics}
            names.append(name)
            yield _Span(lane, "step", name, start, end, _with(metrics, frames))
        for thread, start, end, tasks in () if timing.shares is None else timing.shares.tolist():
            number = min(int(np.searchsorted(ends, (start + end) // 2)), len(ends) - 1)
            # The steps' times are laid end to end from a start that was read a moment early.
            start, end = (min(max(x, bounds[number][0]), bounds[number][1]) for x in (start, end))
            own = _FIRST_WORKER + thread if thread else lane
            self._lanes.setdefault(own, f"worker {thread}")
            yield _Span(own, "tasks", names[number], start, end, {"tasks": tasks})

    def _events_of(self, spans: list[_Span]) -> Iterator[dict[str, Any]]:
        process, origin = os.getpid(), spans[0].start if spans else 0
        for lane, name in list(self._lanes.items()):
            yield {
                "ph": "M",
                "pid": process,
                "tid": lane,
                "name": "thread_name",
                "args": {"name": name},
            }
        ends: defaultdict[int, list[int]] = defaultdict(list)  # of the spans around, by lane
        for number, span in enumerate(spans):
            event = {"pid": process, "tid": span.lane, "cat": span.category, "name": span.name}
            details = {bare_name(name): value for name, value in span.details.items()}
            event |= {"ts": (span.start - origin) / 1e3, "args": details}
            around = ends[span.lane]
            while around and around[-1] <= span.start:
                around.pop()
            if span.category == "scope" and around and around[-1] < span.end:
                # Those of asyncio tasks need not nest, and then get a track of their own.
                yield event | {"ph": "b", "id": number}
                yield event | {"ph": "e", "id": number, "ts": (span.end - origin) / 1e3}
            else:
                around.append(span.end)
                yield event | {"ph": "X", "dur": (span.end - span.start) / 1e3}


def _with(metrics: Mapping[str, Value], frames: Names) -> Mapping[str, Any]:
    return {**metrics, "call_stack": frames} if frames else metrics
