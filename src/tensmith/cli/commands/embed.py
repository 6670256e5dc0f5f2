"""`tensmith embed`: a vector for each text of a file, in flat memory."""

import argparse
import contextlib
import itertools
import json
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.format import write_array_header_1_0

from tensmith.cli.calibration import fields, records, tables
from tensmith.cli.calibration.selection import listed
from tensmith.cli.tasks import SOURCES, add_building, open_task
from tensmith.cli.terminal import note, progress_bar
from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.runtime.files import check_writable, replacing

_BLOCK = 512  # texts


def add_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help=SOURCES)
    file = add(
        "file",
        metavar="[FILE]",
        help="a text on each line, CSV, TSV, JSON or JSON Lines; - reads stdin",
    )
    file.required = False  # With nargs="?", it could not follow an option.
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="FILE.npy or FILE.jsonl; by default JSON Lines on stdout",
    )
    add("--field", metavar="NAME", help="the column or the JSON field that has the texts")
    add("--prompt", metavar="TEXT", help="to put before each text; by default the model's own")
    add("--prompt-name", metavar="NAME", help="one of the model's prompts, as query")
    add("--pooling", metavar="MODE", help="such as mean or cls, for a model that does not say")
    add_building(command)


def main(arguments: argparse.Namespace) -> None:
    from tensmith.tasks import Embedder

    output: Path | None = arguments.output
    if arguments.file is None:
        if output or not arguments.save:
            raise TensmithError("name a file of texts, or - for standard input")
        open_task(Embedder, arguments, pooling=arguments.pooling)
        return
    if output:
        check_writable(output, ".npy", ".jsonl")
        if output.exists() and Path(arguments.file).exists() and output.samefile(arguments.file):
            raise TensmithError(f"{str(output)!r} is the input: write to another file")
    with _as_file(arguments.file) as path:
        field = _choose_field(path, arguments.field)
        count, empty = _count(path, field)
        model = open_task(Embedder, arguments, pooling=arguments.pooling)
        embed = partial(model.embed, prompt=arguments.prompt, prompt_name=arguments.prompt_name)
        is_array, texts = output and output.suffix.lower() == ".npy", _texts(path, field)
        with (
            replacing(output) if output else contextlib.nullcontext(sys.stdout.buffer) as file,
            progress_bar("Embedding", count) as show,
        ):
            if is_array:
                write_array_header_1_0(
                    file, {"descr": "<f4", "fortran_order": False, "shape": (count, model.width)}
                )
            for start in range(0, count, _BLOCK):
                block = list(itertools.islice(texts, _BLOCK))
                if len(block) != min(_BLOCK, count - start):
                    raise TensmithError(f"{str(path)!r} has changed while it was read")
                vectors = embed(block)
                file.write(vectors.astype("<f4").tobytes() if is_array else _lines(block, vectors))
                show(start + len(block))
    if empty:
        note(
            f"{counted(empty, 'record')} had no text in {field!r}, and got the empty text's vector."
        )
    places = f" from {field!r}" * bool(field) + f" into {output}" * bool(output)
    note(f"Embedded {counted(count, 'text')}{places}.")


@contextlib.contextmanager
def _as_file(name: str) -> Iterator[Path]:
    """It is read more than once."""
    if name != "-":
        refuse_lfs_pointer(Path(name))
        yield Path(name)
        return
    with tempfile.NamedTemporaryFile(prefix="stdin-") as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
        copy.flush()
        yield Path(copy.name)


def _records(path: Path) -> Iterator[records.TextRecord]:
    if path.suffix.lower() in tables.SUFFIXES:
        return tables.table_records(path)
    return records.records_of(path, records.LONGEST_RECORD)


def _choose_field(path: Path, wanted: str | None) -> str:
    (names, textual), source = fields.survey(_records(path)), repr(str(path))
    if not names:
        raise TensmithError(f"{source} has no texts")
    if wanted is None:
        return fields.choose(names, textual, False, source, "--field")[0]
    alike = (
        [wanted] if wanted in names else [x for x in names if x.lower() == wanted.strip().lower()]
    )
    if len(alike) != 1:
        raise TensmithError(
            f"{source} has no texts in a field {wanted!r}. Its fields are {listed(names)}"
        )
    return alike[0]


def _texts(path: Path, field: str) -> Iterator[str]:
    """One for each record, so that the rows of the result are those of the file."""
    for record in _records(path):
        if len(found := record.fields.get(field, [""])) > 1:
            raise TensmithError(
                f"{str(path)!r}, {record.place}, has {len(found)} texts in {field!r}: "
                "save one in each record"
            )
        yield found[0]


def _count(path: Path, field: str) -> tuple[int, int]:
    """Of all texts, and of the empty ones."""
    counts = Counter(map(bool, _texts(path, field)))
    return counts.total(), counts[False]


def _lines(texts: list[str], vectors: np.ndarray) -> bytes:
    rows = ({"text": text, "embedding": x.tolist()} for text, x in zip(texts, vectors, strict=True))
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
