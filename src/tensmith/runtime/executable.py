"""A model's native code, loaded and ready to run on flat lists of arrays."""

import ctypes
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.runtime import interrupts, native
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.memory import address_of, aligned_bytes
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

MAX_LAYOUTS = 1024
_MOST_SHARES = 1 << 16  # that are traced in one call


@dataclass(slots=True)
class _Layout:
    """All that follows from the shapes of a call's inputs."""

    sizes: np.ndarray
    arena_bytes: int
    scratch_bytes: int
    outputs: tuple[tuple[Shape, np.dtype], ...]
    seconds: float  # that the last call took, or a guess before the first
    workload: Workload | None = None  # once a profiler has asked


class _Workspace:
    """The memory of one call at a time. It grows to the largest layout that it has served."""

    def __init__(self, context: native.TracedContext, tensors: int) -> None:
        self.context = context
        self.address = ctypes.addressof(context)
        pointers = np.zeros(tensors, np.uintp)
        self.tensors, context.tensors = pointers.data, address_of(pointers)
        self.layout: _Layout | None = None
        self._arena = self._scratch = aligned_bytes(0)
        self._shares: np.ndarray | None = None

    def shares(self) -> np.ndarray:
        """Room for the tracer's notes."""
        if self._shares is None:
            rows = aligned_bytes(64 * _MOST_SHARES).view(np.int64).reshape(_MOST_SHARES, -1)
            self.context.shares, self.context.capacity = address_of(rows), _MOST_SHARES
            self._shares = rows[:, :4]
        return self._shares

    def adopt(self, layout: _Layout) -> None:
        self.layout = None  # in case an allocation fails
        context = self.context
        if len(self._arena) < layout.arena_bytes:
            self._arena = aligned_bytes(layout.arena_bytes)
        if len(self._scratch) < layout.scratch_bytes * context.threads:
            self._scratch = aligned_bytes(layout.scratch_bytes * context.threads)
        context.arena, context.scratch = address_of(self._arena), address_of(self._scratch)
        context.sizes, context.scratch_bytes = address_of(layout.sizes), layout.scratch_bytes
        self.layout = layout


