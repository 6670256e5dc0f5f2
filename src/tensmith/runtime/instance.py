"""A loaded model's effects: the state that it keeps, and the inputs that it overwrites.

Native code has none. It gives the new values as further outputs, which take effect here, and only
if the whole call succeeds.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from tensmith.core.forking import fork_safe
from tensmith.errors import TensmithError
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.interrupts import commit
from tensmith.runtime.signature import dtype_of

Given = TypeVar("Given")
Result = TypeVar("Result")

_OVERLAP_EFFORT = 100_000  # candidates that NumPy may try, before overlap is assumed


class Instance:
    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self.executable = Executable(artifact, threads)
        self.manifest = self.executable.manifest
        self._state = self._initial = self._as_state(artifact.state)  # replaced, never changed
        self._lock = fork_safe(threading.Lock())
        self._file = artifact.file

    def read_file(self, read: Callable[[Given], Result], given: Given) -> Result:
        """What a function without effects gives, unless the model's file has been overwritten."""
        return read(given) if self._file is None else self._file.reading(read, given)

    def reset_state(self) -> None:
        if self._file is not None:
            self._file.check()
        with self._lock:
            self._state = self._initial

    def get_state(self) -> tuple[bytes, ...]:
        """As the last call to finish left it."""
        return self.read_file(lambda state: tuple(array.tobytes() for array in state), self._state)

    def set_state(self, state: Sequence[bytes]) -> None:
        if list(map(len, state)) != [array.nbytes for array in self._initial]:
            raise TensmithError("the state does not have the sizes of the model's")
        with self._lock:
            self._state = self._as_state(state)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self.manifest.assumptions:
            self._check_assumptions(arrays)
        if not self.manifest.updates:
            return self.read_file(self.executable.run, arrays)
        manifest, count = self.manifest, len(self.manifest.inputs)
        names = [spec.name for spec in manifest.inputs]
        if len(arrays) != count:
            raise TensmithError(f"expected {count} inputs ({', '.join(names)}), got {len(arrays)}")
        changed = [number for number in manifest.updates if number < count]
        views = [_as_view(array) for array in arrays]
        for number in changed:
            if not (isinstance(views[number], np.ndarray) and views[number].flags.writeable):
                raise TensmithError(
                    f"the model changes input {names[number]!r} in place, "
                    "so it must be an array that can be written to"
                )
        refuse_overlap(names, views, changed)
        if not self._state:
            return self._apply(self.read_file(self.executable.run, arrays), views)
        with self._lock:
            return self._apply(self.read_file(self.executable.run, [*arrays, *self._state]), views)

    def _check_assumptions(self, arrays: Sequence[np.ndarray]) -> None:
        assumptions, first = self.manifest.assumptions, dict[int, str]()
        for spec, array in zip(self.manifest.inputs, arrays, strict=False):
            view, name = _as_view(array), spec.name
            is_strided = isinstance(view, np.ndarray) and not view.flags.c_contiguous
            if is_strided and "contiguous" in assumptions:
                raise TensmithError(
                    f"the model depends on the strides of its inputs, and was saved for contiguous "
                    f"ones: pass a contiguous copy of {name!r}"
                )
            if (earlier := first.setdefault(id(array), name)) != name and "distinct" in assumptions:
                raise TensmithError(
                    f"the model tests whether two inputs are the same object, and was saved for "
                    f"distinct ones, but {name!r} is {earlier!r}: pass a copy"
                )

    def _apply(self, results: list[np.ndarray], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        count, state = len(self.manifest.outputs), list(self._state)

        def change() -> None:
            for number, new in zip(self.manifest.updates, results[count:], strict=True):
                if number < len(inputs):
                    np.copyto(inputs[number], new)
                else:
                    state[number - len(inputs)] = new
            self._state = state

        commit(change)
        return results[:count]

    def _as_state(self, state: Sequence[bytes | memoryview]) -> list[np.ndarray]:
        return [
            np.frombuffer(data, dtype_of(spec)).reshape(spec.shape)  # type: ignore[arg-type]
            for data, spec in zip(state, self.manifest.state, strict=True)
        ]


def refuse_overlap(
    names: Sequence[str], arrays: Sequence[np.ndarray], changed: Iterable[int]
) -> None:
    """The model was compiled as if a write to one element changed no other."""
    for number in changed:
        array, subject = arrays[number], f"the model changes {names[number]!r} in place"
        if _overlaps_itself(array):
            raise TensmithError(f"{subject}, but its elements share memory: pass a copy")
        for name, other in zip(names, arrays, strict=True):
            if (
                name is not names[number]
                and isinstance(other, np.ndarray)
                and overlap(array, other)
            ):
                raise TensmithError(f"{subject}, but it overlaps {name!r}: pass a copy of one")


def overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: np.ndarray) -> bool:
    reach = array.itemsize
    for step, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and step < reach:
            return array.size > 0
        reach += step * (extent - 1)
    return False


def _as_view(value: np.ndarray) -> np.ndarray:
    """The caller's own memory. What is no array at all is left for the executable to refuse."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return value
