"""Calibration data in a file of texts, tokenised as the model's own tokenizer does it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensmith.cli.calibration.fields import sample_items
from tensmith.cli.calibration.model_inputs import ModelInputs
from tensmith.errors import TensmithError
from tensmith.quant.batches import Named

if TYPE_CHECKING:
    from tensmith.models.subject import Subject

_MAX_TOKENS = 512  # of a dynamic length; more would only take longer


def text_batches(
    path: Path, inputs: ModelInputs, subject: "Subject", fields: Sequence[str]
) -> Iterator[Named]:
    assert subject.text is not None
    if inputs.examples["input_ids"].ndim != 2:
        raise TensmithError("the model takes several texts in a row: calibrate on arrays of tokens")
    tokenizer = subject.text.load_tokenizer()
    if tokenizer is None:
        raise TensmithError("the model has no tokenizer: calibrate on arrays of tokens instead")
    items = sample_items(path, fields, subject.text.takes_pairs)
    rows, padding = len(inputs.examples["input_ids"]), tokenizer.pad_token_id or 0
    shortest, longest = _lengths(subject, "input_ids")
    for start in range(0, len(items), rows):
        batch = [items[(start + row) % len(items)] for row in range(rows)]
        sides = map(list, zip(*(item.texts for item in batch), strict=True))
        tokens = tokenizer(*sides, truncation=True, max_length=longest)
        ids = tokens["input_ids"]
        length = min(max(shortest, *map(len, ids)), longest)
        made = {
            "input_ids": _padded(ids, length, padding),
            "attention_mask": _padded([[1] * len(row) for row in ids], length, 0),
            "token_type_ids": _padded(tokens.get("token_type_ids", [[]] * rows), length, 0),
        }
        if "position_ids" in inputs.examples:
            made["position_ids"] = np.resize(
                np.arange(length), (len(inputs.examples["position_ids"]), length)
            )
        if "decoder_input_ids" in inputs.examples and subject.text.decoder_start is not None:
            # What a decoder has written so far is text too, so the same text stands in for it.
            written = [[subject.text.decoder_start, *row] for row in ids]
            low, high = _lengths(subject, "decoder_input_ids")
            length = min(max(low, length), high)
            made["decoder_input_ids"] = _padded(written, length, padding)
            made["decoder_attention_mask"] = _padded([[1] * len(x) for x in written], length, 0)
        given = {name: array for name, array in made.items() if name in inputs.examples}
        yield inputs.batch(f"file {str(path)!r}, {batch[0].place}", given)


def _lengths(subject: "Subject", name: str) -> tuple[int, int]:
    """The fewest and the most tokens that a batch is given."""
    shape = next(shape for shape in subject.shapes if shape.name == name)
    if size := dict(shape.dynamic).get(1):
        return size.low, min(size.high, max(size.low, _MAX_TOKENS))
    return shape.shape[1], shape.shape[1]


def _padded(rows: Sequence[Sequence[int]], length: int, padding: int) -> np.ndarray:
    array = np.full((len(rows), length), padding)
    for padded, row in zip(array, rows, strict=True):
        padded[: len(row)] = row[:length]
    return array
