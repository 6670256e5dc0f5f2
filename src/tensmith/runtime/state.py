"""The state of one session of a loaded model."""

import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np

from tensmith.core.forking import fork_safe
from tensmith.errors import TensmithError
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.keys import Keys
from tensmith.runtime.signature import as_input, dtype_of, wrong_shape

Result = TypeVar("Result")
Arrays = dict[str, np.ndarray]
Runner = Callable[[Sequence[Any]], list[np.ndarray]]


class State(MutableMapping[str, np.ndarray]):
    """A model's state by name. Reading gives a copy as the last call to finish left it."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact, self._specs = artifact, artifact.state_specs
        self._lock, self._in_use = fork_safe(threading.RLock()), fork_safe(threading.Lock())
        self._arrays = self._first()

    def __getitem__(self, name: str) -> np.ndarray:
        return self._holding(lambda arrays: _snapshot(arrays[name]))

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __delitem__(self, name: str) -> NoReturn:
        raise TensmithError("the state's names are fixed: assign to one, or call reset_state()")

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def __contains__(self, name: object) -> bool:
        return name in self._specs

    def __repr__(self) -> str:
        return f"<tensmith state ({', '.join(self)})>"

    def copy(self) -> Arrays:
        """All of it, with no call between one tensor and the next."""
        return self._holding(lambda arrays: {name: _snapshot(x) for name, x in arrays.items()})

    def update(self, values: Any = (), /, **more: Any) -> None:
        """Sets all of these or, if one does not fit, none."""
        given = dict(values.copy() if isinstance(values, State) else values, **more)
        new = {name: self._checked(name, value) for name, value in given.items()}
        self._holding(lambda arrays: arrays.update(new))

    def reset(self) -> None:
        first = self._first()
        self._holding(lambda arrays: arrays.update(first))

    def run(self, executable: Executable, inputs: Sequence[Any], *key: Any) -> list[np.ndarray]:
        specs = executable.signature.state
        return self._holding(
            lambda own: executable.run(inputs, [*(own[x.name] for x in specs), *key])
        )

    def _holding(self, use: Callable[[Arrays], Result]) -> Result:
        """Two plain locks, for Ctrl-C cannot leave those held, and a fork frees them."""
        with self._lock:
            if self._in_use.locked():  # by this very thread
                raise TensmithError(
                    "a signal's handler cannot use the state while it interrupts a call that is "
                    "changing it: let it raise, or set a flag"
                )
            with self._in_use:
                return use(self._arrays)

    def _first(self) -> Arrays:
        """Zeros take no memory until they are written, so a cache grows with its use."""

        def copy(saved: Mapping[str, np.ndarray]) -> Arrays:
            return {
                name: np.array(saved[name])
                if name in saved
                else np.zeros(list(map(int, spec.shape)), dtype_of(spec))
                for name, spec in self._specs.items()
            }

        file, saved = self._artifact.file, self._artifact.state
        return copy(saved) if file is None else file.reading(copy, saved)

    def _checked(self, name: str, value: Any) -> np.ndarray:
        if name not in self._specs:
            raise TensmithError(f"the model has no state {name!r}; it has {list(self._specs)}")
        spec = self._specs[name]
        # An .npz file keeps bfloat16 and FP8 as bare bytes.
        if isinstance(value, np.ndarray) and value.dtype == f"V{dtype_of(spec).itemsize}":
            value = value.view(dtype_of(spec)) if dtype_of(spec).kind == "V" else value
        if type(value) in (bool, int, float):
            value = _number(value, dtype_of(spec))
        array = as_input(value, spec, "state")
        if array.shape != spec.shape:
            raise wrong_shape(spec, array.shape, role="state")
        return array.copy()


def _number(value: float, dtype: np.dtype) -> np.ndarray:
    """In that dtype if it holds the number, so that a fraction is never cut to an integer."""
    given = np.asarray(value)
    with np.errstate(all="ignore"):
        cast = given.astype(dtype)
    return cast if cast == given or (dtype.kind == "f" and np.isfinite(cast)) else given


def _snapshot(array: np.ndarray) -> np.ndarray:
    """Read-only, so that a write which was meant for the state raises, and is not lost."""
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def runner(executable: Executable, state: State, keys: Keys) -> Runner:
    """Calls that touch no state need not wait for each other."""
    has_state = bool(executable.signature.state)
    if not executable.signature.draws:
        return partial(state.run, executable) if has_state else executable.run
    if has_state:
        return lambda inputs: state.run(executable, inputs, keys.take())
    return lambda inputs: executable.run(inputs, [keys.take()])
