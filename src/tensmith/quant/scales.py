"""Chooses the scales of activations and weights."""

import math
from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import FLOAT8_E4M3FN, FLOAT32, FLOAT64, INT8, Array, DType, finfo
from tensmith.quant.rounding import round_together
from tensmith.quant.statistics import Statistics

LEVELS = 255
SMALLEST_SCALE = 1e-30

# A value this many times beyond all but a thousandth of the others is an outlier, and is clipped.
_OUTLIER = 16
_CLIPPING_WEIGHT = 2  # Unlike that of rounding, its error has one sign and adds up.
_DOUBT = 6  # The fewer values a channel has had, the likelier larger ones are; this leaves room.
_BLOCK = 1 << 22  # elements
_MOST_ROOM = 0.25
_MOST_JOINT_TERMS = 512  # Longer sums take too long to round together, and gain little.


@dataclass(frozen=True)
class QParams:
    """An activation's quantisation parameters: a scale for each channel, and one zero point."""

    steps: Array
    zero: int


def imbalance(sizes: Array) -> Array:
    """How far each channel reaches beyond the usual one.

    None is taken to be narrower than that, for it may only have been quiet in the data.
    """
    usual = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    return np.asarray(np.maximum(sizes.astype(FLOAT64) / usual, 1))


def choose_qparams(stats: Statistics, share: float, ceiling: float) -> QParams:
    """The range with the least squared error, of rounding inside it and of clipping outside.

    The channels' steps follow their imbalance to the power of `share`. No value is over `ceiling`.
    """
    factors = imbalance(np.maximum(stats.high, -stats.low)) ** share
    values = (stats.rows / factors.astype(FLOAT32)).ravel()
    values = values[values != 0]
    below, above = (max(0.0, float((end / factors).max())) for end in (-stats.low, stats.high))
    if values.size:
        limit = _OUTLIER * float(np.quantile(np.abs(values), 0.999, method="lower"))
        above = _best_end(values, min(above, limit), min(below, limit))
        below = _best_end(-values, min(below, limit), above)
    below, above = (end * (1 + _DOUBT / math.sqrt(stats.count)) for end in (below, above))
    # With nothing but zeros to go by, any range is a guess.
    step = (below + above) / LEVELS if below + above else 1 / LEVELS
    steps = step * factors if below else np.minimum(step * factors, ceiling / LEVELS)
    return QParams(np.maximum(steps, SMALLEST_SCALE).astype(FLOAT32), round(below / step))


def cover(stats: Statistics) -> QParams:
    """One step for all channels, and a range that clips nothing that calibration has seen."""
    room = 1 + min(_DOUBT / math.sqrt(stats.count), _MOST_ROOM)
    below, above = (max(0.0, float(end.max())) * room for end in (-stats.low, stats.high))
    step = max((below + above) / LEVELS if below + above else 1 / LEVELS, SMALLEST_SCALE)
    return QParams(np.full(1, step, FLOAT32), round(below / step))


def _best_end(values: Array, end: float, other_end: float) -> float:
    candidates = end * np.geomspace(1, 1 / 16, 33)
    tail = values[(values > candidates[-1]) & (values <= end * (1 + 1e-6))].astype(FLOAT64)
    tail.sort()
    starts = np.searchsorted(tail, candidates)
    count, total, squares = (
        np.append(np.cumsum(tail[::-1] ** n)[::-1], 0)[starts] for n in range(3)
    )
    clipping = (squares - 2 * candidates * total + candidates**2 * count) / values.size
    rounding = ((candidates + other_end) / LEVELS) ** 2 / 12
    return float(candidates[np.argmin(_CLIPPING_WEIGHT * clipping + rounding)])


def to_int8(weights: Array, pairs: bool, inputs: Array | None = None) -> tuple[Array, Array]:
    """The quantised weights, and a scale for each entry of the first axis.

    With `pairs`, two neighbours along the second axis add up to 128 at the most. A CPU with no dot
    product can then add their products with bytes in 16 bits, and is a third faster.
    With rows of likely `inputs`, the rounding errors of a short sum are made to cancel on those.
    """
    peaks = _peaks(weights)
    if pairs and weights.shape[1] > 1:
        sums = [_peaks(rows[:, :-1:2] + rows[:, 1::2]) for rows in _blocks(weights)]
        peaks = np.maximum(peaks, np.concatenate(sums))
    scales = _scales(peaks, 127)
    if inputs is not None:
        return rounded(weights / scales, inputs, pairs), scales
    return _divided(weights, scales, INT8), scales


def _blocks(rows: Array, like: Array | None = None) -> list[Array]:
    """Views of a few rows each, so that a large table needs no large temporary."""
    return np.array_split(rows, min(len(rows), -(-(rows if like is None else like).size // _BLOCK)))


def _divided(weights: Array, scales: Array, dtype: DType) -> Array:
    result = np.empty_like(weights, dtype)
    for rows, own, target in zip(
        *(_blocks(x, weights) for x in (weights, scales, result)), strict=True
    ):
        target[...] = np.rint(rows / own) if dtype == INT8 else rows / own
    return result


def steps_of(weights: Array) -> Array:
    return _scales(_peaks(weights), 127)


def rounded(steps: Array, inputs: Array | None, pairs: bool) -> Array:
    if inputs is not None and steps[0].size <= _MOST_JOINT_TERMS:
        return round_together(steps, inputs, pairs)
    return np.rint(steps, out=steps).astype(INT8)


def by_input(weights: Array, values: Array) -> Array:
    """One for each input channel, shaped to broadcast to the weights."""
    outputs, inputs, *window = weights.shape
    groups = values.reshape(-1, inputs, *(1,) * len(window))
    return groups if len(groups) == 1 else groups.repeat(outputs // len(groups), 0)


def to_fp8(weights: Array) -> tuple[Array, Array]:
    """The same in e4m3fn, which has the most mantissa."""
    scales = _scales(_peaks(weights), float(finfo(FLOAT8_E4M3FN).max))
    return _divided(weights, scales, FLOAT8_E4M3FN), scales


def _peaks(weights: Array) -> Array:
    axes = tuple(range(1, weights.ndim))
    return np.asarray(
        np.maximum(weights.max(axes, keepdims=True), -weights.min(axes, keepdims=True))
    )


def _scales(peaks: Array, largest: float) -> Array:
    """A channel of zeros takes the finest scale of the others, which suits its bias."""
    finest = peaks[peaks > 0].min(initial=1.0)
    return np.asarray(
        np.maximum(np.where(peaks > 0, peaks, finest) / largest, SMALLEST_SCALE), FLOAT32
    )
