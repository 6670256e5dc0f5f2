"""What the commands for tasks share: their options, and opening a model."""

import argparse
from pathlib import Path
from typing import Any

from tensmith.cli.terminal import note, progress, warnings_as_notes
from tensmith.runtime.files import check_writable

SOURCES = "ORG/NAME[@REVISION], a folder or FILE.tsm"


def add_precision(command: argparse.ArgumentParser) -> None:
    choices = ("fp32", "bf16", "int8", "int4")
    command.add_argument("--precision", choices=choices, help="by default as stored")


def add_building(command: argparse.ArgumentParser) -> None:
    add_precision(command)
    add = command.add_argument
    add("--save", type=Path, metavar="FILE.tsm", help="save the model, with all that it needs")
    add("--target", default="native", help="the CPUs that the saved file is for, as x86_64")


def open_task(kind: Any, arguments: argparse.Namespace, **options: Any) -> Any:
    if arguments.save:
        check_writable(arguments.save, ".tsm")
    with progress("Opening the model"), warnings_as_notes():
        options |= {x: getattr(arguments, x) for x in ("precision", "threads", "target")}
        task = kind(arguments.model, **options)
    if arguments.save:
        task.save(arguments.save)
        note(f"Wrote {arguments.save}.")
    return task
