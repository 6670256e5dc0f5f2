"""An entry's native code, loaded and ready to run on flat lists of arrays."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.runtime import aliasing, interrupts, native
from tensmith.runtime.artifact import Artifact, choose_entry
from tensmith.runtime.memory import address_of
from tensmith.runtime.observing import Cost, Detail, Timing, Workload, observers
from tensmith.runtime.signature import (
    Shape,
    as_input,
    bind_sizes,
    dtype_of,
    fits,
    is_addressable,
    wrong_shape,
)
from tensmith.runtime.threads import resolve_threads
from tensmith.runtime.workspace import CallSizes, Transaction, Workspace, in_flight

MAX_CACHED_SHAPES = 1024

Record = Callable[[Timing], None]


class _Outgrown(TensmithError):
    """The call has changed nothing, and the next will have more room."""


class Executable:
    """Any number of threads may call one at once. Dropping it unloads the code."""

    def __init__(
        self, artifact: Artifact, threads: int | None = None, entry: str | None = None
    ) -> None:
        point = artifact.entries[choose_entry(artifact.entries, entry)]
        self._code = code = native.best_code(point.variants)
        self.signature, self.plan, self._file = point.signature, code.plan, artifact.file
        self.threads = resolve_threads(threads, artifact.threads)
        self._outputs = self.signature.native_outputs
        if code.abi == 1:  # It gives each update as a further output.
            self._outputs += tuple(self.signature.native_inputs[n] for n in self.signature.updates)
        self._input_dtypes = [dtype_of(spec) for spec in self.signature.native_inputs]
        self._output_dtypes = [dtype_of(spec) for spec in self._outputs]
        self._weights = np.array([address_of(x.data) for x in code.weights], np.uintp)
        self._library = native.ModelLibrary(code, bool(self.signature.updates))
        self._pool = native.shared_pool(code.pool)
        # Each use of these two is one atomic operation, so there is no lock for a fork to catch.
        self._sizes: dict[tuple[Shape, ...], CallSizes] = {}
        self._idle: list[Workspace] = []
        self.rooms = [room.low for room in self.signature.rooms]  # They only grow, with the data.
        self._last_kernel: tuple[tuple[int, ...], CallSizes] | None = None

    def run(
        self, inputs: Sequence[Any], state: Sequence[np.ndarray] = (), record: Record | None = None
    ) -> list[np.ndarray]:
        """One call. The outputs are new arrays, and what it updates changes only if it succeeds."""
        # Plain loops and few calls: for a small model this function is most of the cost.
        signature, dtypes, given = self.signature, self._input_dtypes, (*inputs, *state)
        if len(given) != len(dtypes):
            names = ", ".join(spec.name for spec in signature.inputs)
            expected = f"{counted(len(signature.inputs), 'input')} ({names})"
            raise TensmithError(f"expected {expected}, got {len(inputs)}")
        if signature.assumptions:
            aliasing.check_assumptions(signature, given)
        tensors, shapes = [], []
        for index, array in enumerate(given):
            if not (
                type(array) is np.ndarray
                and array.dtype is dtypes[index]
                and (flags := array.flags).c_contiguous
                and flags.aligned
            ):
                array = as_input(array, signature.native_inputs[index])
            tensors.append(array)
            shapes.append(array.shape)
        if signature.updates:
            return self._with_room(self._run_updating, tuple(shapes), given, tensors, record)
        return self.run_at(tuple(shapes), [*map(address_of, tensors)], record)

    def run_at(
        self, shapes: tuple[Shape, ...], addresses: Sequence[int], record: Record | None = None
    ) -> list[np.ndarray]:
        """The same with no update, on inputs that are dense, aligned and of the right types."""
        if self.rooms:
            return self._with_room(self._run_at, shapes, addresses, record)
        return self._run_at(shapes, addresses, record)

    def serves(self, shapes: tuple[Shape, ...]) -> bool:
        """Whether its code is for arguments of these shapes."""
        own = (tuple(map(int, x.shape)) for x in self.signature.native_inputs[len(shapes) :])
        try:
            self._measure((*shapes, *own))
        except TensmithError:
            return False
        return True

    def _with_room(self, run: Callable[..., list[np.ndarray]], *given: Any) -> list[np.ndarray]:
        first = [room.low for room in self.signature.rooms]
        is_inherited = self.rooms != first
        while True:
            try:
                return run(*given)
            except _Outgrown:
                pass
            except MemoryError:  # What earlier calls have needed may be too much for this one.
                self.rooms = first
                self._sizes.clear()
                if not is_inherited:
                    raise
                is_inherited = False

    def _grow(self, status: int, sizes: CallSizes) -> None:
        """Doubles the room that the call lacked, if that is why it failed."""
        rooms, had = self.signature.rooms, sizes.values[len(self.signature.sizes) :].tolist()
        for number, room in enumerate(rooms):
            if status == room.failure and 0 < had[number] < room.high:
                had[number] = min(2 * had[number], room.high)
                self.rooms = list(map(max, self.rooms, had))
                self._sizes.clear()
                raise _Outgrown

    def _run_at(
        self, shapes: tuple[Shape, ...], addresses: Sequence[int], record: Record | None
    ) -> list[np.ndarray]:
        sizes = self._sizes.get(shapes) or self._measure(shapes)
        outputs = [np.empty(shape, dtype) for shape, dtype in sizes.outputs]
        workspace = self._take_workspace(sizes, (*addresses, *map(address_of, outputs)))
        try:
            if self._file is None:
                self._launch(record, workspace)
            else:
                self._file.reading(partial(self._launch, record), workspace)
        finally:
            self._idle.append(workspace)
        return self._trimmed(outputs) if self.signature.computed else outputs

    def run_kernel(self, addresses: Sequence[int], values: tuple[int, ...]) -> None:
        """One launch of a user's kernel, which takes the caller's memory as it is."""
        sizes = self._sizes.get((values,)) or self._kernel_sizes(values)
        workspace = self._take_workspace(sizes, addresses)
        try:
            self._launch(None, workspace)
        finally:
            self._idle.append(workspace)

    def time_steps(self, arrays: Sequence[np.ndarray]) -> list[float]:
        """The seconds that each step of the plan takes in one call."""
        self.run(arrays)  # The first call pays for page faults and for starting threads.
        timings: list[Timing] = []
        self.run(arrays, record=timings.append)
        return [int(nanoseconds) / 1e9 for nanoseconds in timings[0].steps]

    def _run_updating(
        self,
        shapes: tuple[Shape, ...],
        given: Sequence[Any],
        tensors: Sequence[np.ndarray],
        record: Record | None,
    ) -> list[np.ndarray]:
        signature, library = self.signature, self._library
        targets = aliasing.written_arrays(signature, given)
        sizes = self._sizes.get(shapes) or self._measure(shapes)
        outputs = [np.empty(shape, dtype) for shape, dtype in sizes.outputs]
        count = len(signature.native_outputs)
        values = outputs[count:] or [tensors[number] for number in signature.updates]
        pairs = zip(targets.values(), values, strict=True)
        # An array that is not dense was copied for the call, and gets that back.
        copies = [(x, new) for x, new in pairs if address_of(x) != address_of(new)]
        workspace = self._take_workspace(sizes, map(address_of, (*tensors, *outputs)))
        inputs = {n: x for n, x in targets.items() if n < len(signature.inputs)}
        transaction = Transaction(workspace, library.rollback, inputs, [])

        record, detail = self._observer(record)
        timings = list[Timing]()  # which the commit's steps add to

        def attempt(workspace: Workspace) -> None:
            if self._file is not None:
                library.rollback(workspace.address)  # of one that a change to the file made void
            self._launch(record and timings.append, workspace, detail)

        def finish() -> None:
            transaction.finish()
            in_flight.discard(transaction)

        try:
            try:
                in_flight.add(transaction)
                if self._file is None:
                    attempt(workspace)
                else:
                    self._file.reading(attempt, workspace)
                transaction.outcome, transaction.copies = library.commit, copies
            finally:
                finish()
        finally:
            if transaction in in_flight:  # Ctrl-C came as `finish` started, or halfway through it.
                interrupts.commit(finish)
            self._idle.append(workspace)
            if record and timings:
                record(timings[-1])
        return self._trimmed(outputs[:count]) if signature.computed else outputs[:count]

    def _trimmed(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        """An output of a computed size lies, dense, at the start of room for its largest."""
        *results, extents = outputs
        shapes = [list(result.shape) for result in results]
        for (number, axis), extent in zip(self.signature.computed, extents.tolist(), strict=True):
            shapes[number][axis] = extent
        return [
            x
            if x.shape == tuple(shape)
            else x.reshape(-1)[: math.prod(shape)].reshape(shape).copy()
            for x, shape in zip(results, shapes, strict=True)
        ]

    def _take_workspace(self, sizes: CallSizes, addresses: Iterable[int]) -> Workspace:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        if workspace.sizes is not sizes:
            workspace.adopt(sizes)
        for index, address in enumerate(addresses):
            workspace.tensors[index] = address
        return workspace

    @staticmethod
    def _observer(record: Record | None) -> tuple[Record | None, Detail]:
        for observer in observers[:1] if record is None else ():
            if detail := observer.detail():
                return observer.record, detail
        return record, Detail.STEPS

    def _launch(
        self, record: Record | None, workspace: Workspace, detail: Detail | None = None
    ) -> None:
        """With no `detail`, it asks whoever observes."""
        if observers and detail is None:
            record, detail = self._observer(record)
        workspace.context.failure = 0
        if record is None:
            workspace.context.timings = None
            status = self._call(workspace, self._library.run)
        else:
            status = self._call_timed(workspace, detail or Detail.STEPS, record)
        if status:
            assert workspace.sizes is not None
            self._grow(status, workspace.sizes)
            raise TensmithError(self._explain(status))

    def _call_timed(self, workspace: Workspace, detail: Detail, record: Record) -> int:
        context, sizes, count = workspace.context, workspace.sizes, len(self.plan.steps)
        assert sizes is not None
        counters = np.zeros(count + len(sites := self._code.sites), np.int64)
        steps, moved = (counters[:count], counters[count:]) if sites else (counters, None)
        sizes.workload = workload = sizes.workload or self._workload(sizes)
        context.timings = address_of(counters)
        if detail is Detail.THREADS:
            tracer, shares = native.tracer_in(self._code.pool), workspace.shares()
            status = self._call(workspace, lambda at: tracer(at, self._library.run))
            shares = shares[: context.used]
            record(Timing(workload, steps, context.start, shares[shares[:, 3] > 0], moved))
        else:
            start = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
            status = self._call(workspace, self._library.run)
            record(Timing(workload, steps, start, moved=moved))
        return status

    def _call(self, workspace: Workspace, run: Callable[[int], int]) -> int:
        start, sizes = time.perf_counter(), workspace.sizes
        assert sizes is not None
        if sizes.seconds < interrupts.LONG_SECONDS and not self.signature.may_not_end:
            status = run(workspace.address)
        else:
            status = self._call_interruptibly(workspace, run)
        if not status:
            sizes.seconds = time.perf_counter() - start
        return status

    def _call_interruptibly(self, workspace: Workspace, run: Callable[[int], int]) -> int:
        context = workspace.context

        def stop() -> None:
            # Later launches call a function that runs no task. That works on code of any age.
            context.parallel_for = self._pool.clock
            context.failure = native.INTERRUPTED

        try:
            return interrupts.run_interruptibly(lambda: run(workspace.address), stop)
        finally:
            context.parallel_for = self._pool.parallel_for

    def _costs(self, values: np.ndarray) -> np.ndarray:
        table = np.zeros((len(self.plan.steps), len(Cost._fields)), np.int64)
        self._library.costs()(address_of(values), address_of(table))
        return table

    def _workload(self, sizes: CallSizes) -> Workload:
        costs = [*map(Cost._make, self._costs(sizes.values).tolist())]
        weights = sum({address_of(x.data): x.data.size for x in self._code.weights}.values())
        return Workload(self.plan.steps, costs, self.threads, weights, sites=self._code.sites)

    def _kernel_sizes(self, values: tuple[int, ...]) -> CallSizes:
        last = self._last_kernel
        seconds = (
            interrupts.guess_from_earlier(last[1].seconds, last[0], values) if last else math.inf
        )
        sizes = CallSizes(np.array(values, np.int64), 0, self.plan.scratch_bytes, (), seconds)
        self._last_kernel = values, sizes
        return self._remember((values,), sizes)

    def _measure(self, shapes: tuple[Shape, ...]) -> CallSizes:
        inputs, outputs = self.signature.native_inputs, self._outputs
        sizes = np.array(bind_sizes(self.signature, shapes) + self.rooms, np.int64)
        answers = np.zeros(2 + sum(len(spec.shape) for spec in inputs + outputs), np.int64)
        if status := self._library.measure(address_of(sizes), address_of(answers)):
            pairs = zip(self.signature.sizes, sizes, strict=False)
            values = ", ".join(f"{size.name} is {value}" for size, value in pairs)
            raise TensmithError(f"{self._explain(status)}, but here {values}")
        numbers = iter(answers.tolist())
        arena_bytes, scratch_bytes = next(numbers), next(numbers)
        measured = [tuple(itertools.islice(numbers, len(spec.shape))) for spec in inputs + outputs]
        if not all(map(fits, inputs + outputs, measured)):
            raise TensmithError("the model's code and its manifest disagree about its shapes")
        for spec, shape, expected in zip(inputs, shapes, measured, strict=False):
            if shape != expected:
                raise wrong_shape(spec, shape, expected)
        if arena_bytes < 0 and self.plan.arena_bytes > sys.maxsize:  # It has wrapped around.
            raise MemoryError(f"cannot allocate the arena for inputs of shapes {list(shapes)}")
        if answers.min() < 0:
            raise TensmithError(f"the model cannot run on inputs of shapes {list(shapes)}")
        results = tuple(zip(measured[len(inputs) :], self._output_dtypes, strict=True))
        for shape, dtype in results:
            if not is_addressable(shape, dtype):
                raise MemoryError(f"cannot allocate a {dtype} output of shape {shape}")
        if len(sizes):  # The plan's figures are for the largest.
            seconds = interrupts.guess_from_costs(*self._costs(sizes)[:, :2].sum(0, float).tolist())
        else:
            seconds = sum(interrupts.guess_from_costs(x.flops, x.bytes) for x in self.plan.steps)
        return self._remember(
            shapes, CallSizes(sizes, arena_bytes, scratch_bytes, results, seconds)
        )

    def _remember(self, shapes: tuple[Shape, ...], sizes: CallSizes) -> CallSizes:
        if len(self._sizes) >= MAX_CACHED_SHAPES:
            self._sizes.clear()
        self._sizes[shapes] = sizes
        return sizes

    def _new_workspace(self) -> Workspace:
        abi, table = self._code.abi, self._weights
        context = native.TracedContext(
            version=abi,
            threads=self.threads,
            weights=int(table[0]) if abi == 1 else address_of(table),  # Version 1 has one block.
            parallel_for=self._pool.parallel_for,
            clock=self._pool.clock,
        )
        return Workspace(context, len(self._input_dtypes) + len(self._outputs))

    def _explain(self, status: int) -> str:
        if status == native.WRONG_VERSION:
            return "the model's code is for another version of Tensmith: compile it again"
        if 1 <= status <= len(self.signature.failures):
            return self.signature.failures[status - 1]
        return f"the model failed with unknown error code {status}"
