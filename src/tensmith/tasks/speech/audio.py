"""Reads a recording a block at a time, as one channel at the model's rate."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from tensmith.core.extras import require
from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.errors import TensmithError

_BLOCK = 1 << 18  # samples, of all channels together
_RATES = (1000, 768_000)
_MOST_CHANNELS = 64
_LOUDEST = 100  # Floats may overshoot 1, but so far they are integers that were never scaled.


class TooLong(TensmithError):
    """A recording is longer than its caller allows."""


class Recording:
    """A window that slides over the samples. What lies before it is forgotten."""

    def __init__(
        self, audio: Any, own_rate: Any, rate: int, most_seconds: float | None = None
    ) -> None:
        self._blocks, self.rate = _blocks(audio, own_rate, rate), rate
        self._held = np.zeros(0, np.float32)
        self._most_seconds, self.position = most_seconds, 0
        self.ahead(1)  # A bad file fails now.

    def ahead(self, count: int) -> np.ndarray:
        """The next samples. They are fewer only at the end."""
        while len(self._held) < count and (block := next(self._blocks, None)) is not None:
            self._held = np.concatenate([self._held, block])
            seconds = (self.position + len(self._held)) / self.rate
            if self._most_seconds and seconds > self._most_seconds:
                raise TooLong(f"the recording is longer than {self._most_seconds:g} seconds")
        return self._held[:count]

    def advance(self, count: int) -> None:
        count = len(self.ahead(count))
        self._held, self.position = self._held[count:], self.position + count


def _blocks(audio: Any, own_rate: Any, rate: int) -> Iterator[np.ndarray]:
    if isinstance(audio, Mapping):  # as the datasets library and transformers' pipeline have it
        audio, own_rate = audio.get("array", audio.get("raw")), audio.get("sampling_rate", own_rate)
    if isinstance(audio, str | os.PathLike | bytes) or hasattr(audio, "read"):
        if own_rate is not None:
            raise TensmithError("rate= is for samples: a file has its own")
        return _of_file(audio, rate)
    samples, own_rate = _as_frames(audio), rate if own_rate is None else own_rate
    size = _BLOCK // samples.shape[1]
    parts = (_as_floats(samples[n : n + size]) for n in range(0, len(samples), size))
    return _converted(parts, own_rate, rate)


def _of_file(audio: Any, rate: int) -> Iterator[np.ndarray]:
    require("soundfile", "audio", "reading sound")
    from tensmith.tasks.speech.files import streams_in

    with contextlib.ExitStack() as stack:
        name, file = "the recording", audio
        if isinstance(audio, str | os.PathLike):
            name = repr(os.fsdecode(audio)[:200])
            if not os.path.isfile(audio):  # noqa: PTH113 (it takes a name of any length)
                raise TensmithError(f"there is no file {name}")
            refuse_lfs_pointer(Path(audio))
            file = stack.enter_context(Path(audio).open("rb"))
        elif isinstance(audio, bytes) or not audio.seekable():
            file = io.BytesIO(audio if isinstance(audio, bytes) else audio.read())
        for own_rate, blocks in streams_in(file, name, _BLOCK):
            yield from _converted(blocks, own_rate, rate)


def _as_frames(audio: Any) -> np.ndarray:
    """`[samples, channels]`, from that, its transpose or one channel."""
    try:
        samples = np.asarray(audio)
    except (RuntimeError, TypeError, ValueError):
        samples = np.array(None)
    is_numbers = samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32, np.uint8)
    if samples.ndim == 2 and 0 < len(samples) < min(samples.shape[1], _MOST_CHANNELS + 1):
        samples = samples.T
    frames = samples[:, None] if samples.ndim == 1 else samples
    if not is_numbers or frames.ndim != 2 or not 0 < frames.shape[1] <= _MOST_CHANNELS:
        got = f"{samples.dtype} {samples.shape}" if samples.ndim else type(audio).__name__
        raise TensmithError(
            "a recording is a path, a file's bytes, or an array of float, int16 or int32 samples, "
            f"got {got}"
        )
    return frames


def _as_floats(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    half = 1 << 8 * samples.itemsize - 1
    return samples.astype(np.float32) / half - (samples.dtype.kind == "u")


def _converted(blocks: Iterator[np.ndarray], own_rate: Any, rate: int) -> Iterator[np.ndarray]:
    if not isinstance(own_rate, Real) or not _RATES[0] <= float(own_rate) <= _RATES[1]:
        raise TensmithError(
            f"the rate must be from {_RATES[0]} to {_RATES[1]} Hz, got {own_rate!r}"
        )
    mono = map(_mixed, blocks)
    if own_rate == rate:
        yield from mono
        return
    require("soxr", "audio", "resampling sound")
    import soxr

    stream = soxr.ResampleStream(float(own_rate), rate, 1, "float32")
    yield from map(stream.resample_chunk, mono)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def _mixed(block: np.ndarray) -> np.ndarray:
    if not (peak := np.abs(block).max()) <= _LOUDEST:
        raise TensmithError(
            f"samples must run from -1 to 1, but one is {peak}: scale them, or give integers"
        )
    mean, powers = block.mean(1), np.square(block).mean(0)
    # Channels that were wired with opposite signs would cancel, and so one of them is taken.
    cancels = np.square(mean).mean() < powers.max() / (10 * len(powers)) ** 2
    return np.ascontiguousarray(block[:, powers.argmax()] if cancels else mean)
