"""Reads a file of texts as records with named fields: plain lines, JSON or JSON Lines."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensmith.errors import TensmithError

_LONGEST_LINE = 1 << 16  # characters of plain text; a longer one counts as several
LONGEST_RECORD = 1 << 28  # characters of a .json file, or of a line of JSON or of a table
_MARKUP = (".xml", ".html", ".htm", ".yaml", ".yml", ".toml", ".rtf")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|[\s\[]*\[\s*"[^"\n]*"\s*,')
_SPACE = re.compile(r"[\s,]*")


class TextRecord(NamedTuple):
    place: str  # such as "line 3"
    fields: dict[str, list[str]]  # None of the lists or the texts is empty.
    skipped: int = 0  # lines since the last record, which a user may have counted as records


def records_of(path: Path, longest_line: int = _LONGEST_LINE) -> Iterator[TextRecord]:
    suffix = path.suffix.lower()
    if suffix in _MARKUP:
        raise TensmithError(f"{str(path)!r} is markup: save its texts as lines, JSON or CSV")
    start = "".join(itertools.islice(lines_of(path, _LONGEST_LINE), 20))
    if suffix in (".jsonl", ".ndjson") or _JSON_START.match(start) or suffix == ".json":
        return _json_records(path)
    return _line_records(path, longest_line)


def lines_of(path: Path, longest: int = LONGEST_RECORD) -> Iterator[str]:
    if not path.is_file():  # Opening a pipe could wait for ever.
        raise TensmithError(f"cannot read {str(path)!r}: it is not a regular file")
    refusal = TensmithError(f"{str(path)!r} is not text in UTF-8: save it in that encoding")
    with path.open(encoding="utf-8-sig") as file:
        try:
            for line in iter(lambda: file.readline(longest), ""):
                if "\0" in line:
                    raise refusal
                if len(line) == LONGEST_RECORD:
                    raise _too_long(path)
                yield line.lstrip("\ufeff")  # Joined files have one at the start of each part.
        except UnicodeDecodeError:
            raise refusal from None


def _too_long(path: Path) -> TensmithError:
    return TensmithError(
        f"{str(path)!r} has over {LONGEST_RECORD >> 20} MiB in one piece: "
        "give a part of it, or JSON Lines"
    )


def _line_records(path: Path, longest: int) -> Iterator[TextRecord]:
    last = 0
    for number, line in enumerate(lines_of(path, longest), 1):
        if text := line.strip():
            yield TextRecord(f"line {number}", {"": [text]}, number - last - 1)
            last = number


def _json_records(path: Path) -> Iterator[TextRecord]:
    """Reads JSON or JSON Lines, going by the contents, as each is saved under both suffixes."""
    first = list(itertools.islice(filter(str.strip, lines_of(path)), 2))
    if len(first) == 2 and _is_json(first[0]):
        for number, line in enumerate(lines_of(path), 1):
            yield from (_record(f"line {number}", x) for x in _json_values(path, line, number))
        return
    if path.stat().st_size > LONGEST_RECORD:
        raise _too_long(path)
    values = list(_json_values(path, "".join(lines_of(path)), 1))
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    for number, value in enumerate(values, 1):
        yield _record(f"record {number}", value)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (RecursionError, ValueError):
        return False
    return True


def _json_values(path: Path, text: str, first_line: int) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(strict=False), 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        try:
            value, end = decoder.raw_decode(text, space.end())
        except json.JSONDecodeError as error:
            line = first_line + min(error.lineno, len(text.splitlines())) - 1
            raise TensmithError(f"{str(path)!r}, line {line}, is not JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise TensmithError(f"{str(path)!r} nests too deeply, or has a huge number") from None
        yield value


def _record(place: str, value: Any) -> TextRecord:
    """Flattens a JSON value. A field is a path of keys: `{"a": [{"b": "x"}]}` has `a.b`.

    In a list that is a record, or is in another list, the positions stand for keys.
    """
    fields: dict[str, list[str]] = defaultdict(list)
    pending = _cells("", value)[::-1]
    while pending:
        name, value = pending.pop()
        if isinstance(value, str) and value.strip():
            # JSON can spell half a surrogate pair, which no tokenizer takes.
            fields[name].append(value.strip().encode(errors="replace").decode())
        elif isinstance(value, list):
            for item in reversed(value):
                pending += _cells(name, item)[::-1]
        elif isinstance(value, dict):
            # Keys that are numbers stand for rows, as pandas writes them.
            names = (name if key.isdigit() else f"{name}.{key}".lstrip(".") for key in value)
            pending += reversed(list(zip(names, value.values(), strict=True)))
    return TextRecord(place, dict(fields))


def _cells(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return [(f"{name}.{number}".lstrip("."), item) for number, item in enumerate(value, 1)]
    return [(name, value)]
