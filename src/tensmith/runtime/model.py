"""A compiled model as its users call it: with nested arguments, by position or by name."""

import json
import operator
import os
import pickle
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, SupportsIndex

import numpy as np

from tensmith.core.extras import require
from tensmith.core.trees import FORWARD, Tree, entry_of
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.runtime.artifact import WEIGHTS, Entries, choose_entry
from tensmith.runtime.conversion import converted
from tensmith.runtime.files import replacing
from tensmith.runtime.keys import Keys
from tensmith.runtime.manifest import Step, TensorSpec
from tensmith.runtime.memory import aligned_copy
from tensmith.runtime.signature import as_array, dtype_of, fill_defaults, fixed_bytes
from tensmith.runtime.state import State, runner
from tensmith.runtime.traces import Traces
from tensmith.runtime.tsm import map_artifact, parse_artifact, write_artifact


class LoadedEntry:
    """Call it with NumPy arrays, or DLPack objects, as the original method was called."""

    def __init__(self, traces: Traces, state: State, keys: Keys) -> None:
        self._executable = executable = traces.first
        self._choose = traces.choose if len(traces.executables) > 1 else None
        self._runs = [(runner(x, state, keys), x.signature.results) for x in traces.executables]
        arguments = executable.signature.arguments
        self._parameters = {str(key): tree for key, tree in arguments.items()}
        self._defaults = executable.signature.defaults
        # What the model writes to must be the caller's own array.
        specs, written = executable.signature.inputs, executable.signature.updates
        self._convertible = [(n, x, dtype_of(x)) for n, x in enumerate(specs) if n not in written]
        flat = all(child.kind == "tensor" for child in arguments.children)
        self._flat_count = len(arguments.children) if flat and not self._defaults else None

    @property
    def plan(self) -> tuple[Step, ...]:
        """The steps of a call, in launch order."""
        return self._executable.plan.steps

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each tensor's name, dtype and shape. A dynamic size is a name."""
        return self._executable.signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._executable.signature.outputs

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """A call with flat tensors, by the names in `inputs` and `outputs`."""
        names = [x.name for x in self.inputs]
        missing = (x for n, x in enumerate(names) if x not in inputs and n not in self._defaults)
        if wrong := [
            *(f"got {x!r}" for x in inputs if x not in names),
            *(f"{x!r} is missing" for x in missing),
        ]:
            raise TensmithError(f"the model takes {', '.join(names) or 'nothing'}, but {wrong[0]}")
        arrays = self._completed(list(map(inputs.get, names)))
        run, _ = self._runs[self._choose(arrays) if self._choose else 0]
        return {x.name: array for x, array in zip(self.outputs, run(arrays), strict=True)}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = len(args) == self._flat_count and not kwargs and not any(map(_has_keys, args))
        arrays = self._completed(list(args) if is_flat else self._bind(args, kwargs))
        run, results = self._runs[self._choose(arrays) if self._choose else 0]
        return run(arrays)[0] if results.kind == "tensor" else results.nest(iter(run(arrays)))

    def __repr__(self) -> str:
        return f"({', '.join(self._parameters)}), {len(self.plan)} steps"

    def _completed(self, arrays: list[Any]) -> list[Any]:
        for number, spec, dtype in self._convertible:
            if type(x := arrays[number]) is not np.ndarray or x.dtype is not dtype:
                arrays[number] = converted(x, spec)
        if self._defaults:
            fill_defaults(self.inputs, self._defaults, arrays)
        return arrays

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        parameters = self._parameters
        takes_tensors = all(x.kind != "dict" for x in parameters.values())
        if len(args) == 1 and not kwargs and isinstance(args[0], Mapping) and takes_tensors:
            return self._bind((), dict(args[0]))  # as a tokenizer gives them
        if len(args) > len(parameters):
            raise self._mistake(f"got {len(args)} arguments")
        given = dict(zip(parameters, args, strict=False))
        for name, value in kwargs.items():
            if name not in parameters:
                raise self._mistake(f"got an unknown argument {name!r}")
            if name in given:
                raise self._mistake(f"got argument {name!r} twice")
            given[name] = value
        arrays: list[Any] = []
        for name, tree in parameters.items():
            if name in given:
                _flatten(tree, given[name], name, arrays)
            elif tree.kind == "tensor" and tree.value is not None:
                arrays.append(None)
            elif any(tree.tensors()):
                raise self._mistake(f"argument {name!r} is missing")
        return arrays

    def _mistake(self, problem: str) -> TensmithError:
        count, names = counted(len(self._parameters), "argument"), ", ".join(self._parameters)
        return TensmithError(f"the model takes {count} ({names}), but {problem}")


