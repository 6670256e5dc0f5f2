"""A compiled model as its users call it: with nested arguments, by position or by name."""

import operator
import os
import pickle
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from tensmith.core.trees import Tree
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.runtime.artifact import map_artifact, parse_artifact
from tensmith.runtime.instance import Instance
from tensmith.runtime.manifest import Step
from tensmith.runtime.memory import aligned_copy
from tensmith.runtime.signature import fill_defaults


class LoadedModel:
    """Call it with NumPy arrays, or DLPack objects, as the original model was called."""

    def __init__(self, file: memoryview, name: str, threads: int | None) -> None:
        self._instance = instance = Instance(parse_artifact(file, name), threads)
        self._file, self._threads = file, None if threads is None else int(threads)
        arguments = instance.manifest.arguments
        self._parameters = dict(zip(map(str, arguments.keys), arguments.children, strict=True))
        self._results = instance.manifest.results
        self._defaults = instance.manifest.defaults
        flat = all(child.kind == "tensor" for child in arguments.children)
        self._flat_count = len(arguments.children) if flat and not self._defaults else None

    @property
    def plan(self) -> tuple[Step, ...]:
        """The steps of an inference, in launch order."""
        return self._instance.manifest.steps

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays = args if len(args) == self._flat_count and not kwargs else self._bind(args, kwargs)
        outputs = self._instance.run(arrays)
        return self._results.nest(iter(outputs))

    def reset_state(self) -> None:
        """Gives the buffers that the model updates the values that they were saved with."""
        self._instance.reset_state()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        data = self._instance.read_file(bytes, self._file)  # A view could change before it is sent.
        file = pickle.PickleBuffer(data) if operator.index(protocol) >= 5 else data
        return unpickle, (file, self._instance.get_state(), self._threads)

    def __copy__(self) -> "LoadedModel":
        """Shares everything, the state too. Without this, `copy` would take the way of a pickle."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return f"<tensmith model ({', '.join(self._parameters)}), {len(self.plan)} steps>"

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        parameters = self._parameters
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
        fill_defaults(self._instance.manifest.inputs, self._defaults, arrays)
        return arrays

    def _mistake(self, problem: str) -> TensmithError:
        count, names = counted(len(self._parameters), "argument"), ", ".join(self._parameters)
        return TensmithError(f"the model takes {count} ({names}), but {problem}")


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> LoadedModel:
    """Loads a saved model. The file holds native code, so load only one that you trust."""
    return LoadedModel(*map_artifact(path), threads)


def unpickle(file: bytes | memoryview, state: Sequence[bytes], threads: int | None) -> LoadedModel:
    """Stored pickles call this, so its module, its name and its arguments must not change."""
    model = LoadedModel(aligned_copy(file), "the pickled model", threads)
    model._instance.set_state(state)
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
