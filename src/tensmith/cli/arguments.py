"""The commands and their options."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from tensmith import __version__
from tensmith.cli.commands import (
    bench,
    compile,
    embed,
    generate,
    inspect,
    profile,
    run,
    serve,
    targets,
    transcribe,
    view,
)
from tensmith.cli.deployment import add_deployment
from tensmith.cli.precision import add_precision
from tensmith.cli.profiling import add_recording, add_viewing
from tensmith.cli.shapes import parse_input_shape
from tensmith.cli.terminal import print_error
from tensmith.errors import TensmithError
from tensmith.models.sources import FORMS
from tensmith.runtime.threads import resolve_threads


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_error(f"{message}\nSee `{self.prog} --help`.")
        self.exit(2)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options, with the function that carries them out as `command`."""
    parser = _Parser(
        prog="tensmith",
        description="Compiles a PyTorch or ONNX model to native code that runs without PyTorch.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, function: Callable[[argparse.Namespace], None], summary: str) -> _Parser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=function)
        return command

    command = add("compile", compile.main, "compile a model, check it against eager, and save it")
    command.add_argument("model", metavar="MODEL", help=f"a deferred FILE.pte, {FORMS}")
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="FILE.tsm; for C programs FILE.so or FILE.c; for an NPU FILE.pte or FILE.tflite",
    )
    _add_model_options(command)
    command.add_argument(
        "--verify", action="store_true", help="compare with eager module by module"
    )
    command.add_argument(
        "--dump", type=Path, metavar="DIR", help="write each stage's IR, the plan and the C here"
    )
    add_deployment(command)

    command = add("run", run.main, "run a compiled model on arrays, texts, images or sounds")
    command.add_argument("artifact", metavar="FILE.tsm")
    meaning = "FILE.npy, NAME=FILE.npy or FILE.npz; or what the model's task takes"
    inputs = command.add_argument("inputs", nargs="+", default=[], metavar="INPUT", help=meaning)
    inputs.required = False  # With nargs="*", they could not follow an option.
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        help="FILE.npz, FILE.npy for one output, or for a task FILE.json",
    )
    command.add_argument(
        "--seed", type=int, metavar="N", help="for the model's random numbers (default: a new one)"
    )
    _add_file_options(command)

    for name, module, summary in (
        ("generate", generate, "generate text with a language model, or chat"),
        ("embed", embed, "turn the texts of a file into vectors"),
        ("transcribe", transcribe, "turn speech into text or subtitles"),
        ("serve", serve, "answer OpenAI's API and the Open Inference Protocol over HTTP"),
    ):
        module.add_options(command := add(name, module.main, summary))
        _add_threads(command)

    command = add("bench", bench.main, "time a compiled model, or compile one and time eager too")
    command.add_argument("model", metavar="MODEL", help=f"FILE.tsm, {FORMS}")
    _add_entry(command)
    _add_model_options(command)

    command = add("inspect", inspect.main, "describe a compiled model without running its code")
    command.add_argument("artifact", metavar="FILE", help="FILE.tsm or FILE.pte")
    command.add_argument("--json", action="store_true", help="print JSON")
    _add_entry(command)

    command = add("profile", profile.main, "record where a script's or a model's time goes")
    add_recording(command, _add_file_options)
    add_viewing(add("view", view.main, "show a profile as a tree and a ranking, or as a page"))

    add(
        "targets",
        targets.main,
        "list the targets and instruction sets, and what a build here would use",
    )
    return parser.parse_args(argv)


def _add_model_options(command: _Parser) -> None:
    command.add_argument(
        "--input-shape",
        dest="shapes",
        type=_parsed_by(parse_input_shape),
        action="append",
        default=[],
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="such as 1x3x224x224 or input_ids=B:1..32,L:1..512:int64, once for each input",
    )
    command.add_argument(
        "--keep-output",
        dest="kept",
        action="append",
        metavar="NAME",
        help="of an ONNX model: a tensor to give in place of its own outputs; may be repeated",
    )
    command.add_argument(
        "--prompt",
        metavar="TEXT",
        help="what a sentence encoder puts before each text; by default its own, and '' for none",
    )
    _add_threads(command)
    add_precision(command)


def _add_file_options(command: argparse.ArgumentParser) -> None:
    _add_entry(command)
    _add_threads(command)


def _add_entry(command: argparse.ArgumentParser) -> None:
    command.add_argument("--entry", metavar="NAME", help="which, of a .tsm file that has several")


def _add_threads(command: argparse.ArgumentParser) -> None:
    count = _parsed_by(lambda text: resolve_threads(int(text)))
    meaning = "by default, one for each available CPU"
    command.add_argument("--threads", type=count, metavar="N", help=meaning)


def _parsed_by(parse: Callable[[str], object]) -> Callable[[str], object]:
    def count(text: str) -> object:  # argparse names it, for text that is no number
        try:
            return parse(text)
        except TensmithError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return count
