"""Chooses the texts, or the pairs of texts, among the fields of a file's records."""

import itertools
import shlex
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tensmith.cli.calibration.model_inputs import subsample
from tensmith.cli.calibration.records import TextRecord, records_of
from tensmith.cli.calibration.selection import FIELD, is_label_name, listed, matching, words_of
from tensmith.cli.calibration.tables import SUFFIXES as TABLE_SUFFIXES
from tensmith.cli.calibration.tables import is_number, table_records
from tensmith.errors import TensmithError

# The last words of the names of fields that describe a text.
_METADATA = (
    *("id", "idx", "uid", "uuid", "qid", "pid", "docid", "index", "url", "role", "split"),
    *("score", "category", "sentiment", "lang", "language", "date", "time", "timestamp", "version"),
)
# The words of a name for the first text of a pair.
_FIRSTS = ("query", "question", "premise", "anchor", "1", "a")


class Item(NamedTuple):
    place: str
    texts: tuple[str, ...]  # one, or a pair


def sample_items(path: Path, wanted: Sequence[str], takes_pairs: bool) -> list[Item]:
    """Samples texts evenly from a file, which is read several times and not kept."""
    source = f"calibration file {str(path)!r}"

    def records() -> Iterator[TextRecord]:
        return (table_records if path.suffix.lower() in TABLE_SUFFIXES else records_of)(path)

    names, textual = survey(records())
    if not names:
        raise TensmithError(f"{source} is empty: it has no texts")
    if len(wanted) > 2:
        raise TensmithError(f"give {FIELD} once for texts, or twice for pairs of texts")
    sides = [matching(name, names, source.removeprefix("calibration ")) for name in wanted]
    if not sides:
        sides = [[name] for name in choose(names, textual, takes_pairs, source)]
        if len(names) > 1:
            chosen = " and ".join(repr(name) for (name,) in sides)
            warnings.warn(f"The calibration texts are those in {chosen}.", stacklevel=1)

    def items() -> Iterator[Item]:
        return (item for record in records() for item in _items(record, sides, source))

    found = subsample(items(), sum(1 for _ in items()))
    if not found:
        raise TensmithError(f"{source} has no record with both texts of a pair")
    return _paired(found) if takes_pairs and len(sides) == 1 else found


def survey(records: Iterable[TextRecord]) -> tuple[list[str], list[str]]:
    """The names of all fields, and of those that mostly hold words."""
    words: Counter[str] = Counter()
    for record in records:
        for name, texts in record.fields.items():
            words[name] += sum(-1 if is_number(text) else 1 for text in texts)
    return list(words), [name for name, lead in words.items() if lead >= 0]


def choose(
    names: Sequence[str],
    textual: Sequence[str],
    takes_pairs: bool,
    source: str,
    option: str = FIELD,
) -> list[str]:
    """One field, or the two of a pair in their order, if no others could be meant."""
    if list(names) == [""]:
        return [""]
    likely = [name for name in textual if not (is_label_name(name) or _is_metadata(name))]
    if len(likely) == 1:
        return likely
    if takes_pairs and len(likely) == 2:
        return sorted(likely, key=lambda name: not set(words_of(name)).intersection(_FIRSTS))
    plain = [
        name
        for name in likely
        if words_of(name)[-1:] == ["text"] == words_of(name.rpartition(".")[2])
    ]
    if len(plain) == 1 and not takes_pairs:
        return plain
    offered = likely or names
    shown = [*likely, "NAME", "NAME"][: 1 + takes_pairs]
    example = " ".join(f"{option} {shlex.quote(name[:60])}" for name in shown)
    raise TensmithError(
        f"{source} does not show which of its fields are the "
        f"{'pairs of texts' if takes_pairs else 'texts'}: {listed(offered)}.\n"
        f"Name {'the two' if takes_pairs else 'one'}, as in {example}"
    )


def _is_metadata(name: str) -> bool:
    return any(word in _METADATA for word in words_of(name)[-1:])


def _items(record: TextRecord, sides: Sequence[Sequence[str]], source: str) -> Iterator[Item]:
    """The texts or pairs of a record. One may pair with several, as a query with passages."""
    columns = [[x for name in side for x in record.fields.get(name, ())] for side in sides]
    lengths = {len(column) for column in columns}
    if len(lengths - {0, 1}) > 1:
        raise TensmithError(
            f"{source}, {record.place}, has {len(columns[0])} first texts and "
            f"{len(columns[1])} second ones: save one pair in each record"
        )
    rows = itertools.product(*columns) if min(lengths) < 2 else zip(*columns, strict=True)
    return (Item(record.place, texts) for texts in rows)


def _paired(items: Sequence[Item]) -> list[Item]:
    """Makes pairs of single texts, which would calibrate only half of a model for pairs."""
    split = [Item(place, tuple(text.split("\t"))) for place, (text,) in items]
    if all(len(item.texts) == 2 for item in split):
        return split
    warnings.warn(
        "The model takes pairs, so each calibration text was paired with the next. "
        "For your own pairs, give two columns or fields.",
        stacklevel=1,
    )
    following = [*items[1:], items[0]]
    return [Item(a.place, a.texts + b.texts) for a, b in zip(items, following, strict=True)]
