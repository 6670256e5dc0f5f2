"""Terminal output. Control characters and markup in names from models and files are escaped."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TextIO

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table
from rich.text import Text

_UNLIMITED_WIDTH = 100_000  # A pipe gets one line for each row.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(line: str = "") -> None:
    """Prints one line of a command's result to standard output."""
    print(_printable(line, sys.stdout))


def write(text: str) -> None:
    """Prints a model's text as it comes. Of control characters, only new lines and tabs pass."""
    visible = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    print(_encodable(visible, sys.stdout), end="", flush=True)


def note(line: str) -> None:
    """Prints one line of progress to standard error."""
    print(_printable(line, sys.stderr), file=sys.stderr)


def print_error(message: str) -> None:
    for line in f"tensmith: {message}".split("\n"):
        note(line)


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], figures: Collection[str] = ()
) -> None:
    """Prints a table. The columns named in `figures` are right-aligned."""
    columns = (
        Column(heading, justify="right" if heading in figures else "left", overflow="fold")
        for heading in headings
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_printable(cell, sys.stdout)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


@contextlib.contextmanager
def progress(first_stage: str) -> Iterator[None]:
    """Shows this stage, and then each one that the compiler logs."""
    logger = logging.getLogger("tensmith")
    level, propagate = logger.level, logger.propagate
    with _stage_display() as show:
        show(first_stage)
        handler = _StageHandler(show)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


@contextlib.contextmanager
def progress_bar(title: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """On a terminal. Its function takes how much is done."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as display:
        task = display.add_task(_printable(title, sys.stderr), total=total)
        yield lambda done: display.update(task, completed=done)


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as warned:
        yield
    for text in dict.fromkeys(str(x.message) for x in warned):
        note(text)


def spell_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


class _StageHandler(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self.show = show

    def emit(self, record: logging.LogRecord) -> None:
        (self.show if record.levelno <= logging.INFO else print_error)(record.getMessage())


@contextlib.contextmanager
def _stage_display() -> Iterator[Callable[[str], None]]:
    """A spinner with a clock on a terminal, and a line for each stage anywhere else."""
    if not sys.stderr.isatty():
        yield note
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task("", total=None)
        yield lambda stage: display.update(task, description=_printable(stage, sys.stderr))


def _printable(text: str, stream: TextIO) -> str:
    """Spells out control characters, and those that the stream cannot encode."""
    visible = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return _encodable(visible, stream)


def _encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
