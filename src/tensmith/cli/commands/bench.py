"""`tensmith bench`."""

import argparse

from tensmith.cli.inputs import load_call
from tensmith.cli.precision import compile_options, sets_precision
from tensmith.cli.terminal import note, say, show_table, spell_seconds
from tensmith.cli.timing import median_seconds
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.models.files import is_artifact
from tensmith.models.sources import parse_source
from tensmith.runtime.threads import resolve_threads


def main(arguments: argparse.Namespace) -> None:
    (_time_artifact if is_artifact(arguments.model) else _time_beside_eager)(arguments)


def _time_artifact(arguments: argparse.Namespace) -> None:
    if arguments.shapes:
        raise TensmithError("a compiled model carries its shapes: leave out --input-shape")
    if arguments.kept:
        raise TensmithError("a compiled model carries its outputs: leave out --keep-output")
    if arguments.prompt is not None:
        raise TensmithError("a compiled model carries its prompt: leave out --prompt")
    if sets_precision(arguments):
        raise TensmithError("a compiled model carries its precision: leave out --precision")
    call = load_call(arguments.model, arguments, None)
    (seconds,) = median_seconds([call.run])
    threads = counted(call.executable.threads, "thread")
    say(f"{spell_seconds(seconds)} a call (median) on {threads}{call.where}")


def _time_beside_eager(arguments: argparse.Namespace) -> None:
    if arguments.entry is not None:
        raise TensmithError("--entry is for a .tsm file")
    source = parse_source(arguments.model, arguments.prompt)
    threads = arguments.threads = resolve_threads(compile_options(arguments)["threads"])
    if source.kind == "onnx":
        from tensmith.cli.build_onnx import build_onnx

        model, example = build_onnx(source, arguments)
        (seconds,) = median_seconds([lambda: model(*example)])
        say(f"{spell_seconds(seconds)} a call (median) on {counted(threads, 'thread')}")
        return

    import torch

    from tensmith.cli.build import build_checked

    torch.set_num_threads(threads)
    subject, compiled = build_checked(source, arguments)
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
