"""Frozen dataclasses to JSON and back. Their annotations are the schema."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np

from tensmith.runtime.container import Malformed

Record = TypeVar("Record")

_MARKS = b'[{"}]'
_MOVES = bytes.maketrans(_MARKS, np.array([1, 1, 0, -1, -1], np.int8).tobytes())
_OTHER_BYTES = bytes(set(range(256)) - set(_MARKS))


def fields_of(record: Any) -> dict[str, Any]:
    """The `default` that lets `json.dumps` write a dataclass."""
    kind: type = type(record)
    values = {name: getattr(record, name) for name in _saved_fields(kind)}
    return {name: x for name, x in values.items() if x or name not in _optional_fields(kind)}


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
            if type(value) is dict and value.keys() | _optional_fields(kind) == fields.keys():
                return kind(**{name: fields[name](x) for name, x in value.items()})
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
def _optional_fields(kind: type) -> frozenset[str]:
    """Those of a later format. They are left out when empty, so that an earlier one will do."""
    return frozenset(x.name for x in dataclasses.fields(kind) if x.metadata.get("optional"))
