"""A thread for each model, which does a little of all its requests in turn.

A request waits for the worker's events. When it ends, for whatever reason, its job is dropped at
the worker's next turn.
"""

import asyncio
import contextlib
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensmith.errors import TensmithError
from tensmith.serving import limits
from tensmith.serving.protocol import ApiError
from tensmith.tasks.encoding.tokens import Tokens
from tensmith.tasks.generation.continuation import Continuation
from tensmith.tasks.generation.decoding import Batch

_END: Any = object()
_TOKENS_PER_TURN = 4096
_MOST_IN_TURNS = 4  # Each holds memory, such as a window of sound.

log = logging.getLogger("tensmith.serving")


@dataclass(eq=False)
class Job:
    work: Any
    is_over: bool = False  # done, failed or left by its client
    _events: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def emit(self, event: object) -> None:
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def end(self, error: Exception | None = None) -> None:
        self.is_over = True
        self.emit(error or _END)

    async def events(self) -> AsyncIterator[Any]:
        while (event := await self._events.get()) is not _END:
            if isinstance(event, Exception):
                raise ApiError.of(event)
            yield event

    async def results(self) -> list[Any]:
        return [event async for event in self.events()]


class Worker(ABC):
    def __init__(self) -> None:
        self._jobs: list[Job] = []  # the oldest first
        self._changed, self._admitted = threading.Condition(), 0
        threading.Thread(target=self._work, name="tensmith worker", daemon=True).start()

    @property
    def load(self) -> int:
        return len(self._jobs)

    def admit(self, cleanup: contextlib.ExitStack) -> None:
        """Takes a place in the queue, before any work is spent on a request."""
        if self._admitted >= limits.MOST_QUEUED:
            raise ApiError(
                f"the model has {limits.MOST_QUEUED} requests waiting",
                status=429,
                code="queue_full",
            )
        self._admitted += 1
        cleanup.callback(lambda: setattr(self, "_admitted", self._admitted - 1))

    def submit(self, work: Any, cleanup: contextlib.ExitStack) -> Job:
        job = Job(work)
        cleanup.callback(setattr, job, "is_over", True)
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
        return job

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs)
            self._take_turn()

    def _take_turn(self) -> None:
        jobs = [x for x in list(self._jobs) if not x.is_over]
        try:
            self._turn(jobs)
        except Exception as error:
            for job in jobs:
                _fail(job, error)
        with self._changed:
            over = [x for x in self._jobs if x.is_over]
            self._jobs = [x for x in self._jobs if x not in over]
        for job in over:
            self._forget(job)

    @abstractmethod
    def _turn(self, jobs: Sequence[Job]) -> None: ...

    def _forget(self, job: Job) -> None:
        job.work = None


def _fail(job: Job, error: Exception) -> None:
    if not isinstance(error, ApiError | TensmithError):
        log.error("A request failed", exc_info=error)
    job.end(ApiError.of(error))


class GeneratingWorker(Worker):
    """The work is a list of sequences. An event is one's number, its new text, how many tokens it
    has by then, and why it has ended, if it has.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch, self._owners = batch, dict[Continuation, Job]()
        super().__init__()

    def _turn(self, jobs: Sequence[Job]) -> None:
        news: list[tuple[Continuation, str]] = []
        for job in jobs:
            for sequence in () if job.work[0] in self._owners else job.work:
                self._owners[sequence] = job
                self._batch.add(sequence)
                news += [(sequence, "")] * sequence.has_ended
        news += self._batch.step() if self._batch else ()
        for sequence, piece in news:
            job, reply = self._owners[sequence], sequence.reply
            job.emit(
                sequence.error
                or (job.work.index(sequence), piece, len(reply.ids), reply.finish_reason)
            )
        for job in {self._owners[sequence] for sequence, _ in news}:
            if all(x.has_ended for x in job.work) or any(x.error for x in job.work):
                job.end()

    def _forget(self, job: Job) -> None:
        for sequence in job.work:
            self._batch.drop(sequence)
            self._owners.pop(sequence, None)


class EncodingWorker(Worker):
    """The work is a list of tokenised texts, and each event the results for the next of them.

    Each request has an equal share of a turn, so that a query does not wait behind a corpus.
    """

    def __init__(self, run: Callable[[list[Tokens]], np.ndarray]) -> None:
        self._run = run
        super().__init__()

    def _turn(self, jobs: Sequence[Job]) -> None:
        shares: dict[Job, list[Tokens]] = {}
        for job in jobs:
            lengths = np.cumsum([len(x.ids) for x in job.work])
            count = max(int(np.searchsorted(lengths, _TOKENS_PER_TURN // len(jobs), "right")), 1)
            shares[job], job.work = job.work[:count], job.work[count:]
        results, start = self._run([x for share in shares.values() for x in share]), 0
        for job, share in shares.items():
            job.emit(results[start : start + len(share)])
            start += len(share)
            if not job.work:
                job.end()


class SteppingWorker(Worker):
    """The work is an iterator, and each of its items an event."""

    def _turn(self, jobs: Sequence[Job]) -> None:
        for job in jobs[:_MOST_IN_TURNS]:
            steps: Iterator[Any] = job.work
            try:
                if not job.is_over:
                    job.emit(next(steps))
            except StopIteration:
                job.end()
            except Exception as error:
                _fail(job, error)
