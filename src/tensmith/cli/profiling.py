"""The options of `profile` and `view`."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tensmith.profiler.recording import CONTEXTS, HOOKS, SUFFIXES
from tensmith.profiler.stacks import FRAME_FORMATS


def add_recording(
    command: argparse.ArgumentParser, add_threads: Callable[[argparse.ArgumentParser], None]
) -> None:
    def add_options(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("-n", "--name", default="tensmith", help="writes NAME.hatchet; by default tensmith")
        add(
            "-c",
            "--context",
            choices=CONTEXTS,
            default="shadow",
            help="shadow has your scopes, and python the calls inside them too",
        )
        add(
            "-d",
            "--data",
            choices=SUFFIXES,
            default="tree",
            help="trace writes NAME.chrome_trace for Perfetto instead",
        )
        add("-k", "--hook", choices=HOOKS, help="record each kernel's launch_metadata")
        add(
            "-b",
            "--backend",
            help="Proton's cupti, rocprofiler or roctracer; all are the same here",
        )
        add("-m", "--mode", help="refused: none of Proton's modes exists here")
        add("--calls", type=_at_least(1, int), metavar="N", help="of a .tsm file; by default 50")
        add_threads(parser)

    def parse_options(words: Sequence[str], arguments: argparse.Namespace) -> list[str]:
        """Parses the options after a `.tsm` file, which has none itself. Returns its inputs."""
        parser = type(command)(command.prog, allow_abbrev=False)
        add_options(parser)
        parser.add_argument("inputs", nargs="*")
        return list(parser.parse_intermixed_args(words, arguments).inputs)

    add_options(command)
    command.add_argument(
        "--instrument",
        choices=("print-mem-spaces", "count-mem"),
        help="list where each kernel that is built loads and stores, or count the bytes there",
    )
    command.add_argument(
        "--target",
        dest="gpu",
        metavar="GPU",
        help="list that for a GPU that need not be here: cuda:90 or hip:gfx942",
    )
    command.usage = (
        "%(prog)s [options] (SCRIPT.py [ARG...] | pytest [ARG...] | FILE.tsm [INPUT...])"
    )
    command.add_argument("target", nargs=argparse.REMAINDER, help="what to run, with its arguments")
    command.set_defaults(parse_options=parse_options)


def add_viewing(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("profile", type=Path, metavar="NAME.hatchet")
    add("-l", "--list", action="store_true", help="list the profile's metrics")
    add(
        "-m",
        "--metrics",
        metavar="NAME,...",
        help="show these, such as time/ms,gflop/s; then -i, -e and -t work as in proton-viewer",
    )
    add("-f", "--format", choices=FRAME_FORMATS, default="full", help="of Python frames' names")
    add("--print-sorted", action="store_true", help="with -m, rank by the first metric too")
    add("-i", "--include", type=_pattern, metavar="REGEX", help="only paths that match somewhere")
    add("-e", "--exclude", type=_pattern, metavar="REGEX", help="leave out paths that do")
    add("-d", "--depth", type=_at_least(0, int), metavar="N", help="levels of the tree to show")
    add(
        "-t",
        "--threshold",
        type=_at_least(0, float),
        default=0,
        metavar="PERCENT",
        help="leave out what has a smaller share of the time",
    )
    add("--top", type=_at_least(0, int), default=20, metavar="N", help="rows of the ranking; 20")
    add(
        "--diff",
        "-diff",
        "--diff-profile",
        type=Path,
        metavar="BEFORE.hatchet",
        help="show what has changed since this one",
    )
    add(
        "--html",
        type=Path,
        nargs="?",
        const=True,
        metavar="FILE.html",
        help="write a page instead; by default NAME.html",
    )


def _at_least(least: int, kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"it must be {least} or more, but is {text}")
        return value

    return number


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None
