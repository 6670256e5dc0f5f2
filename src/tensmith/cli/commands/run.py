"""`tensmith run`."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tensmith.cli.arrays import read_arrays, write_arrays
from tensmith.cli.destination import check_destination
from tensmith.cli.shapes import spell_shape
from tensmith.cli.terminal import counted, say, show_table
from tensmith.core.dtypes import EXOTIC, unsigned
from tensmith.errors import TensmithError
from tensmith.runtime.artifact import read_artifact
from tensmith.runtime.instance import Instance


def main(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output
    check_destination(output, ".npy", ".npz")
    artifact = read_artifact(arguments.artifact)
    names = [spec.name for spec in artifact.manifest.outputs]
    if output.suffix == ".npy" and len(names) != 1:
        raise TensmithError(
            f"the model has {counted(len(names), 'output')} ({', '.join(names)}), "
            "but an .npy file holds one: write an .npz file"
        )
    inputs = _bind(arguments.inputs, [spec.name for spec in artifact.manifest.inputs])
    for number, spec in enumerate(artifact.manifest.inputs):
        if spec.dtype in EXOTIC and inputs[number].dtype == unsigned(EXOTIC[spec.dtype]):
            inputs[number] = inputs[number].view(EXOTIC[spec.dtype])
    results = dict(zip(names, Instance(artifact, arguments.threads).run(inputs), strict=True))
    write_arrays(output, results)
    show_table(
        ("output", "dtype", "shape"),
        ((name, str(array.dtype), spell_shape(array.shape)) for name, array in results.items()),
    )
    say(f"Wrote {output}.")


def _bind(texts: Sequence[str], names: Sequence[str]) -> list[np.ndarray]:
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
    if missing := left[len(unnamed) :]:
        raise TensmithError(f"{takes}, but got nothing for {', '.join(missing)}")
    named.update(zip(left, unnamed, strict=True))
    return [named[name] for name in names]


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
