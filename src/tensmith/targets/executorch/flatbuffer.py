"""FlatBuffers as plain dicts, by a schema that is data.

The library's readers trust every offset. A `.pte` file may be damaged, so reading is done here.
"""

import struct
from collections.abc import Mapping
from typing import Any, TypeAlias

# A code of `struct` for a scalar; "string"; "bytes"; a table's name; a list of one type, for a
# vector; or a tuple of tables' names, for a union, whose value is a pair of a name and a table.
Type: TypeAlias = "str | list[Type] | tuple[str, ...]"
Table: TypeAlias = dict[str, Any]
Schema: TypeAlias = Mapping[str, Mapping[str, Type]]

_SCALARS = {"?": "Bool", "b": "Int8", "B": "Uint8", "i": "Int32", "I": "Uint32"}
_SCALARS |= {"q": "Int64", "Q": "Uint64", "d": "Float64"}
_MAX_READS = 4  # for each byte. Tables may be shared, so a small file could ask for endless work.


class Damaged(Exception):
    """A file is malformed. The message says how."""


def decode(schema: Schema, root: str, data: memoryview) -> Table:
    """The root table, with every field. An absent one is zero, empty, or for a table None."""
    table: Table = _Reader(schema, data).value(root, 0)
    return table


def encode(schema: Schema, root: str, table: Table, identifier: bytes) -> bytes:
    import flatbuffers

    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, schema, root, table), identifier)
    return bytes(builder.Output())


def _is_scalar(kind: Type) -> bool:
    return isinstance(kind, str) and kind in _SCALARS


class _Reader:
    def __init__(self, schema: Schema, data: memoryview) -> None:
        self.schema, self.data, self.budget = schema, data, _MAX_READS * len(data)

    def span(self, start: int, size: int) -> memoryview:
        self.budget -= size
        if start < 0 or start + size > len(self.data) or self.budget < 0:
            raise Damaged("its tables point outside the program, or at each other without end")
        return self.data[start : start + size]

    def scalar(self, code: str, at: int) -> Any:
        return struct.unpack(f"<{code}", self.span(at, struct.calcsize(code)))[0]

    def value(self, kind: Type, at: int) -> Any:
        if _is_scalar(kind):
            return self.scalar(str(kind), at)
        at += self.scalar("I", at)
        if isinstance(kind, str) and kind in self.schema:
            return self.table(self.schema[kind], at)
        count, at = self.scalar("I", at), at + 4
        if isinstance(kind, str):
            data = self.span(at, count)
            return data if kind == "bytes" else bytes(data).decode(errors="replace")
        (item,) = kind
        if _is_scalar(item):
            size = count * struct.calcsize(str(item))
            return list(struct.unpack(f"<{count}{item}", self.span(at, size)))
        return [self.value(item, place) for place in range(at, at + 4 * count, 4)]

    def table(self, fields: Mapping[str, Type], at: int) -> Table:
        layout = at - self.scalar("i", at)
        places = iter(range(layout + 4, layout + self.scalar("H", layout) - 1, 2))

        def field(kind: Type) -> Any:
            if isinstance(kind, tuple):
                if (
                    not 1 <= (tag := field("B")) <= len(kind)
                    or (value := field(kind[tag - 1])) is None
                ):
                    raise Damaged("it has a value or an instruction of no known kind")
                return kind[tag - 1], value
            if (place := next(places, None)) is not None and (offset := self.scalar("H", place)):
                return self.value(kind, at + offset)
            if isinstance(kind, list):
                return []
            return 0 if _is_scalar(kind) else {"string": "", "bytes": b""}.get(kind)

        return {name: field(kind) for name, kind in fields.items()}


def _write(builder: Any, schema: Schema, kind: Type, value: Any) -> Any:
    """The value of a scalar, or the offset of anything else."""
    if _is_scalar(kind):
        return value
    if isinstance(kind, list):
        (item,) = kind
        items = [_write(builder, schema, item, x) for x in value]
        size = struct.calcsize(str(item)) if _is_scalar(item) else 4
        builder.StartVector(size, len(items), size)
        for x in reversed(items):
            getattr(builder, _prepend(item))(x)
        return builder.EndVector()
    if kind in ("string", "bytes"):
        return (
            builder.CreateString(value)
            if kind == "string"
            else builder.CreateByteVector(bytes(value))
        )
    slots: list[tuple[Type, Any]] = []
    for name, field in schema[str(kind)].items():
        if isinstance(field, tuple):
            tag, table = value[name]
            slots += [("B", field.index(tag) + 1), (tag, table)]
        else:
            slots.append((field, value.get(name)))
    written = [
        (number, field, _write(builder, schema, field, x))
        for number, (field, x) in enumerate(slots)
        if x is not None
    ]
    builder.StartObject(len(slots))
    for number, field, x in written:
        getattr(builder, f"{_prepend(field)}Slot")(number, x, 0)
    return builder.EndObject()


def _prepend(kind: Type) -> str:
    return f"Prepend{_SCALARS.get(str(kind), 'UOffsetTRelative')}"
