"""`tensmith embed`: a vector for each text of a file, in flat memory."""

import argparse
import contextlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.format import write_array_header_1_0

from tensmith.cli.corpus import Corpus
from tensmith.cli.tasks import SOURCES, add_building, open_task
from tensmith.cli.terminal import note, progress_bar
from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.runtime.files import check_writable, replacing

if TYPE_CHECKING:
    from tensmith.tasks import Embedder

_BLOCK = 512  # texts


def add_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help=SOURCES)
    file = add(
        "file",
        metavar="[FILE]",
        help="a text on each line, CSV, TSV, JSON or JSON Lines; - reads lines or JSON from stdin",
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
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a table's first row names its columns, where that does not show",
    )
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
        corpus = Corpus(path, arguments.field, arguments.header)
        _write(open_task(Embedder, arguments, pooling=arguments.pooling), corpus, arguments)
    for remark in corpus.remarks:
        note(remark)
    places = f" from {corpus.field!r}" * bool(corpus.field) + f" into {output}" * bool(output)
    note(f"Embedded {counted(corpus.count, 'text')}{places}.")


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


def _write(model: "Embedder", corpus: Corpus, arguments: argparse.Namespace) -> None:
    output, done = arguments.output, 0
    is_array = output and output.suffix.lower() == ".npy"
    with (
        replacing(output) if output else contextlib.nullcontext(sys.stdout.buffer) as file,
        progress_bar("Embedding", corpus.count) as show,
    ):
        if is_array:
            shape = corpus.count, model.width
            write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for block in corpus.blocks(_BLOCK):
            vectors = model.embed(block, prompt=arguments.prompt, prompt_name=arguments.prompt_name)
            file.write(vectors.astype("<f4").tobytes() if is_array else _lines(block, vectors))
            show(done := done + len(block))


def _lines(texts: list[str], vectors: np.ndarray) -> bytes:
    rows = ({"text": text, "embedding": x.tolist()} for text, x in zip(texts, vectors, strict=True))
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
