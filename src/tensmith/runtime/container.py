"""A zip whose members are aligned, so that uncompressed ones can be used where they are mapped."""

import mmap
import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Container, Mapping
from typing import BinaryIO

from tensmith.runtime.memory import ALIGNMENT

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of name and extra fields
_SIGNATURE = b"PK\x03\x04"
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<HHH")  # Android's: tag, length, alignment, and then zeros
_PADDING_TAG = 0xD935


class Malformed(ValueError):
    """A file is not what its writer left. The text says how."""


def write_members(
    file: BinaryIO, members: Mapping[str, bytes | memoryview], deflated: Container[str] = ()
) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            fields = _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
            padding = -(file.tell() + _LOCAL_HEADER.size + len(name) + fields) % ALIGNMENT
            entry = zipfile.ZipInfo(name)  # dated 1980, so that equal contents give equal files
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            entry.extra = _PADDING_FIELD.pack(_PADDING_TAG, 2 + padding, ALIGNMENT) + bytes(padding)
            entry.compress_type = zipfile.ZIP_DEFLATED if name in deflated else zipfile.ZIP_STORED
            with archive.open(entry, "w", force_zip64=True) as member:
                member.write(data)


def starts_with_member(file: BinaryIO, name: str) -> bool:
    """Whether this is, or was before it lost its end, a zip whose first member is `name`."""
    start = os.pread(file.fileno(), _LOCAL_HEADER.size + len(name), 0)
    return start.startswith(_SIGNATURE) and start[_LOCAL_HEADER.size :] == name.encode()


class Members:
    """The members of a file, mapped read-only. They stay valid after it is closed or replaced."""

    def __init__(self, file: BinaryIO) -> None:
        try:
            with zipfile.ZipFile(file) as archive:
                self._entries = {entry.filename: entry for entry in archive.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
            raise Malformed("it is truncated, or its table of contents is altered") from None
        self._bytes = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def size(self, name: str) -> int:
        if name not in self._entries:
            raise Malformed(f"{name} is missing")
        return self._entries[name].file_size

    def read(self, name: str, may_be_deflated: bool = False) -> memoryview:
        """A member's bytes, once they are known to match its checksum."""
        size, entry = self.size(name), self._entries[name]
        if not 0 <= entry.header_offset <= len(self._bytes) - _LOCAL_HEADER.size:
            raise Malformed(f"{name} lies outside the file")
        signature, *lengths = _LOCAL_HEADER.unpack_from(self._bytes, entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        is_deflated = may_be_deflated and entry.compress_type == zipfile.ZIP_DEFLATED
        if (
            signature != _SIGNATURE
            or (entry.compress_type and not is_deflated)
            or start % ALIGNMENT
        ):
            raise Malformed(f"{name} is compressed or out of place")
        data = self._bytes[start : start + size]
        if is_deflated:
            data = _inflated(self._bytes[start : start + entry.compress_size], size)
        if len(data) != size or zlib.crc32(data) != entry.CRC:
            raise Malformed(f"{name} does not match its checksum")
        return data


def _inflated(data: memoryview, size: int) -> memoryview:
    """Little more than `size` bytes, whatever the data would grow to; none if it is damaged."""
    try:
        return memoryview(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size + 1))
    except zlib.error:
        return memoryview(b"")
