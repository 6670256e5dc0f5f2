"""The memory of one call at a time, and the transaction that makes its writes all or none."""

import ctypes
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tensmith.runtime import native
from tensmith.runtime.memory import address_of, aligned_bytes
from tensmith.runtime.observing import Workload
from tensmith.runtime.signature import Shape

_MOST_SHARES = 1 << 16  # that are traced in one call


@dataclass(slots=True)
class CallSizes:
    """All that follows from the shapes of a call's inputs."""

    values: np.ndarray  # of the dynamic sizes
    arena_bytes: int
    scratch_bytes: int
    outputs: tuple[tuple[Shape, np.dtype], ...]
    seconds: float  # that the last call took, or a guess before the first
    workload: Workload | None = None  # once a profiler has asked


class Workspace:
    """It grows to the largest sizes that it has served."""

    def __init__(self, context: native.TracedContext, tensors: int) -> None:
        self.context, self.parallel_for = context, context.parallel_for
        self.address = ctypes.addressof(context)
        pointers = np.zeros(tensors, np.uintp)
        self.tensors, context.tensors = pointers.data, address_of(pointers)
        self.sizes: CallSizes | None = None
        self._arena = self._scratch = aligned_bytes(0)
        self._shares: np.ndarray | None = None

    def shares(self) -> np.ndarray:
        """Room for the tracer's notes."""
        if self._shares is None:
            rows = aligned_bytes(64 * _MOST_SHARES).view(np.int64).reshape(_MOST_SHARES, -1)
            self.context.shares, self.context.capacity = address_of(rows), _MOST_SHARES
            self._shares = rows[:, :4]
        return self._shares

    def adopt(self, sizes: CallSizes) -> None:
        self.sizes = None  # in case an allocation fails
        context = self.context
        if len(self._arena) < sizes.arena_bytes:
            self._arena = aligned_bytes(sizes.arena_bytes)
        if len(self._scratch) < sizes.scratch_bytes * context.threads:
            self._scratch = aligned_bytes(sizes.scratch_bytes * context.threads)
        context.arena, context.scratch = address_of(self._arena), address_of(self._scratch)
        context.sizes, context.scratch_bytes = address_of(sizes.values), sizes.scratch_bytes
        self.sizes = sizes


@dataclass(eq=False, slots=True)
class Transaction:
    """A call that writes to its inputs or to state. However it ends, `finish` follows."""

    workspace: Workspace
    outcome: Callable[[int], object]  # The rollback, until the call has succeeded.
    inputs: Mapping[int, np.ndarray]  # that it writes, by position
    copies: list[tuple[np.ndarray, np.ndarray]]  # to make after a commit: to where, and of what

    def finish(self) -> None:
        """Doing it twice does no harm."""
        self.outcome(self.workspace.address)
        for target, value in self.copies:
            np.copyto(target, value)


in_flight: set[Transaction] = set()


def _finish_in_child() -> None:
    """A child lacks the calling threads, but has the state that they were changing."""
    while in_flight:
        transaction = in_flight.pop()
        # A caller's array may be memory that the parent shares, and is not the child's to change.
        spares = {number: x.copy() for number, x in transaction.inputs.items()}
        for number, spare in spares.items():
            transaction.workspace.tensors[number] = address_of(spare)
        foreign = set(map(id, transaction.inputs.values()))
        transaction.copies = [pair for pair in transaction.copies if id(pair[0]) not in foreign]
        # Ctrl-C may have been stopping the call, and then the context's launches do nothing.
        context = transaction.workspace.context
        context.threads, context.parallel_for = 1, transaction.workspace.parallel_for
        context.timings = None
        transaction.finish()


os.register_at_fork(after_in_child=_finish_in_child)
