"""Decodes a sound file with libsndfile, to the end of its data.

The library itself stops where the first header says. That is too soon for files that were joined,
and for an MP3 of varying bit rate whose length it had to guess.
"""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import soundfile

from tensmith.errors import TensmithError

_OGG_START = b"OggS\x00\x02"  # of the page that begins a stream
_NEARBY = 1 << 16  # bytes, by which a decoder may have read ahead
_FIRST_FRAMES = 1 << 13  # bytes
_WIDEST_BIT_RATES = 50  # The highest over the lowest: a guess from such a length is never short.
_TAG_BYTES = 128  # of ID3's first version, which ends a file


class _Sequential(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Or it would seek after each read, which makes an MP3 decoder lose its state."""
        return False


class _Rest:
    """A file from some place on, which may claim to be longer than it is."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._length = file, start, length
        self._is_stretched = start + length > file.seek(0, io.SEEK_END)
        file.seek(start)

    def read(self, count: int) -> bytes:
        """The decoder looks for a tag at the claimed end, and stops at the true one."""
        is_tag = self._is_stretched and self.tell() == self._length - _TAG_BYTES
        return bytes(count) if is_tag else self._file.read(count)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        with contextlib.suppress(OSError, OverflowError, ValueError):  # A damaged header asks it.
            self._file.seek(self._start + (0, self.tell(), self._length)[whence] + offset)

    def tell(self) -> int:
        return self._file.tell() - self._start


def _open(file: BinaryIO, start: int, end: int) -> Any:
    stream = _Sequential(_Rest(file, start, end - start))
    if stream.format != "MP3":
        return stream
    place = file.tell()
    head = file.read(place - file.seek(max(place - _FIRST_FRAMES, start)))
    if b"Xing" in head or b"Info" in head:  # These state its length.
        return stream
    stream.close()
    return _Sequential(_Rest(file, start, (end - start) * _WIDEST_BIT_RATES))


def streams_in(file: BinaryIO, name: str, size: int) -> Iterator[tuple[int, Iterator[np.ndarray]]]:
    """The rate of each, and its blocks of `[samples, channels]`, which have up to `size` values."""
    start: int | None = file.tell()
    end, kind = file.seek(0, io.SEEK_END), None
    while start is not None:
        try:
            stream = _open(file, start, end)
        except soundfile.LibsndfileError as error:
            if kind:  # What follows is a tag.
                return
            raise TensmithError(
                f"{name} cannot be read as WAV, FLAC, MP3 or Ogg: {error.error_string.strip()}\n"
                "Convert any other kind first, as with `ffmpeg -i INPUT OUTPUT.flac`."
            ) from None
        with stream:
            if not stream.frames and end - start > _NEARBY:
                raise TensmithError(
                    f"the header of {name} says that it is empty, as when a recorder was "
                    "interrupted: mend it with `ffmpeg -i INPUT OUTPUT.flac`"
                )
            yield stream.samplerate, _blocks(stream, name, size)
            kind, place = stream.format, file.tell()
        start = _next_start(file, kind, start, place)


def _blocks(stream: Any, name: str, size: int) -> Iterator[np.ndarray]:
    try:
        while len(block := stream.read(size // stream.channels, "float32", always_2d=True)):
            yield block
    except soundfile.LibsndfileError as error:
        raise TensmithError(
            f"{name} is damaged or cut short: {error.error_string.strip()}"
        ) from None


def _next_start(file: BinaryIO, kind: str, start: int, place: int) -> int | None:
    """After a stream that began at `start`, and was read up to `place`."""
    if kind == "MP3":
        file.seek(place)
        return place + _TAG_BYTES * (file.read(3) == b"TAG") if place > start else None
    file.seek(first := max(place - _NEARBY, start + 1))
    found = file.read(2 * _NEARBY).find(_OGG_START) if kind == "OGG" else -1
    return first + found if found >= 0 else None
