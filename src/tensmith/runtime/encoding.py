"""Frozen dataclasses to JSON and back. Their annotations are the schema.

A field that the schema lacks is ignored, and one that the JSON lacks takes its default. So records
can gain fields, and releases still read each other's. One that is `sparse` is left out if unset.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np

from tensmith.runtime.container import Malformed

Record = TypeVar("Record")

MAX_JSON_BYTES = 32 << 20
MAX_JSON_NESTING = 102

# A true manifest spends more than 16 bytes on each list and dict. Parsed, each takes up to 200.
_MAX_CONTAINERS = MAX_JSON_BYTES // 16
_TOO_DEEP = f"its manifest nests deeper than the limit of {MAX_JSON_NESTING}"
_MARKS = b'[{"}]'
_MOVES = bytes.maketrans(_MARKS, np.array([1, 1, 0, -1, -1], np.int8).tobytes())
_OTHER_BYTES = bytes(set(range(256)) - set(_MARKS))


def to_json(record: object) -> bytes:
    def fields_of(x: Any) -> dict[str, Any]:
        kind: type = type(x)
        sparse = [field.name for field in dataclasses.fields(x) if field.metadata.get("sparse")]
        values = ((name, getattr(x, name)) for name in _saved_fields(kind))
        return {name: value for name, value in values if value or name not in sparse}

    try:
        return json.dumps(record, default=fields_of, separators=(",", ":")).encode()
    except RecursionError:
        raise Malformed(_TOO_DEEP) from None


def parse_json(text: bytes) -> object:
    containers, depth = brackets(text)
    if depth > MAX_JSON_NESTING:
        raise Malformed(_TOO_DEEP)
    if containers > _MAX_CONTAINERS:
        raise Malformed("its manifest has too many lists and dicts")
    try:
        return json.loads(text.decode())
    except ValueError:
        raise Malformed("its manifest is not JSON") from None


def from_json(kind: type[Record], value: object) -> Record:
    """The dataclass that parsed JSON spells. Each field must have exactly its type."""
    record: Record = _decoder(kind, kind.__name__)(value)
    return record


def brackets(text: bytes) -> tuple[int, int]:
    """How many lists and dicts JSON has, and how deep they nest, found without making them."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_MOVES, _OTHER_BYTES), np.int8)
    moves = marks * ~np.logical_xor.accumulate(marks == 0)  # Those in strings do not count.
    depths = moves.astype(np.int32)
    return int(np.count_nonzero(moves == 1)), int(depths.cumsum(out=depths).max(initial=0))


def _decoder(kind: Any, place: str) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    item = _decoder(arguments[0], place) if origin is tuple else None
    is_record = dataclasses.is_dataclass(kind)
    scalars = arguments if origin in (types.UnionType, typing.Union) else (kind,)

    def decode(value: Any) -> Any:
        if item is not None:
            if type(value) is list:
                return tuple(map(item, value))
        elif is_record:
            fields = _field_decoders(kind)
            if type(value) is dict and value.keys() >= _required_fields(kind):
                return kind(**{name: fields[name](value[name]) for name in fields.keys() & value})
        elif value in arguments if origin is Literal else type(value) in scalars:
            return value
        raise Malformed(f"its manifest has an invalid {place}")

    return decode


@functools.cache
def _field_decoders(kind: type) -> dict[str, Callable[[Any], Any]]:
    hints = typing.get_type_hints(kind)
    return {name: _decoder(hints[name], f"{kind.__name__}.{name}") for name in _saved_fields(kind)}


@functools.cache
def _saved_fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.metadata.get("saved", True)]


@functools.cache
def _required_fields(kind: type) -> frozenset[str]:
    return frozenset(x.name for x in dataclasses.fields(kind) if x.default is dataclasses.MISSING)
