"""Times calls fairly: in short bursts, with no other engine's threads awake."""

import statistics
import time
from collections.abc import Callable, Sequence

ROUNDS = 5
BURST_SECONDS = 0.25
BURST_CALLS = 3  # at least

_IDLE_WINDOW = 0.03
_IDLE_TRIES = 50


def median_seconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The median latency of each call. They are interleaved, so that noise affects all alike."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, seconds in zip(calls, samples, strict=True):
            wait_until_idle()
            seconds += burst(call)
    return [statistics.median(seconds) for seconds in samples]


def burst(call: Callable[[], object]) -> list[float]:
    """The seconds of each of several calls in a row."""
    call()  # wakes the threads, and wins the caches back
    seconds: list[float] = []
    end = time.perf_counter() + BURST_SECONDS
    while (start := time.perf_counter()) < end or len(seconds) < BURST_CALLS:
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def wait_until_idle() -> bool:
    """Waits for this process to use next to no CPU, and tells whether it came to that.

    A thread pool spins after its last task, for microseconds or for a good part of a second, and
    meanwhile takes a core from the next engine. So the pause is measured, not guessed.
    """
    for _ in range(_IDLE_TRIES):
        before = time.process_time()
        time.sleep(_IDLE_WINDOW)
        if time.process_time() - before < 0.02 * _IDLE_WINDOW:
            return True
    return False
