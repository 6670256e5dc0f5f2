"""Lets Ctrl-C stop a long call.

Python handles no signal while its main thread is in native code. So a call that may be long runs
in a second thread, and the main thread waits for it. A short call cannot afford that.
"""

import _thread
import math
import threading
from collections.abc import Callable, Sequence

LONG_SECONDS = 0.1

# Of a slow core on its slowest operators. Guessing too long costs only one call a thread.
_FLOPS_PER_SECOND = 2e9
_BYTES_PER_SECOND = 2e8
_POLL_SECONDS = 0.05  # A signal that another thread has received does not end a wait.


def guess_from_costs(flops: float, moved_bytes: float) -> float:
    """The most seconds that a call should take."""
    return flops / _FLOPS_PER_SECOND + moved_bytes / _BYTES_PER_SECOND


def guess_from_earlier(seconds: float, earlier: Sequence[int], sizes: Sequence[int]) -> float:
    """The same for a user's kernel, whose work may grow with any of its numbers."""
    growth = (abs(new) / (abs(old) or 1) for old, new in zip(earlier, sizes, strict=True))
    return seconds * math.prod(ratio for ratio in growth if ratio > 1)


def run_interruptibly(run: Callable[[], int], stop: Callable[[], None]) -> int:
    """If a signal's handler raises, this calls `stop`, and waits for `run` to return."""
    if threading.current_thread() is not threading.main_thread():
        return run()
    unclaimed, statuses, running = [True], list[int](), threading.Lock()
    running.acquire()

    def claim() -> bool:
        """The exception may come before the thread has started, and the call then never does."""
        try:
            return unclaimed.pop()
        except IndexError:
            return False

    def work() -> None:
        if claim():
            try:
                statuses.append(run())
            finally:
                running.release()

    try:
        try:  # Not `threading`, which would wait for the thread to start, and tell profilers.
            _thread.start_new_thread(work, ())
        except RuntimeError:  # No thread can start, as when memory is short.
            if not claim():
                raise
            running.release()
            return run()
        while not running.acquire(timeout=_POLL_SECONDS):
            pass
    except BaseException:
        if not claim():
            _wait_out(stop, lambda: bool(statuses) or running.acquire(timeout=_POLL_SECONDS))
        raise
    return statuses[0]


def _wait_out(stop: Callable[[], None], has_ended: Callable[[], bool]) -> None:
    """Even through more interrupts, for the call is using the caller's memory."""
    while True:
        try:
            stop()
            if has_ended():
                return
        except BaseException:
            continue


def commit(change: Callable[[], None]) -> None:
    """Makes a change whole, even if Ctrl-C comes halfway. Making it twice must do no harm."""
    try:
        change()
    except BaseException:
        change()
        raise
