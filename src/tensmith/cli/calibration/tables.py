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


def table_records(path: Path, has_header: bool | None = None) -> Iterator[TextRecord]:
    """By default, the table's first rows show whether it has a header."""
    delimiter, sample = _delimiter(path)
    header, width = None if has_header is False else _header_row(sample), _usual_width(sample)[0]
    if has_header and not header:
        header = next((row for row in sample if len(row[1]) >= width), None)
    width = len(header[1]) if header else width
    names, skipped = _column_names(header[1] if header else [""] * width), 0
    has_quotes = delimiter not in ("\t", _ONE_COLUMN) or _is_well_quoted(path, delimiter)
    for line, cells in _rows(path, delimiter, has_quotes, strict=True):
        if header and line <= header[0]:
            continue
        is_header = header and width > 1 and cells == header[1]  # Joined files repeat it.
        # A whole row of empty cells is how a record with no values is written.
        if is_header or not (any(cells) or len(cells) >= width):
            skipped += 1
            continue
        if any(cells[width:]):
            raise TensmithError(
                f"{str(path)!r}, line {line}, has {len(cells)} cells, but the table has {width}: "
                f"put each text that holds {delimiter!r} between quotes"
            )
        texts = {name: [x] for name, x in zip(names, cells, strict=False) if x}
        yield TextRecord(f"line {line}", texts, skipped)
        skipped = 0


def shows_header(path: Path) -> bool:
    return _header_row(_delimiter(path)[1]) is not None


def is_number(text: str) -> bool:
    return len(text) < 40 and bool(_NUMBER.fullmatch(text))


def _rows(path: Path, delimiter: str, has_quotes: bool, strict: bool) -> Iterator[Row]:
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
            yield line, [cell.strip() for cell in row]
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
        filled = (row for row in _rows(path, delimiter, True, strict=False) if any(row[1]))
        return list(itertools.islice(filled, _SAMPLED_ROWS))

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
