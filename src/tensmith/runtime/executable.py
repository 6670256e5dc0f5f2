"""A model's native code, loaded and ready to run on flat lists of arrays."""

import ctypes
import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tensmith.errors import TensmithError
from tensmith.runtime import native
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.memory import address_of, aligned_bytes
from tensmith.runtime.signature import Shape, as_input, bind_sizes, dtype_of, fits, wrong_shape
from tensmith.runtime.threads import resolve_threads

MAX_LAYOUTS = 1024


@dataclass(frozen=True, slots=True)
class _Layout:
    """All that follows from the shapes of a call's inputs."""

    sizes: np.ndarray
    arena_bytes: int
    scratch_bytes: int
    outputs: tuple[tuple[Shape, np.dtype], ...]


class _Workspace:
    """The memory of one call at a time. It grows to the largest layout that it has served."""

    def __init__(self, context: native.Context, tensors: int) -> None:
        self.context = context
        self.address = ctypes.addressof(context)
        self.tensors = (ctypes.c_void_p * tensors)()
        context.tensors = ctypes.addressof(self.tensors)
        self.layout: _Layout | None = None
        self._arena = self._scratch = aligned_bytes(0)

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
        self.manifest = artifact.manifest
        self.threads = resolve_threads(threads, self.manifest.threads)
        self._input_dtypes = [dtype_of(spec) for spec in self.manifest.native_inputs]
        self._output_dtypes = [dtype_of(spec) for spec in self.manifest.native_outputs]
        self._weights = artifact.weights if artifact.weights.size else aligned_bytes(0)
        code = native.best_code(artifact.code)
        self._library = native.ModelLibrary(code.library)
        self._pool = native.shared_pool(code.pool)
        # Each use of these two is one atomic operation, so there is no lock for a fork to catch.
        self._layouts: dict[tuple[Shape, ...], _Layout] = {}
        self._idle: list[_Workspace] = []

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One inference. The outputs are new arrays."""
        return self._call(arrays, None)

    def time_steps(self, arrays: Sequence[np.ndarray], calls: int) -> list[float]:
        """The mean seconds that each step of the plan takes, over `calls` inferences."""
        if calls < 1:
            raise TensmithError(f"timing needs at least one call, got {calls}")
        self.run(arrays)  # The first call pays for page faults and for starting threads.
        nanoseconds = np.zeros(len(self.manifest.steps), np.int64)
        for _ in range(calls):
            self._call(arrays, address_of(nanoseconds))
        return [int(total) / calls / 1e9 for total in nanoseconds]

    def _call(self, arrays: Sequence[np.ndarray], timings: int | None) -> list[np.ndarray]:
        # Plain loops and few calls: for a small model this function is most of the cost.
        dtypes = self._input_dtypes
        if len(arrays) != len(dtypes):
            names = ", ".join(spec.name for spec in self.manifest.native_inputs)
            expected = f"{len(dtypes)} input{'s' * (len(dtypes) != 1)} ({names})"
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
        layout = self._layouts.get(tuple(shapes)) or self._measure(tuple(shapes))
        for shape, dtype in layout.outputs:
            tensors.append(np.empty(shape, dtype))

        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        try:
            if workspace.layout is not layout:
                workspace.adopt(layout)
            for index, array in enumerate(tensors):
                workspace.tensors[index] = address_of(array)
            workspace.context.timings = timings
            workspace.context.failure = 0
            if self.manifest.may_not_end:
                status = self._run_interruptibly(workspace)
            else:
                status = self._library.run(workspace.address)
        finally:
            self._idle.append(workspace)
        if status:
            raise TensmithError(self._explain(status))
        return tensors[len(dtypes) :]

    def _run_interruptibly(self, workspace: _Workspace) -> int:
        """Python handles no signal while its main thread is in native code, so that one waits."""
        if threading.current_thread() is not threading.main_thread():
            return int(self._library.run(workspace.address))
        with ThreadPoolExecutor(1) as helper:
            try:
                return int(helper.submit(self._library.run, workspace.address).result())
            except BaseException:
                workspace.context.failure = native.INTERRUPTED
                raise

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
        if answers.min() < 0:
            raise TensmithError(f"the model cannot run on inputs of shapes {list(shapes)}")
        results = tuple(zip(measured[len(inputs) :], self._output_dtypes, strict=True))
        if len(self._layouts) >= MAX_LAYOUTS:
            self._layouts.clear()
        layout = self._layouts[shapes] = _Layout(sizes, arena_bytes, scratch_bytes, results)
        return layout

    def _new_workspace(self) -> _Workspace:
        context = native.Context(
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
