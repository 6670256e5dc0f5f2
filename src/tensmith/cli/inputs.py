"""Arrays for a compiled model's inputs, read from files or generated."""

import argparse
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensmith.cli.arrays import read_arrays
from tensmith.core.dtypes import EXOTIC, FLOATS, NARROW_FLOATS, unsigned
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.runtime.artifact import choose_entry
from tensmith.runtime.conversion import converted
from tensmith.runtime.executable import Executable
from tensmith.runtime.keys import Keys
from tensmith.runtime.manifest import Signature, TensorSpec
from tensmith.runtime.signature import dtype_of, fill_defaults
from tensmith.runtime.state import State, runner
from tensmith.runtime.traces import Traces
from tensmith.runtime.tsm import read_artifact

_TIMED_SIZE = 64  # of a dynamic size, or as near as its range allows


@dataclass(frozen=True)
class FileCall:
    """A call of the entry that `--entry` names, on a state of its own."""

    executable: Executable  # of the trace that serves the inputs
    run: Callable[[], list[np.ndarray]]
    where: str  # a suffix for a message, with any dynamic sizes that were made up


def load_call(
    path: str, arguments: argparse.Namespace, files: Sequence[str] | None, seed: int | None = None
) -> FileCall:
    """Without `files`, the inputs are made up."""
    artifact = read_artifact(path)
    traces = Traces(artifact, arguments.threads, choose_entry(artifact.entries, arguments.entry))
    signature = traces.first.signature
    inputs, where = (
        synthetic_inputs(signature) if files is None else (read_inputs(files, signature), "")
    )
    executable = traces.executables[traces.choose(inputs)]
    run = runner(executable, State(artifact), Keys(seed))
    return FileCall(executable, partial(run, inputs), where)


def read_inputs(texts: Sequence[str], signature: Signature) -> list[np.ndarray]:
    names = [spec.name for spec in signature.inputs]
    inputs = _bind(texts, names, optional={names[number] for number in signature.defaults})
    for number, spec in enumerate(signature.inputs):
        if spec.dtype in EXOTIC and getattr(inputs[number], "dtype", None) == unsigned(
            EXOTIC[spec.dtype]
        ):
            inputs[number] = inputs[number].view(EXOTIC[spec.dtype])
        inputs[number] = converted(inputs[number], spec)
    fill_defaults(signature.inputs, signature.defaults, inputs)
    return inputs


def synthetic_inputs(signature: Signature) -> tuple[list[np.ndarray], str]:
    """Inputs for timing, and a suffix for a message that gives the dynamic sizes chosen."""
    sizes = {size.name: min(max(size.low, _TIMED_SIZE), size.high) for size in signature.sizes}
    where = "".join(f", {name} = {size}" for name, size in sizes.items())
    return [_synthetic(spec, sizes) for spec in signature.inputs], where


def _synthetic(spec: TensorSpec, sizes: dict[str, int]) -> np.ndarray:
    """Integers are 0, an index into any table, as a file does not say which are valid."""
    shape = [extent if isinstance(extent, int) else sizes.get(extent, -1) for extent in spec.shape]
    if -1 in shape:
        raise TensmithError(f"cannot generate input {spec.name!r}, as its shape is a formula")
    dtype = dtype_of(spec)
    if "mask" in spec.name:
        return np.ones(shape, dtype)
    if dtype in FLOATS + NARROW_FLOATS:
        # Small, so that they lie within the range of an int8 model.
        return (np.random.default_rng(0).random(shape) / 64).astype(dtype)
    return np.zeros(shape, dtype)


def _bind(texts: Sequence[str], names: Sequence[str], optional: Collection[str]) -> list[Any]:
    """An array for each input. Those without a name go, in order, to the inputs that are left."""
    takes = f"the model takes {counted(len(names), 'input')} ({', '.join(names)})"
    named: dict[str, np.ndarray] = {}
    unnamed = []
    for text in texts:
        for name, array in _arrays_in(text):
            if name is None:
                unnamed.append(array)
            elif name not in names:
                raise TensmithError(f"{takes}, but {text!r} gives one named {name!r}")
            elif name in named:
                raise TensmithError(f"input {name!r} is given twice")
            else:
                named[name] = array
    left = [name for name in names if name not in named]
    if len(unnamed) > len(left):
        raise TensmithError(f"{takes}, but got {len(named) + len(unnamed)}")
    if missing := [name for name in left[len(unnamed) :] if name not in optional]:
        raise TensmithError(f"{takes}, but got nothing for {', '.join(missing)}")
    named.update(zip(left, unnamed, strict=False))
    return [named.get(name) for name in names]


def _arrays_in(text: str) -> Iterator[tuple[str | None, np.ndarray]]:
    has_name = "=" in text and not Path(text).exists()
    name, path = text.split("=", 1) if has_name else (None, text)
    contents = read_arrays(Path(path))
    if isinstance(contents, np.ndarray):
        yield name, contents
    elif name is not None:
        raise TensmithError(f"{path!r} is an .npz file, which names its own arrays: drop {name}=")
    elif list(contents) == [f"arr_{index}" for index in range(len(contents))]:
        yield from ((None, array) for array in contents.values())  # as `np.savez(file, a, b)` has
    else:
        yield from contents.items()
