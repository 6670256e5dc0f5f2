"""The profiler's hook into the calls of all models. Without one, a call only tests a list."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tensmith.runtime.manifest import Step


class Cost(NamedTuple):
    """Of one step in one call, as `tensmith_costs` lists it."""

    flops: int
    bytes: int
    weight_bytes: int  # among those
    bits: int  # of the numbers that most of its arithmetic is on


class AccessSite(NamedTuple):
    """The accesses of one step that have one place in the user's source, space and direction."""

    step: int
    position: str  # `demo.py:32:20`
    space: str  # GLOBAL or SHARED
    direction: str  # LOAD or STORE

    @property
    def label(self) -> str:
        return f"{self.position} {self.space} {self.direction}"


@dataclass(frozen=True, eq=False)
class Workload:
    """A model at certain sizes. It keeps neither the code nor the weights alive."""

    steps: Sequence[Step]
    costs: Sequence[Cost]
    threads: int
    weight_bytes: int
    gpu: str = ""  # the name of the one that it runs on, if any
    sites: Sequence[AccessSite] = ()  # at which it counts bytes


class Timing(NamedTuple):
    """Of one call, in nanoseconds of the monotonic clock."""

    workload: Workload
    steps: np.ndarray
    start: int
    shares: np.ndarray | None = None  # with `Detail.THREADS`: rows of thread, start, end and tasks
    moved: np.ndarray | None = None  # the bytes at each of the workload's sites


class Detail(enum.IntEnum):
    NONE = 0
    STEPS = 1
    THREADS = 2


class Observer(Protocol):
    def detail(self) -> Detail:
        """What it wants to know of a call that this thread makes now."""

    def record(self, timing: Timing) -> None: ...

    def paused(self) -> contextlib.AbstractContextManager[None]: ...


observers: list[Observer] = []  # at most one


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For what the compiler itself runs, in this thread."""
    with contextlib.ExitStack() as stack:
        for observer in observers[:1]:
            stack.enter_context(observer.paused())
        yield
