"""Calibration data in a text file, with one text on each line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensmith.cli.calibration.slots import MOST_ITEMS, Slots
from tensmith.errors import TensmithError
from tensmith.interface.batches import Named

_LONGEST_LINE = 1 << 16  # characters; a longer one counts as several


def text_batches(path: Path, slots: Slots, tokenizer: Any) -> Iterator[Named]:
    rows, length = slots.examples["input_ids"].shape
    texts = _some_texts(path)
    for start in range(0, len(texts), rows):
        lines = [texts[(start + row) % len(texts)] for row in range(rows)]
        tokens = tokenizer([text for _, text in lines], truncation=True, max_length=length)
        ids = np.full((rows, length), tokenizer.pad_token_id or 0)
        mask = np.zeros_like(ids)
        for row, found in enumerate(tokens["input_ids"]):
            ids[row, : len(found)], mask[row, : len(found)] = found[:length], 1
        made = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        given = {name: array for name, array in made.items() if name in slots.examples}
        yield slots.batch(f"file {str(path)!r}, line {lines[0][0]}", given)


def _some_texts(path: Path) -> list[tuple[int, str]]:
    """Evenly spaced over the file, each with its line's number."""
    count = sum(1 for _ in _texts(path))
    if not count:
        raise TensmithError(f"calibration file {str(path)!r} is empty")
    wanted = {number * count // MOST_ITEMS for number in range(MOST_ITEMS)}
    return [text for number, text in enumerate(_texts(path)) if number in wanted]


def _texts(path: Path) -> Iterator[tuple[int, str]]:
    if not path.is_file():  # Opening a pipe could wait for ever.
        raise TensmithError(f"cannot read {str(path)!r}: it is not a regular file")
    refusal = TensmithError(f"{str(path)!r} is not text in UTF-8: save it in that encoding")
    with path.open(encoding="utf-8-sig") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if "\0" in line:
                    raise refusal
                if text := line.strip():
                    yield number, text
        except UnicodeDecodeError:
            raise refusal from None
