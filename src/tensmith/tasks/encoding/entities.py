"""Joins the labels of tokens into entities, as transformers' token-classification pipeline does."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

AGGREGATIONS = ("simple", "none", "first", "average", "max")  # the default first
_OUTSIDE = "O"


class Entity(NamedTuple):
    label: str
    score: float
    start: int  # in characters
    end: int
    text: str


def windows(count: int, room: int) -> Iterator[tuple[range, range]]:
    """Parts of a long text that overlap by a quarter, each with the tokens that it labels.

    Those are the ones that it sees the most context of.
    """
    overlap = room // 4
    starts = range(0, max(count - overlap, min(count, 1)), room - overlap)
    for start in starts:
        stop = min(start + room, count)
        first = start + overlap // 2 if start else 0
        last = count if start == starts[-1] else stop - overlap + overlap // 2
        yield range(start, stop), range(first, last)


def entities_of(
    text: str, tokens: Any, scores: np.ndarray, labels: Sequence[str], aggregation: str
) -> list[Entity]:
    """From a row of `scores` for each of the tokenizer's `tokens`."""
    offsets, is_by_word = tokens.offsets, aggregation in ("first", "average", "max")
    words = tokens.word_ids if is_by_word else range(len(offsets))
    pieces = []
    for _, run in itertools.groupby(range(len(offsets)), words.__getitem__):
        numbers = list(run)
        rows = scores[numbers]
        row = {"average": rows.mean(0), "max": rows[rows.max(1).argmax()]}.get(aggregation, rows[0])
        start, end = offsets[numbers[0]][0], offsets[numbers[-1]][1]
        pieces.append(Entity(labels[row.argmax()], float(row.max()), start, end, text[start:end]))
    found = pieces if aggregation == "none" else [_joined(text, x) for x in _groups(pieces)]
    return [x for x in found if x.label != _OUTSIDE]


def _groups(pieces: Sequence[Entity]) -> list[list[Entity]]:
    groups: list[list[Entity]] = []
    for piece in pieces:
        if not groups or piece.label.startswith("B-") or _tag(piece) != _tag(groups[-1][-1]):
            groups.append([])
        groups[-1].append(piece)
    return groups


def _tag(piece: Entity) -> str:
    return piece.label[2:] if piece.label.startswith(("B-", "I-")) else piece.label


def _joined(text: str, group: Sequence[Entity]) -> Entity:
    start, end, score = group[0].start, group[-1].end, sum(x.score for x in group) / len(group)
    return Entity(group[0].label.split("-", 1)[-1], score, start, end, text[start:end])
