"""A zip whose members are aligned, so that uncompressed ones can be used where they are mapped.

`zipfile` only writes it: its reader sets no limits, and is slow to import.
"""

import stat
import struct
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

from tensmith.runtime.memory import ALIGNMENT

MAX_MEMBERS = 100_000

# Zip's records, with only the fields that are read. Each starts with its signature.
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the lengths of name and extra fields
_ENTRY = struct.Struct("<4s6xH4xIIIHHH8xI")  # an `_Member`, with three lengths before its offset
_END = struct.Struct("<4s6xH4xI2x")  # how many entries the table has, and where it starts
_END64 = struct.Struct("<4s28xQ8xQ20x")  # the same in 64 bits, and the record that points here
_LOCAL_SIGNATURE, _ENTRY_SIGNATURE = b"PK\x03\x04", b"PK\x01\x02"
_END_SIGNATURE, _END64_SIGNATURE = b"PK\x05\x06", b"PK\x06\x06"
_LONGEST_COMMENT = 0xFFFF
_STORED, _DEFLATED = 0, 8

_IN_ZIP64_FIELD = 0xFFFFFFFF
_ZIP64_TAG = b"\x01\x00"
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<HHH")  # Android's: tag, length, alignment, and then zeros
_PADDING_TAG = 0xD935

_BAD_TABLE = "it is truncated, or its table of contents is altered"


class Malformed(ValueError):
    """A file is not what its writer left. The text says how."""


class _Member(NamedTuple):
    method: int
    checksum: int
    size: int
    stored_size: int
    offset: int


def write_members(
    file: BinaryIO,
    members: Mapping[str, Iterable[bytes | memoryview]],
    deflated: Container[str] = (),
) -> None:
    import zipfile

    _check_count(len(members))
    with zipfile.ZipFile(file, "w") as archive:
        for name, pieces in members.items():
            fields = _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
            padding = -(file.tell() + _LOCAL_HEADER.size + len(name) + fields) % ALIGNMENT
            entry = zipfile.ZipInfo(name)  # dated 1980, so that equal contents give equal files
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            entry.extra = _PADDING_FIELD.pack(_PADDING_TAG, 2 + padding, ALIGNMENT) + bytes(padding)
            entry.compress_type = _DEFLATED if name in deflated else _STORED
            with archive.open(entry, "w", force_zip64=True) as member:
                member.writelines(pieces)


def starts_with_member(data: memoryview, name: str) -> bool:
    """Whether this is, or was before it lost its end, a zip whose first member is `name`."""
    start = bytes(data[: _LOCAL_HEADER.size + len(name)])
    return start.startswith(_LOCAL_SIGNATURE) and start[_LOCAL_HEADER.size :] == name.encode()


class Members:
    """The members of a zip that is in memory. Those that are not deflated are views of it."""

    def __init__(self, data: memoryview) -> None:
        self._bytes = data
        self.checksums: list[tuple[slice, int]] = []  # of the views that it has given
        try:
            self._entries = dict(_table_of(data))
        except (struct.error, OverflowError):
            raise Malformed(_BAD_TABLE) from None
        # Members that overlap would have the same bytes checked over and over.
        if sum(entry.stored_size for entry in self._entries.values()) > len(data):
            raise Malformed(_BAD_TABLE)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: entry.size for name, entry in self._entries.items()}

    def size(self, name: str) -> int:
        if name not in self._entries:
            raise Malformed(f"{name} is missing")
        return self._entries[name].size

    def read(self, name: str, may_be_deflated: bool = False) -> memoryview:
        """A member's bytes, once they are known to match its checksum."""
        size, entry = self.size(name), self._entries[name]
        if entry.offset > len(self._bytes) - _LOCAL_HEADER.size:
            raise Malformed(f"{name} lies outside the file")
        signature, *lengths = _LOCAL_HEADER.unpack_from(self._bytes, entry.offset)
        start = entry.offset + _LOCAL_HEADER.size + sum(lengths)
        is_deflated = may_be_deflated and entry.method == _DEFLATED
        if signature != _LOCAL_SIGNATURE or (entry.method and not is_deflated) or start % ALIGNMENT:
            raise Malformed(f"{name} is compressed or out of place")
        data = self._bytes[start : start + entry.stored_size]
        if is_deflated:
            data = _inflated(data, size)
        if len(data) != size or zlib.crc32(data) != entry.checksum:
            raise Malformed(f"{name} does not match its checksum")
        if not is_deflated:
            self.checksums.append((slice(start, start + size), entry.checksum))
        return data


def _table_of(data: memoryview) -> Iterator[tuple[str, _Member]]:
    count, place = _find_table(data)
    _check_count(count)
    for _ in range(count):
        signature, method, checksum, stored_size, size, *lengths, offset = _ENTRY.unpack_from(
            data, place
        )
        if signature != _ENTRY_SIGNATURE:
            raise Malformed(_BAD_TABLE)
        name = place + _ENTRY.size
        extra, place = name + lengths[0], name + sum(lengths)
        numbers = _widened((size, stored_size, offset), data[extra : extra + lengths[1]])
        yield str(data[name:extra], "latin-1"), _Member(method, checksum, *numbers)


def _find_table(data: memoryview) -> tuple[int, int]:
    """How many entries the table has, and where it starts."""
    tail = bytes(data[-_END.size - _LONGEST_COMMENT :])
    found = tail.rfind(_END_SIGNATURE, 0, len(tail) - _END.size + len(_END_SIGNATURE))
    if found < 0:
        raise Malformed(_BAD_TABLE)
    end = len(data) - len(tail) + found
    _, count, start = _END.unpack_from(data, end)
    if end >= _END64.size:
        signature, long_count, long_start = _END64.unpack_from(data, end - _END64.size)
        if signature == _END64_SIGNATURE:
            return long_count, long_start
    return count, start


def _widened(numbers: tuple[int, ...], extra: memoryview) -> Iterator[int]:
    """Those that do not fit 32 bits are, in order, in the first of an entry's extra fields."""
    place = 4  # after the field's tag and length
    for number in numbers:
        if number == _IN_ZIP64_FIELD and extra[:2] == _ZIP64_TAG:
            (number,) = struct.unpack_from("<Q", extra, place)
            place += 8
        yield number


def _check_count(members: int) -> None:
    if members > MAX_MEMBERS:
        raise Malformed(f"it has more than the limit of {MAX_MEMBERS:,} members")


def _inflated(data: memoryview, size: int) -> memoryview:
    """Little more than `size` bytes, whatever the data would grow to; none if it is damaged."""
    try:
        return memoryview(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size + 1))
    except zlib.error:
        return memoryview(b"")
