"""`tensmith run`."""

import argparse
from pathlib import Path

from tensmith.cli.arrays import write_arrays
from tensmith.cli.destination import check_destination
from tensmith.cli.inputs import read_inputs
from tensmith.cli.terminal import say, show_table
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.models.shapes import spell_shape
from tensmith.runtime.artifact import read_artifact
from tensmith.runtime.instance import Instance


def main(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output
    check_destination(output, ".npy", ".npz")
    artifact = read_artifact(arguments.artifact)
    names = [spec.name for spec in artifact.manifest.outputs]
    if output.suffix.lower() == ".npy" and len(names) != 1:
        raise TensmithError(
            f"the model has {counted(len(names), 'output')} ({', '.join(names)}), "
            "but an .npy file holds one: write an .npz file"
        )
    inputs = read_inputs(arguments.inputs, artifact.manifest)
    results = dict(zip(names, Instance(artifact, arguments.threads).run(inputs), strict=True))
    write_arrays(output, results)
    show_table(
        ("output", "dtype", "shape"),
        ((name, str(array.dtype), spell_shape(array.shape)) for name, array in results.items()),
    )
    say(f"Wrote {output}.")
