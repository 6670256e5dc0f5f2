"""The `.pte` file: a header, the program as a FlatBuffer, and then segments of data."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tensmith.errors import TensmithError
from tensmith.targets.executorch.flatbuffer import Damaged, Schema, Table, decode, encode

_Item = TypeVar("_Item")

ALIGNMENT = 16
INLINE, IN_SEGMENT = range(2)  # where a delegate's payload is

_IDENTIFIER, _HEADER_MARK = b"ET12", b"eh00"
# Its own size, and then that of the program, the start of the segments and their size.
_HEADER = struct.Struct("<4sIQQQ")

SCALAR_TYPES = {"uint8": 0, "int8": 1, "int16": 2, "int32": 3, "int64": 4, "float16": 5}
SCALAR_TYPES |= {"float32": 6, "float64": 7, "bool": 11, "bfloat16": 15}

# The fields of ExecuTorch's program.fbs, in order, as far as the last that is needed here.
SCHEMA: Schema = {
    "Program": {
        "version": "I",
        "plans": ["Plan"],
        "constant_buffers": ["Data"],
        "inline_payloads": ["Data"],
        "segments": ["Segment"],
        "constants": "Offsets",
    },
    "Data": {"data": "bytes"},
    "Segment": {"offset": "Q", "size": "Q"},
    "Offsets": {"segment": "I", "offsets": ["Q"]},
    "Plan": {
        "name": "string",
        "nesting": "Nesting",
        "values": ["Value"],
        "inputs": ["i"],
        "outputs": ["i"],
        "chains": ["Chain"],
        "operators": ["Operator"],
        "delegates": ["Delegate"],
        "arenas": ["q"],
    },
    "Nesting": {"inputs": "string", "outputs": "string"},
    "Value": {
        "value": (
            *("Null", "Int", "Bool", "Double", "Tensor", "String"),
            *("IntList", "DoubleList", "BoolList", "TensorList", "OptionalTensorList"),
        )
    },
    "Null": {},
    "Int": {"value": "q"},
    "Bool": {"value": "?"},
    "Double": {"value": "d"},
    "String": {"value": "string"},
    "IntList": {"items": ["q"]},  # These are the numbers of values, as are those of tensors.
    "DoubleList": {"items": ["d"]},
    "BoolList": {"items": ["?"]},
    "TensorList": {"items": ["i"]},
    "OptionalTensorList": {"items": ["i"]},
    "Tensor": {
        "scalar_type": "b",
        "storage_offset": "i",
        "sizes": ["i"],
        "dim_order": ["B"],
        "requires_grad": "?",
        "constant": "I",
        "allocation": "Allocation",
    },
    "Allocation": {"arena": "I", "offset": "I"},
    "Chain": {"inputs": ["i"], "outputs": ["i"], "instructions": ["Instruction"]},
    "Instruction": {"call": ("KernelCall", "DelegateCall", "Move", "JumpFalse", "Free")},
    "KernelCall": {"index": "i", "arguments": ["i"]},
    "DelegateCall": {"index": "i", "arguments": ["i"]},
    "Move": {"source": "i", "destination": "i"},
    "JumpFalse": {"condition": "i", "destination": "i"},
    "Free": {"value": "i"},
    "Operator": {"name": "string", "overload": "string"},
    "Delegate": {"id": "string", "payload": "Reference", "specs": ["Spec"]},
    "Reference": {"location": "b", "index": "I"},
    "Spec": {"key": "string", "value": "bytes"},
}


@dataclass(frozen=True)
class PteFile:
    root: Table
    segments: Sequence[bytes | memoryview]

    def payload(self, delegate: Table) -> bytes | memoryview:
        inline = [table["data"] for table in self.root.get("inline_payloads", ())]
        reference = delegate["payload"]
        if reference is None:
            raise Damaged("a delegate has no payload")
        return entry(
            inline if reference["location"] == INLINE else self.segments, reference["index"]
        )


def entry(items: Sequence[_Item], number: int) -> _Item:
    if not 0 <= number < len(items):
        raise Damaged("it refers to a value, an operator or a segment that it does not have")
    return items[number]


def padded(data: bytes | memoryview) -> bytes:
    return bytes(data) + bytes(-len(data) % ALIGNMENT)


def is_program(data: memoryview) -> bool:
    return data[4:6] == _IDENTIFIER[:2]


def serialise(program: PteFile) -> bytes:
    places, offset = [], 0
    for segment in program.segments:
        places.append({"offset": offset, "size": len(segment)})
        offset += len(segment) + -len(segment) % ALIGNMENT
    flat = encode(SCHEMA, "Program", program.root | {"segments": places}, _IDENTIFIER)
    size = len(flat) + _HEADER.size
    header = _HEADER.pack(_HEADER_MARK, _HEADER.size, size, size + -size % ALIGNMENT, offset)
    root = int.from_bytes(flat[:4], "little") + _HEADER.size
    front = root.to_bytes(4, "little") + _IDENTIFIER + header + flat[8:]
    return b"".join(map(padded, (front, *program.segments)))


def parse(data: memoryview, name: str) -> PteFile:
    """Parses a file, or raises `Damaged`. Segments are views of the data."""
    if not is_program(data):
        raise TensmithError(f"{name} is not an ExecuTorch program (a .pte file)")
    if data[4:8] != _IDENTIFIER:
        version = bytes(data[4:8]).decode(errors="replace")
        raise TensmithError(f"{name} has the format {version!r}, and Tensmith reads only 'ET12'")
    size = start = len(data)
    if data[8:12] == _HEADER_MARK:  # Older headers are shorter, and agree as far as this reads.
        _, _, size, start, _ = _HEADER.unpack(bytes(data[8 : 8 + _HEADER.size]).ljust(_HEADER.size))
    if size > len(data):
        raise Damaged("it is truncated")
    root, segments = decode(SCHEMA, "Program", data[:size]), []
    for place in root["segments"]:
        segments.append(data[start + place["offset"] :][: place["size"]])
        if len(segments[-1]) < place["size"]:
            raise Damaged("it is truncated")
    return PteFile(root, segments)


def spec_tables(specs: Mapping[str, str]) -> list[Table]:
    return [{"key": key, "value": text.encode(errors="replace")} for key, text in specs.items()]


def specs_of(delegate: Table) -> dict[str, str]:
    return {x["key"]: bytes(x["value"]).decode(errors="replace") for x in delegate["specs"]}
