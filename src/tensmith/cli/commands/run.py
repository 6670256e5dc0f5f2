"""`tensmith run`."""

import argparse
from pathlib import Path

from tensmith.cli.arrays import write_arrays
from tensmith.cli.inputs import load_entry, read_inputs
from tensmith.cli.terminal import say, show_table
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.models.shapes import spell_shape
from tensmith.runtime.files import check_writable


def main(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output
    check_writable(output, ".npy", ".npz")
    executable, run = load_entry(arguments.artifact, arguments, arguments.seed)
    names = [spec.name for spec in executable.signature.outputs]
    if output.suffix.lower() == ".npy" and len(names) != 1:
        raise TensmithError(
            f"the model has {counted(len(names), 'output')} ({', '.join(names)}), "
            "but an .npy file holds one: write an .npz file"
        )
    inputs = read_inputs(arguments.inputs, executable.signature)
    results = dict(zip(names, run(inputs), strict=True))
    write_arrays(output, results)
    show_table(
        ("output", "dtype", "shape"),
        ((name, str(array.dtype), spell_shape(array.shape)) for name, array in results.items()),
    )
    say(f"Wrote {output}.")
