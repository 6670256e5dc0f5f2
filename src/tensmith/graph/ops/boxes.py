"""The two operators of object detectors whose loops the data decides."""

from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import BOOL, FLOATS, INT64, Array
from tensmith.graph.ir import Op, Resolve, TensorType, require


@dataclass(frozen=True)
class Suppress(Op):
    """Greedy non-maximum suppression: which boxes stay, of those in rows of `x1, y1, x2, y2`.

    A box goes if its IoU with an earlier one of its class that stays is above the threshold.
    """

    threshold: float

    def infer(self, *operands: TensorType) -> TensorType:
        boxes, classes = operands
        require(boxes.dtype in FLOATS and boxes.shape[1:] == (4,), "a box is a row of four floats")
        require(classes == TensorType(INT64, boxes.shape[:1]), "each box needs a class")
        return TensorType(BOOL, classes.shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        boxes, classes = operands
        low, high, stays = boxes[:, :2], boxes[:, 2:], np.ones(len(boxes), BOOL)
        areas = (high - low).prod(1)
        for n in (n for n in range(len(boxes)) if stays[n]):
            shared = np.fmax(np.minimum(high[n], high) - np.maximum(low[n], low), 0).prod(1)
            goes = (shared / (areas[n] + areas - shared) > self.threshold) & (classes == classes[n])
            stays[n + 1 :] &= ~goes[n + 1 :]
        return stays


@dataclass(frozen=True)
class RoiAlign(Op):
    """The sums of bilinear samples in the bins of some regions: `[regions, *bins, C]`.

    The operands are `[N, H, W, C]`; each region's image, which is clamped; and `[regions, 2]` each
    of the regions' corners, the sides of their bins, and the numbers of samples along those sides.
    A sample within one pixel of the image is moved onto it, and any other is left out.
    """

    bins: tuple[int, int]

    def infer(self, *operands: TensorType) -> TensorType:
        x, images, *geometry = operands
        require(x.dtype in FLOATS and len(x.shape) == 4, "it samples a batch of float images")
        require(images.dtype == INT64 and len(images.shape) == 1, "each region needs an image")
        pairs = TensorType(x.dtype, (*images.shape, 2))
        require(geometry == [pairs] * 3, "each region needs three pairs of floats")
        return TensorType(x.dtype, (*images.shape, *self.bins, x.shape[3]))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, images, *geometry = operands
        result = np.zeros((len(images), *self.bins, x.shape[3]), x.dtype)
        for region, image in enumerate(images.clip(0, len(x) - 1)):
            for place in np.ndindex(self.bins):
                axes = zip(x.shape[1:3], place, *(y[region] for y in geometry), strict=True)
                (rows, down), (columns, across) = (_taps(*axis) for axis in axes)
                result[region, *place] = down @ (across @ x[image, rows[:, None], columns])
        return result


def _taps(extent: int, number: int, corner: Array, side: Array, count: Array) -> tuple[Array, ...]:
    """The pixels that a bin's samples read along one axis, and their weights."""
    samples = np.arange(int(count) if 0 < count < np.inf else 0, dtype=side.dtype)
    places = corner + number * side + (samples + 0.5) * side / count
    places = places[(places >= -1) & (places <= extent)].clip(0, extent - 1)
    first = np.floor(places)
    pixels = np.concatenate([first, np.minimum(first + 1, extent - 1)]).astype(INT64)
    return pixels, np.concatenate([1 - (places - first), places - first])
