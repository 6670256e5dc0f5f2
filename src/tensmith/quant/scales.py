"""Chooses the scales of activations and weights."""

import os
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tensmith.core.dtypes import FLOAT8_E4M3FN, FLOAT32, FLOAT64, INT8, Array
from tensmith.quant.statistics import Profile

LEVELS = 255
SMALLEST_SCALE = 1e-30

X = lambda name, default: float(os.environ.get(name, default))
# No channel is taken to be narrower than this share of the usual one. It may only have been quiet
# in the data.
_QUIETEST = X("QUIET", 0.5)
# A value this many times beyond all but a thousandth of the others is an outlier, and is clipped.
_OUTLIER = 16
_CLIPPING_WEIGHT = X("CLIP", 2)  # Unlike that of rounding, its error has one sign and adds up.


@dataclass(frozen=True)
class Grid:
    """The codes of an activation: a step for each channel, and one code for zero."""

    steps: Array
    zero: int


def balance(peaks: Array, weights: Array | None, share: float) -> Array:
    """What to divide each channel by, and so to multiply the weights that read it by.

    Few channels often reach far beyond the rest, and would leave those only a few codes. This moves
    a `share` of that imbalance to the weights, given as the size of those for each channel.
    """
    factors = _floored(peaks) ** share
    return factors if weights is None else factors / _floored(weights) ** ((1 - share) * X("W", 1))


def _floored(sizes: Array) -> Array:
    usual = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.asarray(np.maximum(sizes, _QUIETEST * usual), FLOAT64) / usual


def choose_grid(profile: Profile, factors: Array) -> Grid:
    """The range with the least squared error, of rounding inside it and of clipping outside."""
    values = (profile.rows / factors.astype(FLOAT32)).ravel()
    values = values[values != 0]
    ends = [
        max(0.0, float((-profile.low / factors).max())),
        max(0.0, float((profile.high / factors).max())),
    ]
    if values.size:
        limit = _OUTLIER * float(np.quantile(np.abs(values), 0.999, method="lower"))
        ends = [min(end, limit) for end in ends]
        for side, sign in ((1, 1), (0, -1)):
            ends[side] = _best_end(sign * values, ends[side], ends[1 - side])
    below, above = ends
    # With nothing but zeros to go by, any range is a guess.
    step = max((below + above) / LEVELS, SMALLEST_SCALE) if below + above else 1 / LEVELS
    return Grid((step * factors).astype(FLOAT32), round(below / step))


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


def to_int8(weights: Array, pairs: bool) -> tuple[Array, Array]:
    """Codes, and a scale for each entry of the first axis.

    With `pairs`, two neighbours along the second axis add up to 128 at the most. A CPU with no dot
    product can then add their products with bytes in 16 bits, and is a third faster.
    """
    peaks = _peaks(weights)
    if pairs and weights.shape[1] > 1 and X("PAIRS", 1):
        peaks = np.maximum(peaks, _peaks(weights[:, :-1:2] + weights[:, 1::2]))
    scales = _scales(peaks, 127)
    scaled = weights / scales
    return np.rint(scaled, out=scaled).astype(INT8), scales


def to_fp8(weights: Array) -> tuple[Array, Array]:
    """The same in e4m3fn, which has the most mantissa."""
    scales = _scales(_peaks(weights), float(ml_dtypes.finfo(FLOAT8_E4M3FN).max))  # type: ignore[no-untyped-call]
    return (weights / scales).astype(FLOAT8_E4M3FN), scales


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
