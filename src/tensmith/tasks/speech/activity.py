"""Finds where a recording may hold speech. On silence and steady noise, a model invents words.

Syllables rise and fall. So a moment is active if, in some band, it is louder than a moment shortly
before it and than one shortly after. That holds at any volume, and not of a hum or a hiss.
"""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_FRAME, _PAUSE = 0.032, 0.25  # seconds
_SMOOTHED, _NEARBY = 4, 48  # frames
_BANDS = (100, 400, 800, 1400, 2400, 4000)  # their edges, in Hz
_RISE = 8  # in power. In an hour of steady noise, chance gives less.
_FLOOR = 1e-10  # the power of rounding to 16 bits


class Activity:
    def __init__(self, samples: np.ndarray, rate: int) -> None:
        self._size = size = int(_FRAME * rate)
        count, self._rate = max(len(samples) // size, 0), rate
        self._active = np.zeros(0, np.int64)  # the numbers of such frames
        if count < _SMOOTHED:
            return
        frames = samples[: count * size].reshape(count, size) * np.hanning(size).astype(np.float32)
        power, edges = np.abs(np.fft.rfft(frames)) ** 2 / size, [x * size // rate for x in _BANDS]
        bands = np.stack([power[:, a:b].mean(1) for a, b in itertools.pairwise(edges)])
        levels = sliding_window_view(bands, _SMOOTHED, 1).mean(2) + _FLOOR
        around = np.pad(levels, ((0, 0), (_NEARBY, _NEARBY)), "minimum")
        lows = sliding_window_view(around, _NEARBY + 1, 1).min(2)
        rises = levels > _RISE * np.maximum(lows[:, :-_NEARBY], lows[:, _NEARBY:])
        self._active = np.flatnonzero(rises.any(0)) + _SMOOTHED // 2

    @property
    def first(self) -> int | None:
        """The sample at which something first happens."""
        return int(self._active[0]) * self._size if len(self._active) else None

    def last_pause(self, start: int, stop: int) -> int | None:
        """A sample between these, in the middle of a pause."""
        edges = np.append(self._active * self._size, stop)
        middles = (edges[:-1] + edges[1:]) // 2
        fitting = middles[(np.diff(edges) >= _PAUSE * self._rate) & (middles >= start)]
        return int(fitting[-1]) if len(fitting) else None

    def is_near(self, start: int, stop: int, seconds: float = 0.5) -> bool:
        places, margin = self._active * self._size, seconds * self._rate
        return bool(((places >= start - margin) & (places <= stop + margin)).any())
