"""The options that say where a compiled model is to run, and in what form."""

import argparse
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from tensmith.cli.destination import check_destination
from tensmith.errors import TensmithError

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


@dataclass(frozen=True)
class Deployment:
    target: str = "native"
    io: str | None = None


def add_deployment(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("other machines, and C programs").add_argument
    add("--target", default="native", help="by default this CPU; `tensmith targets` lists them")
    add("--io", choices=["int8"], help="take and give codes, with their scales in the header")
    for name in ("ram", "flash"):
        add(
            f"--{name}", type=_bytes, metavar="SIZE", help=f"a microcontroller's {name}, as in 512K"
        )
    add("--test-vector", action="store_true", help="write an input and its output as C arrays too")


def choose_outputs(arguments: argparse.Namespace, name: str) -> list[Path]:
    """The files to write, the main one first. It reports a slip before torch is imported."""
    from tensmith.targets.c.files import paths_for
    from tensmith.targets.cpu.compilers import compiler_for
    from tensmith.targets.cpu.target import target_named

    target = target_named(arguments.target)
    output: Path = arguments.output or Path(name + (".c" if target.part else ".tsm"))
    check_destination(output, *([".c"] if target.part else [".tsm", ".so", ".c"]))
    if not target.part and (arguments.ram or arguments.flash):
        raise TensmithError("--ram and --flash need a microcontroller, as in --target cortex-m33")
    if target.name != "native":
        compiler_for(target)
    if output.suffix != ".tsm":
        return paths_for(output, target, arguments.test_vector)
    if arguments.io or arguments.test_vector:
        raise TensmithError("--io and --test-vector are for C programs: write a .c or a .so file")
    return [output]


def _bytes(text: str) -> int:
    """As makers of chips count, K is 1024 however it is spelled."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?) ?(?:([kmg])(?:i?b)?|b?)", text.strip().lower())
    if not match or (count := int(Decimal(match[1]) * _UNITS[match[2] or ""])) < 1:
        raise argparse.ArgumentTypeError(f"give a size such as 65536, 512K or 7.5M, not {text!r}")
    return count
