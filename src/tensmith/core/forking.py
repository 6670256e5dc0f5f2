"""Fork safety: keeps a child usable, although it has only the thread that forked.

A lock that guards whole values is made `fork_safe`, and the child finds it free. Work that leaves
shared objects inconsistent meanwhile runs in `delaying_forks`, and a fork waits for it to end.
"""

# These two take locks before a fork. Handlers run last to first, so ours must come after theirs.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tensmith.errors import TensmithError

# A build may itself be waiting for the thread that forks, as for one that loads calibration data.
LONGEST_WAIT_SECONDS = 60

Lock = TypeVar("Lock")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe(lock: Lock) -> Lock:
    """Has a child release this `Lock` or `RLock`, if a thread that it lacks was holding it."""
    _locks.add(lock)
    return lock


def _release_orphans() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # as the standard library does with its own


class _ForkGate:
    """A shared lock on forking: a fork waits until no other thread is inside."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()
        self._forking: set[int] = set()
        self._was_cut_short = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self._was_cut_short:
            raise TensmithError(
                "this process was forked in the middle of another thread's build, after waiting "
                f"up to {LONGEST_WAIT_SECONDS} s for it, so its models may be inconsistent: "
                "let builds end before forking, or start processes with 'spawn'"
            )
        thread = threading.get_ident()
        if thread in self._inside:
            yield
            return
        try:
            with self._changed:
                # Only a fork that is ready goes first. A thread inside may need this one to go on.
                while any(map(self._may_fork, self._forking)):
                    self._changed.wait()
                self._inside.add(thread)
            yield
        finally:
            self._inside.discard(thread)
            if self._forking:
                with self._changed:
                    self._changed.notify_all()

    def before_fork(self) -> None:
        if (thread := threading.get_ident()) not in self._forking:
            self._changed.acquire()  # until after the fork
            self._forking.add(thread)
            self._changed.wait_for(lambda: self._may_fork(thread), LONGEST_WAIT_SECONDS)

    def in_parent(self) -> None:
        if (thread := threading.get_ident()) in self._forking:
            self._forking.remove(thread)
            self._changed.notify_all()
            self._changed.release()

    def in_child(self) -> None:
        survivor = {threading.get_ident()}
        self._was_cut_short |= not self._inside <= survivor
        self._changed, self._forking = threading.Condition(), set()
        self._inside &= survivor

    def _may_fork(self, thread: int) -> bool:
        # Two threads that both fork from inside would wait for each other.
        return self._inside <= (self._forking if thread in self._inside else set())


_GATE = _ForkGate()
delaying_forks = _GATE.entered
os.register_at_fork(after_in_child=_release_orphans)
os.register_at_fork(
    before=_GATE.before_fork, after_in_parent=_GATE.in_parent, after_in_child=_GATE.in_child
)
