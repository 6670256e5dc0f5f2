"""Reads a CSV or TSV file as records, finding its delimiter and its header."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensmith.cli.calibration.records import LONGEST_RECORD, TextRecord, lines_of
from tensmith.errors import TensmithError

SUFFIXES = (".csv", ".tsv", ".tab")

_DELIMITERS = "\t;,|"  # Of two that fit as well, the earlier is the less likely to be prose.
_ONE_COLUMN = "\x1f"  # as a delimiter; no text has it
_SAMPLED_ROWS, _MAX_TITLE_ROWS = 100, 10
_NUMBER = re.compile(r"[\W_]*\d[\d\W_]*([eE][-+]?\d+)?")  # or a date, or a price
_COLUMN_NAME = re.compile(r"(\S+(\s+\S+){0,2}(?<![.?!]))?")

Row = tuple[int, list[str]]  # with its first line's number


def table_records(path: Path) -> Iterator[TextRecord]:
    delimiter, sample = _delimiter(path)
    header = _header_row(sample)
    width = len(header[1]) if header else _usual_width(sample)[0]
    names = _column_names(header[1] if header else [""] * width)
    has_quotes = delimiter not in ("\t", _ONE_COLUMN) or _is_well_quoted(path, delimiter)
    for line, cells in _rows(path, delimiter, has_quotes, strict=True):
        if header and (line <= header[0] or cells == header[1]):  # Joined files repeat it.
            continue
        if any(cells[width:]):
            raise TensmithError(
                f"{str(path)!r}, line {line}, has {len(cells)} cells, but the table has {width}: "
                f"put each text that holds {delimiter!r} between quotes"
            )
        yield TextRecord(f"line {line}", {n: [x] for n, x in zip(names, cells, strict=False) if x})


def is_number(text: str) -> bool:
    return len(text) < 40 and bool(_NUMBER.fullmatch(text))


def _rows(path: Path, delimiter: str, has_quotes: bool, strict: bool) -> Iterator[Row]:
    """The rows that are not blank."""
    csv.field_size_limit(LONGEST_RECORD)
    reader = csv.reader(
        lines_of(path),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise TensmithError(
            f"{str(path)!r}, line {line}, is badly quoted ({error}): "
            "put a text that has quotes between quotes, and double those inside it"
        ) from None


def _is_well_quoted(path: Path, delimiter: str) -> bool:
    """Whether quotes parse as CSV. Without commas, some programs write them as plain text."""
    try:
        return all(_rows(path, delimiter, has_quotes=True, strict=True))
    except TensmithError:
        return False


def _delimiter(path: Path) -> tuple[str, list[Row]]:
    """The delimiter and the first rows. `csv.Sniffer` takes the commas of prose for one."""

    def sample(delimiter: str) -> list[Row]:
        return list(itertools.islice(_rows(path, delimiter, True, strict=False), _SAMPLED_ROWS))

    best, most = _ONE_COLUMN, 0.0
    for delimiter in _DELIMITERS:
        rows = sample(delimiter)
        width, count = _usual_width(rows)
        # Without a header, a first row of one cell shows that the delimiters are prose.
        if width > 1 and count / len(rows) > most and (len(rows[0][1]) > 1 or _header_row(rows)):
            best, most = delimiter, count / len(rows)
    return best, sample(best)


def _usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """The commonest row width and its count. Title rows count only if they are most rows."""
    widths = Counter(len(cells) for _, cells in rows)
    if 2 * (widths[1] - _MAX_TITLE_ROWS) < len(rows) - widths[1] > 1:
        del widths[1]
    return widths.most_common(1)[0] if widths else (1, 0)


def _header_row(rows: Sequence[Row]) -> Row | None:
    """The first row that is no title, if it has names where the others have values."""
    width = _usual_width(rows)[0]
    for number, (line, cells) in enumerate(rows[:_MAX_TITLE_ROWS]):
        if width > 1 and (len(cells) < width or not any(cells[1:])):
            continue
        later = [row for _, row in rows[number + 1 :]]
        heads_numbers = any(
            values and all(map(is_number, values))
            for column in range(len(cells))
            for values in [[row[column] for row in later if any(row[column : column + 1])]]
            if cells[column]
        )
        has_names = heads_numbers or all(map(_COLUMN_NAME.fullmatch, cells))
        if width == 1:  # A short text is as likely as a name of several words.
            has_names = has_names and len(cells[0].split()) == 1
        return (line, cells) if has_names and not any(map(is_number, cells)) else None
    return None


def _column_names(header: Sequence[str]) -> list[str]:
    """The name of each column, or its number if it has no unique name."""
    return [
        name if name and name not in header[: number - 1] else str(number)
        for number, name in enumerate(header, 1)
    ]
