"""`tensmith run`."""

import argparse
from pathlib import Path

from tensmith.cli.arrays import write_arrays
from tensmith.cli.inputs import load_call
from tensmith.cli.terminal import say, show_table
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.models.shapes import spell_shape
from tensmith.runtime.files import check_writable


def main(arguments: argparse.Namespace) -> None:
    from tensmith.cli.run_task import names_arrays, run_task
    from tensmith.tasks.opening import task_of_file

    if not any(map(names_arrays, arguments.inputs)) and (kind := task_of_file(arguments.artifact)):
        run_task(kind, arguments)
        return
    output: Path | None = arguments.output
    if output is None:
        raise TensmithError("the model gives arrays: name an .npy or .npz file for them, with -o")
    check_writable(output, ".npy", ".npz")
    call = load_call(arguments.artifact, arguments, arguments.inputs, arguments.seed)
    names = [spec.name for spec in call.executable.signature.outputs]
    if output.suffix.lower() == ".npy" and len(names) != 1:
        raise TensmithError(
            f"the model has {counted(len(names), 'output')} ({', '.join(names)}), "
            "but an .npy file holds one: write an .npz file"
        )
    results = dict(zip(names, call.run(), strict=True))
    write_arrays(output, results)
    show_table(
        ("output", "dtype", "shape"),
        ((name, str(array.dtype), spell_shape(array.shape)) for name, array in results.items()),
    )
    say(f"Wrote {output}.")
