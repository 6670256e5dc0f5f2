"""Reads one text from each record of a file, so that the rows of a result are those of the file."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from tensmith.cli.calibration import fields, records, tables
from tensmith.cli.calibration.selection import listed
from tensmith.core.units import counted
from tensmith.errors import TensmithError


class Corpus:
    """The file is checked to its end at once, and is not kept in memory."""

    def __init__(self, path: Path, field: str | None, has_header: bool | None) -> None:
        self._path, self._name, self._has_header = path, repr(str(path)), has_header
        self._is_table = path.suffix.lower() in tables.SUFFIXES
        if has_header is not None and not self._is_table:
            raise TensmithError("--header and --no-header are for a .csv or .tsv file")
        names, textual = fields.survey(self._records())
        if not names:
            raise TensmithError(f"{self._name} has no texts")
        if self._is_table and has_header is None and not tables.shows_header(path):
            raise TensmithError(
                f"{self._name} does not show whether its first row names the columns: "
                "give --header or --no-header"
            )
        self.field = self._choose_field(field, names, textual)
        self.count, self.remarks = self._count()

    def blocks(self, size: int) -> Iterator[list[str]]:
        texts = map(self._text, self._records())
        for start in range(0, self.count, size):
            block = list(itertools.islice(texts, size))
            if len(block) != min(size, self.count - start):
                raise TensmithError(f"{self._name} has changed while it was read")
            yield block

    def _records(self) -> Iterator[records.TextRecord]:
        if self._is_table:
            return tables.table_records(self._path, self._has_header)
        return records.records_of(self._path, records.LONGEST_RECORD)

    def _choose_field(self, wanted: str | None, names: list[str], textual: list[str]) -> str:
        if wanted is None:
            return fields.choose(names, textual, False, self._name, "--field")[0]
        if wanted in names:
            return wanted
        if len(alike := [x for x in names if x.lower() == wanted.strip().lower()]) != 1:
            raise TensmithError(
                f"{self._name} has no texts in a field {wanted!r}. Its fields are {listed(names)}"
            )
        return alike[0]

    def _text(self, record: records.TextRecord) -> str:
        if len(found := record.fields.get(self.field, [""])) > 1:
            raise TensmithError(
                f"{self._name}, {record.place}, has {len(found)} texts in {self.field!r}: "
                "save one in each record"
            )
        return found[0]

    def _count(self) -> tuple[int, list[str]]:
        """The records, and what a user must know to match them with the rows."""
        count, empty, skipped, first_gap, remarks = 0, 0, 0, "", []
        for record in self._records():
            count += 1
            empty += not self._text(record)
            if record.skipped:
                skipped, first_gap = skipped + record.skipped, first_gap or record.place
        if empty:
            place = f" in {self.field!r}" * bool(self.field)
            remarks.append(
                f"{counted(empty, 'record')} had no text{place}, and got the empty text's vector."
            )
        if skipped:
            kind = "blank or repeating the header" if self._is_table else "blank"
            remarks.append(
                f"{counted(skipped, 'line')} got no row, being {kind}: the first gap is before "
                f"{first_gap}."
            )
        return count, remarks