class LoadedModel:
    """One session of a saved model. Calling it runs `forward`, or its only entry."""

    def __init__(
        self, file: memoryview, name: str, threads: int | None, seed: int | None = None
    ) -> None:
        self._artifact = artifact = parse_artifact(file, name)
        names = dict.fromkeys(map(entry_of, artifact.entries))
        self._traces = {key: Traces(artifact, threads, key) for key in names}
        self._file, self._threads = file, None if threads is None else int(threads)
        self._start(Keys(seed))

    def _start(self, keys: Keys) -> None:
        self._state, self._keys = State(self._artifact), keys
        self._entries = {
            name: LoadedEntry(x, self._state, keys) for name, x in self._traces.items()
        }
        self._default = self._entries.get(FORWARD)

    @property
    def entries(self) -> Mapping[str, LoadedEntry]:
        return Entries(self._entries)

    @property
    def plan(self) -> tuple[Step, ...]:
        """The steps of each entry, in launch order."""
        return tuple(step for entry in self._entries.values() for step in entry.plan)

    @property
    def main_entry(self) -> str:
        """The name of the one that calling the model runs."""
        return choose_entry(self._entries)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._entries[self.main_entry].inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._entries[self.main_entry].outputs

    @property
    def state(self) -> State:
        return self._state

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        if missing := [name for name in self._state if name not in values]:
            raise TensmithError(f"the new state lacks {missing[0]!r}: to set a part, use update()")
        self._state.update(values)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._default or self._entries[self.main_entry])(*args, **kwargs)

    def session(self, *, seed: int | None = None) -> "LoadedModel":
        """Shares the code and the weights, and starts from the state that was saved.

        Its random numbers are its own. Without `seed`, they follow from this model's seed.
        """
        twin = self.__copy__()
        twin._start(self._keys.spawn() if seed is None else Keys(seed))
        return twin

    def reset_state(self) -> None:
        """Gives the buffers that the model updates the values that they were saved with."""
        self._state.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """The same model, with the state of now as the one that it starts from."""
        artifact, file = replace(self._artifact, state=self._state.copy()), self._artifact.file
        if file is None:
            write_artifact(artifact, path)
        else:  # which may be overwritten meanwhile
            file.reading(lambda x: write_artifact(x, path), artifact)

    def save_weights(self, path: str | os.PathLike[str]) -> None:
        """Of a step of training: the model's state dict as it is now, in a safetensors file."""
        if WEIGHTS not in self._artifact.attachments:
            raise TensmithError("only a step of training has weights to save")
        require("safetensors", "text", "writing safetensors")
        from safetensors.numpy import save

        state, names = self._state.copy(), json.loads(self._artifact.attachments[WEIGHTS])
        with replacing(path) as file:
            file.write(save({key: state[x] for key, x in names.items()}, {"format": "pt"}))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        watched = self._artifact.file  # A view could change before it is sent.
        data = bytes(self._file) if watched is None else watched.reading(bytes, self._file)
        file = pickle.PickleBuffer(data) if operator.index(protocol) >= 5 else data
        state = tuple(array.tobytes() for array in self._state.copy().values())
        return unpickle, (file, state, self._threads)

    def __copy__(self) -> "LoadedModel":
        """Shares everything, the state too. Without this, `copy` would take the way of a pickle."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        named = (f"{key * (key != FORWARD)}{entry}" for key, entry in self._entries.items())
        return f"<tensmith model {'; '.join(named)}>"


def load(
    path: str | os.PathLike[str], *, threads: int | None = None, seed: int | None = None
) -> LoadedModel:
    """Loads a saved model. The file holds native code, so load only one that you trust.

    `seed` decides the random numbers that it draws in this process. A forked one draws others.
    """
    return LoadedModel(*map_artifact(path), threads, seed)


def unpickle(file: bytes | memoryview, state: Sequence[bytes], threads: int | None) -> LoadedModel:
    """Stored pickles call this, so its module, its name and its arguments must not change."""
    model = LoadedModel(aligned_copy(file), "the pickled model", threads)
    specs = model._artifact.state_specs.values()
    if list(map(len, state)) != list(map(fixed_bytes, specs)):
        raise TensmithError("the state does not have the sizes of the model's")
    model.state.update({x.name: as_array(data, x) for x, data in zip(specs, state, strict=True)})
    return model


def _flatten(tree: Tree, value: Any, place: str, arrays: list[Any]) -> None:
    """Appends the tensors of the argument at `place`, and checks the rest of it."""
    if tree.kind == "tensor":
        arrays.append(value)
    elif tree.kind == "constant":
        plain = value.item() if isinstance(value, np.generic) else value
        # By spelling, which tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself.
        if type(plain) is not type(tree.value) or repr(plain) != repr(tree.value):
            raise TensmithError(
                f"argument {place} was fixed at {tree.value!r} when the model was compiled, "
                f"got {_described(value)}"
            )
    elif tree.kind == "dict":
        if not isinstance(value, Mapping) or any(key not in tree.keys for key in value):
            raise TensmithError(
                f"argument {place}: expected a dict with keys {list(tree.keys)}, "
                f"got {_described(value)}"
            )
        for key, child in zip(tree.keys, tree.children, strict=True):
            if key in value:
                _flatten(child, value[key], f"{place}[{key!r}]", arrays)
            elif any(child.tensors()):
                raise TensmithError(f"argument {place}[{key!r}] is missing")
    else:
        if not isinstance(value, tuple | list) or (
            len(value) > len(tree.children)
            or any(any(x.tensors()) for x in tree.children[len(value) :])
        ):
            raise TensmithError(
                f"argument {place}: expected a {tree.kind} of {len(tree.children)}, "
                f"got {_described(value)}"
            )
        for index, item in enumerate(value):
            _flatten(tree.children[index], item, f"{place}[{index}]", arrays)


def _described(value: object) -> str:
    if isinstance(value, Mapping):
        return f"a dict with keys {reprlib.repr(list(value))}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None or isinstance(value, int | float | str | np.generic):
        return reprlib.repr(value)
    return type(value).__name__


def _has_keys(value: object) -> bool:
    return hasattr(value, "keys")  # which is far quicker to ask than whether it is a Mapping
