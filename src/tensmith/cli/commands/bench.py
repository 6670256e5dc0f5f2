"""`tensmith bench`."""

import argparse

import numpy as np

from tensmith.cli.precision import Lowering, read_lowering
from tensmith.cli.sources import is_artifact, parse_source
from tensmith.cli.terminal import counted, note, say, show_table, spell_seconds
from tensmith.cli.timing import median_seconds
from tensmith.errors import TensmithError
from tensmith.runtime.artifact import read_artifact
from tensmith.runtime.instance import Instance
from tensmith.runtime.manifest import TensorSpec
from tensmith.runtime.signature import dtype_of
from tensmith.runtime.threads import resolve_threads

_TIMED_SIZE = 64  # of a dynamic size, or as near as its range allows


def main(arguments: argparse.Namespace) -> None:
    (_time_artifact if is_artifact(arguments.model) else _time_beside_eager)(arguments)


def _time_artifact(arguments: argparse.Namespace) -> None:
    if arguments.shapes:
        raise TensmithError("a compiled model carries its shapes: leave out --input-shape")
    if read_lowering(arguments) != Lowering():
        raise TensmithError("a compiled model carries its precision: leave out --precision")
    instance = Instance(read_artifact(arguments.model), arguments.threads)
    sizes = {
        size.name: min(max(size.low, _TIMED_SIZE), size.high) for size in instance.manifest.sizes
    }
    inputs = [_made_up(spec, sizes) for spec in instance.manifest.inputs]
    (seconds,) = median_seconds([lambda: instance.run(inputs)])
    threads = counted(instance.executable.threads, "thread")
    where = "".join(f", {name} = {size}" for name, size in sizes.items())
    say(f"{spell_seconds(seconds)} a call (median) on {threads}{where}")


def _time_beside_eager(arguments: argparse.Namespace) -> None:
    source, lowering = parse_source(arguments.model), read_lowering(arguments)
    threads = resolve_threads(arguments.threads)

    import torch

    from tensmith.cli.models.build import build_checked

    torch.set_num_threads(threads)
    subject, compiled = build_checked(source, arguments.shapes, threads, lowering)
    eager, (args, kwargs) = subject.eager, subject.inputs
    note("Timing")
    with torch.inference_mode():
        theirs, ours = median_seconds(
            [lambda: eager(*args, **kwargs), lambda: compiled(*args, **kwargs)]
        )
    show_table(
        (f"on {counted(threads, 'thread')}", "median", "speed"),
        [
            ("eager", spell_seconds(theirs), "1.00x"),
            ("tensmith", spell_seconds(ours), f"{theirs / ours:.2f}x"),
        ],
        figures=("median", "speed"),
    )


def _made_up(spec: TensorSpec, sizes: dict[str, int]) -> np.ndarray:
    """A file does not say which integers are valid, but 0 is an index into any table."""
    shape = [extent if isinstance(extent, int) else sizes.get(extent, -1) for extent in spec.shape]
    if -1 in shape:
        raise TensmithError(f"cannot make up input {spec.name!r}, as its shape is a formula")
    dtype = dtype_of(spec)
    if "mask" in spec.name:
        return np.ones(shape, dtype)
    if dtype.kind == "f":
        return np.random.default_rng(0).random(shape).astype(dtype)
    return np.zeros(shape, dtype)
