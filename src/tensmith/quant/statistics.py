"""What calibration learns of a tensor, in memory that does not grow with the data."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensmith.core.dtypes import FLOAT64, Array

_BUCKETS = 32
_KEPT_ELEMENTS = 1 << 13  # in each bucket
_FEWEST_KEPT_ROWS = 8
# A bucket whose peak is this many times the others' has met an outlier, and is left out.
OUTLIER = 8
_RARE = 8  # What is in more than one bucket of this many is no outlier, but a kind of data.


@dataclass
class Statistics:
    """A value for each channel; and rows of such values, drawn at random from the data."""

    low: Array
    high: Array
    mean: Array
    rows: Array
    count: int  # of the values that each channel has had

    @cached_property
    def centre(self) -> Array:
        """Unlike the mean, this stays put when a few tokens are a thousand times the others."""
        return np.asarray(np.median(self.rows, 0))

    @property
    def peak(self) -> float:
        return float(max(self.high.max(), -self.low.min()))


class RangeObserver:
    """Deals samples out to buckets, so that the buckets can outvote one that holds an outlier."""

    def __init__(self, axis: int | None) -> None:
        self._axis, self._random = axis, np.random.default_rng(0)
        self._buckets: dict[int, Statistics] = {}

    def add(self, sample: int, values: Array) -> bool:
        """Tells whether the values are finite. If not, they are left out."""
        if not values.size:
            return True
        moved = (
            values[None, ..., None]
            if self._axis is None
            else np.moveaxis(values, self._axis, -1)[None]
        )
        axes, places = tuple(range(moved.ndim - 1)), math.prod(moved.shape[:-1])
        count = max(_FEWEST_KEPT_ROWS, _KEPT_ELEMENTS // moved.shape[-1])
        picks = (
            self._random.integers(places, size=count)
            if places > count
            else np.arange(count) % places
        )
        rows = moved[np.unravel_index(picks, moved.shape[:-1])]
        new = Statistics(
            moved.min(axes), moved.max(axes), moved.mean(axes).astype(FLOAT64), rows, places
        )
        if not (np.isfinite(new.low).all() and np.isfinite(new.high).all()):
            return False
        if (old := self._buckets.setdefault(sample % _BUCKETS, new)) is not new:
            old.count += places
            old.low, old.high = np.minimum(old.low, new.low), np.maximum(old.high, new.high)
            old.mean += (new.mean - old.mean) * places / old.count
            replaced = self._random.random(count) * old.count < places
            old.rows[replaced] = rows[replaced]
        return True

    def outliers(self) -> set[int]:
        peaks = sorted((bucket.peak for bucket in self._buckets.values()), reverse=True)
        usual = peaks[len(peaks) // _RARE] if peaks else 0
        return {n for n, bucket in self._buckets.items() if bucket.peak > OUTLIER * usual > 0}

    def statistics(self, suspects: set[int]) -> Statistics | None:
        """An outlier in one tensor spoils the others of its sample too, though it may not show."""
        if not self._buckets:
            return None
        left_out = suspects if 4 * len(suspects) <= len(self._buckets) else self.outliers()
        kept = [bucket for number, bucket in self._buckets.items() if number not in left_out]
        return Statistics(
            np.min([bucket.low for bucket in kept], 0),
            np.max([bucket.high for bucket in kept], 0),
            np.average([bucket.mean for bucket in kept], 0, [bucket.count for bucket in kept]),
            np.concatenate([bucket.rows for bucket in kept]),
            sum(bucket.count for bucket in kept),
        )
