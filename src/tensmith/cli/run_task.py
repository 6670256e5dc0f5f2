"""`tensmith run` on texts, images or sounds, for a file that knows how to prepare them."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from tensmith.cli.arrays import write_arrays
from tensmith.cli.calibration.records import lines_of
from tensmith.cli.terminal import note, say, show_table, write
from tensmith.errors import TensmithError
from tensmith.runtime.files import check_writable, replacing
from tensmith.tasks import Classifier, Embedder, Generator, Reranker, Transcriber

_SHOWN = 5  # labels


def names_arrays(text: str) -> bool:
    path = Path(text.partition("=")[2] or text)
    if not os.path.isfile(path):  # noqa: PTH113 (a text may be too long for a name)
        return path.suffix.lower() in (".npy", ".npz") and " " not in text
    with path.open("rb") as file:
        return file.read(len(MAGIC_PREFIX)).startswith((MAGIC_PREFIX, b"PK\3\4"))


def run_task(kind: Any, arguments: argparse.Namespace) -> None:
    output, inputs = arguments.output, arguments.inputs
    if not inputs or (kind is Reranker and len(inputs) < 2):
        raise TensmithError(
            "give a query and its passages" if kind is Reranker else "give the model an input"
        )
    if output:
        check_writable(output, ".json", *[".npy"] * (kind in (Embedder, Reranker, Classifier)))
    task = kind(arguments.artifact, threads=arguments.threads)
    is_array = output and output.suffix.lower() == ".npy"
    given = _given(task, inputs)
    wants_scores = kind is Classifier and is_array
    results = task.scores(given) if wants_scores else _results(task, given, arguments.seed)
    if output is None:
        _show(task, inputs, results)
        return
    if is_array:
        write_arrays(output, {"output": results})
    else:
        with replacing(output) as file:
            file.write(json.dumps(list(map(_plain, results))).encode() + b"\n")
    note(f"Wrote {output}.")


def _results(task: Any, given: Sequence[str], seed: int | None) -> Any:
    if isinstance(task, Embedder):
        return task.embed(given)
    if isinstance(task, Reranker):
        return task.score(given[0], given[1:])
    if isinstance(task, Classifier):
        return task.entities(given) if task.labels_tokens else task.classify(given)
    if isinstance(task, Generator):
        chats = [[{"role": "user", "content": x}] if task.has_chat_template else x for x in given]
        return [x.text for x in task.generate(chats, seed=seed)]
    return [task.transcribe(x).text for x in given]


def _given(task: Any, inputs: Sequence[str]) -> list[str]:
    """Images and sounds stay paths."""
    takes_files = isinstance(task, Transcriber) or getattr(task, "takes_images", False)
    return list(inputs if takes_files else map(_text, inputs))


def _text(given: str) -> str:
    """Itself, or the contents of a .txt file. A plain word is itself, whatever files there are."""
    is_file = os.path.isfile(given)  # noqa: PTH113
    if given.lower().endswith((".txt", ".md")) and (is_file or " " not in given):
        return "".join(lines_of(Path(given))).strip()
    if is_file and ("." in given or "/" in given):
        raise TensmithError(
            f"the model takes a text or a .txt file, and {given!r} is another kind of file. "
            "`tensmith embed` reads tables and JSON"
        )
    return given


def _plain(result: Any) -> Any:
    if isinstance(result, np.ndarray | np.generic):
        return result.tolist()
    return result if isinstance(result, str) else [x._asdict() for x in result]


def _show(task: Any, inputs: Sequence[str], results: Any) -> None:
    if isinstance(task, Embedder):
        for row in results:
            say(json.dumps(row.tolist()))
    elif isinstance(task, Reranker):
        order = np.argsort(-results, stable=True)
        show_table(
            ("score", "passage"),
            ((f"{results[n]:.4f}", inputs[n + 1][:80]) for n in order),
            ["score"],
        )
    elif isinstance(task, Classifier):
        rows = (
            (getattr(x, "text", given)[:80], x.label, f"{x.score:.4f}")
            for given, found in zip(inputs, results, strict=True)
            for x in (found if task.labels_tokens else found[:_SHOWN])
        )
        show_table(("input", "label", "score"), rows, ["score"])
    else:
        write("".join(f"{x}\n" for x in results))