class Executable:
    """Any number of threads may call one at once. Dropping it unloads the code."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        counting = artifact.counting
        code = counting.code if counting else native.best_code(artifact.code)
        self._sites = counting.sites if counting else ()
        self.manifest = artifact.manifest.following(code.plan)
        self.threads = resolve_threads(threads, self.manifest.threads)
        self._input_dtypes = [dtype_of(spec) for spec in self.manifest.native_inputs]
        self._output_dtypes = [dtype_of(spec) for spec in self.manifest.native_outputs]
        self._weights = artifact.weights if artifact.weights.size else aligned_bytes(0)
        self._library = native.ModelLibrary(code.library)
        self._pool, self._pool_code = native.shared_pool(code.pool), code.pool
        # Each use of these two is one atomic operation, so there is no lock for a fork to catch.
        self._layouts: dict[tuple[Shape, ...], _Layout] = {}
        self._idle: list[_Workspace] = []
        self._last_kernel: tuple[tuple[int, ...], _Layout] | None = None

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One inference. The outputs are new arrays."""
        return self._call(arrays)

    def run_at(
        self,
        shapes: tuple[Shape, ...],
        addresses: Sequence[int],
        record: Callable[[Timing], None] | None = None,
    ) -> list[np.ndarray]:
        """The same, on inputs that are known to be dense, aligned and of the right types."""
        layout = self._layouts.get(shapes) or self._measure(shapes)
        outputs = [np.empty(shape, dtype) for shape, dtype in layout.outputs]
        self._execute(layout, (*addresses, *map(address_of, outputs)), record)
        return outputs

    def run_in_place(self, addresses: Sequence[int], sizes: tuple[int, ...]) -> None:
        """One launch of a user's kernel, which takes the caller's memory as it is."""
        layout = self._layouts.get((sizes,)) or self._kernel_layout(sizes)
        self._execute(layout, addresses)

    def time_steps(self, arrays: Sequence[np.ndarray], calls: int) -> list[float]:
        """The mean seconds that each step of the plan takes, over `calls` inferences."""
        if calls < 1:
            raise TensmithError(f"timing needs at least one call, got {calls}")
        self.run(arrays)  # The first call pays for page faults and for starting threads.
        timings: list[Timing] = []
        for _ in range(calls):
            self._call(arrays, timings.append)
        return [int(total) / calls / 1e9 for total in np.sum([x.steps for x in timings], 0)]

    def _call(
        self,
        arrays: Sequence[np.ndarray],
        record: Callable[[Timing], None] | None = None,
    ) -> list[np.ndarray]:
        # Plain loops and few calls: for a small model this function is most of the cost.
        dtypes = self._input_dtypes
        if len(arrays) != len(dtypes):
            names = ", ".join(spec.name for spec in self.manifest.native_inputs)
            expected = f"{counted(len(dtypes), 'input')} ({names})"
            raise TensmithError(f"expected {expected}, got {len(arrays)}")
        tensors, shapes = [], []
        for index, array in enumerate(arrays):
            if not (
                type(array) is np.ndarray
                and array.dtype is dtypes[index]
                and (flags := array.flags).c_contiguous
                and flags.aligned
            ):
                array = as_input(array, self.manifest.native_inputs[index])
            tensors.append(array)
            shapes.append(array.shape)
        return self.run_at(tuple(shapes), [*map(address_of, tensors)], record)

    def _execute(
        self,
        layout: _Layout,
        addresses: Iterable[int],
        record: Callable[[Timing], None] | None = None,
    ) -> None:
        detail = Detail.STEPS
        if observers and record is None:
            for observer in observers[:1]:
                if detail := observer.detail():
                    record = observer.record

        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        try:
            if workspace.layout is not layout:
                workspace.adopt(layout)
            for index, address in enumerate(addresses):
                workspace.tensors[index] = address
            workspace.context.failure = 0
            if record is None:
                workspace.context.timings = None
                status = self._launch(workspace, layout, self._library.run)
            else:
                status = self._launch_timed(workspace, layout, detail, record)
        finally:
            self._idle.append(workspace)
        if status:
            raise TensmithError(self._explain(status))

    def _launch_timed(
        self,
        workspace: _Workspace,
        layout: _Layout,
        detail: Detail,
        record: Callable[[Timing], None],
    ) -> int:
        context, count = workspace.context, len(self.manifest.steps)
        counters = np.zeros(count + len(self._sites), np.int64)
        steps, moved = (counters[:count], counters[count:]) if self._sites else (counters, None)
        layout.workload = workload = layout.workload or self._workload(layout)
        context.timings = address_of(counters)
        if detail is Detail.THREADS and (tracer := native.tracer_in(self._pool_code)):
            shares = workspace.shares()
            status = self._launch(workspace, layout, lambda at: tracer(at, self._library.run))
            shares = shares[: context.used]
            record(Timing(workload, steps, context.start, shares[shares[:, 3] > 0], moved))
        else:
            start = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
            status = self._launch(workspace, layout, self._library.run)
            record(Timing(workload, steps, start, moved=moved))
        return status

    def _workload(self, layout: _Layout) -> Workload:
        steps = self.manifest.steps
        table = np.zeros((len(steps), len(Cost._fields)), np.int64)
        if self._library.costs:
            self._library.costs(address_of(layout.sizes), address_of(table))
        elif steps and not self.manifest.sizes:  # Else the manifest has those of the largest sizes.
            table[:] = [(step.flops, step.bytes, 0, 32) for step in steps]
        costs = [*map(Cost._make, table.tolist())]
        return Workload(steps, costs, self.threads, self._weights.size, sites=self._sites)

    def _launch(self, workspace: _Workspace, layout: _Layout, run: Callable[[int], int]) -> int:
        start = time.perf_counter()
        if layout.seconds < interrupts.LONG_SECONDS and not self.manifest.may_not_end:
            status = run(workspace.address)
        else:
            status = self._launch_interruptibly(workspace, run)
        if not status:
            layout.seconds = time.perf_counter() - start
        return status

    def _launch_interruptibly(self, workspace: _Workspace, run: Callable[[int], int]) -> int:
        context = workspace.context

        def stop() -> None:
            # Later launches call a function that runs no task. That works on code of any age.
            context.parallel_for = self._pool.clock
            context.failure = native.INTERRUPTED

        try:
            return interrupts.run_interruptibly(lambda: run(workspace.address), stop)
        finally:
            context.parallel_for = self._pool.parallel_for

    def _kernel_layout(self, sizes: tuple[int, ...]) -> _Layout:
        last = self._last_kernel
        seconds = (
            interrupts.guess_from_earlier(last[1].seconds, last[0], sizes) if last else math.inf
        )
        layout = _Layout(np.array(sizes, np.int64), 0, self.manifest.scratch_bytes, (), seconds)
        self._last_kernel = sizes, layout
        return self._remember((sizes,), layout)

    def _guess_seconds(self, sizes: np.ndarray) -> float:
        steps = self.manifest.steps
        if not self._library.costs:  # The manifest has those of the largest sizes.
            return sum(interrupts.guess_from_costs(step.flops, step.bytes) for step in steps)
        table = np.zeros((len(steps), len(Cost._fields)), np.int64)
        self._library.costs(address_of(sizes), address_of(table))
        return interrupts.guess_from_costs(*table[:, :2].sum(0, float).tolist())

    def _measure(self, shapes: tuple[Shape, ...]) -> _Layout:
        inputs, outputs = self.manifest.native_inputs, self.manifest.native_outputs
        sizes = np.array(bind_sizes(self.manifest, shapes), np.int64)
        answers = np.zeros(2 + sum(len(spec.shape) for spec in inputs + outputs), np.int64)
        if status := self._library.measure(address_of(sizes), address_of(answers)):
            pairs = zip(self.manifest.sizes, sizes, strict=True)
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
        if arena_bytes < 0 and self.manifest.arena_bytes > sys.maxsize:  # It has wrapped around.
            raise MemoryError(f"cannot allocate the arena for inputs of shapes {list(shapes)}")
        if answers.min() < 0:
            raise TensmithError(f"the model cannot run on inputs of shapes {list(shapes)}")
        results = tuple(zip(measured[len(inputs) :], self._output_dtypes, strict=True))
        for shape, dtype in results:
            if not is_addressable(shape, dtype):
                raise MemoryError(f"cannot allocate a {dtype} output of shape {shape}")
        layout = _Layout(sizes, arena_bytes, scratch_bytes, results, self._guess_seconds(sizes))
        return self._remember(shapes, layout)

    def _remember(self, shapes: tuple[Shape, ...], layout: _Layout) -> _Layout:
        if len(self._layouts) >= MAX_LAYOUTS:
            self._layouts.clear()
        self._layouts[shapes] = layout
        return layout

    def _new_workspace(self) -> _Workspace:
        context = native.TracedContext(
            version=native.ABI_VERSION,
            threads=self.threads,
            weights=address_of(self._weights),
            parallel_for=self._pool.parallel_for,
            clock=self._pool.clock,
        )
        return _Workspace(context, len(self._input_dtypes) + len(self._output_dtypes))

    def _explain(self, status: int) -> str:
        if status == native.WRONG_VERSION:
            return "the model's code is for another version of Tensmith: compile it again"
        if 1 <= status <= len(self.manifest.failures):
            return self.manifest.failures[status - 1]
        return f"the model failed with unknown error code {status}"
