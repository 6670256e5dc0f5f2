"""Resizing, subsampling, and regions of interest."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensmith.builder.checks import integer, integers, real, shape_of
from tensmith.builder.graphs import Tensor, read, recorder
from tensmith.builder.operation import operation
from tensmith.builder.ops import shapes
from tensmith.builder.ops.operands import narrowed, positions, widened
from tensmith.core.dtypes import INT64, Array
from tensmith.graph import interpolation
from tensmith.graph.ir import Node, require

__all__ = ["interpolate", "roi_align", "subsample"]

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_REACH = {"nearest": 0, "linear": 1, "cubic": 2}


def _places(mode: str, old: int, new: int, scale: float) -> Array:
    """Where each new pixel lies among the old."""
    x = np.arange(new, dtype=float)
    centred, spread = (x + 0.5) / scale - 0.5, x * (old - 1) / max(new - 1, 1)
    ways = {
        "half_pixel": centred,
        "pytorch_half_pixel": centred * (new > 1),
        "align_corners": spread,
        "asymmetric": x / scale,
        "tf_crop_and_resize": spread + (new == 1) * (old - 1) / 2,
    }
    require(mode in ways, f"coordinate_transformation_mode must be one of {', '.join(ways)}")
    return ways[mode]


def _mixed(x: Node, axis: int, places: Array, reach: int) -> Node:
    g, last = recorder(), integer(x.shape[axis], "the extent") - 1
    pixels = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
    distances = np.abs(pixels - places).reshape(*pixels.shape, *(1,) * (x.rank - 1 - axis))
    distance = g.term(g.constant(distances.astype(x.dtype)))
    weights = 1 - distance if reach == 1 else interpolation.cubic_weight(-0.75, distance)
    taken = g.take_along(x, axis, g.constant(pixels.clip(0, last).astype(INT64)))
    sums = g.reduce("add", (g.term(taken) * weights).value, [axis])
    return g.reshape(sums, (*x.shape[:axis], *sums.shape[axis + 1 :]))


@operation
def interpolate(
    t: Tensor,
    scale_factor: Any = (1.0, 1.0, 1.0, 1.0),
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    """As ONNX's Resize, with a factor for each axis."""
    require(mode in _REACH, f"the mode must be one of {', '.join(_REACH)}")
    require(nearest_mode in _ROUNDINGS, f"nearest_mode must be one of {', '.join(_ROUNDINGS)}")
    g, (x,) = recorder(), widened(t, floats=mode != "nearest")
    scales = [real(scale, "a factor") for scale in scale_factor]
    fits = len(scales) == x.rank and all(0 < scale < 1 << 20 for scale in scales)
    require(fits, "each axis needs a positive factor")
    sides = shape_of(
        int(np.float32(n) * np.float32(f)) for n, f in zip(t.shape, scales, strict=True)
    )
    for axis in (n for n, scale in enumerate(scales) if scale != 1):
        places = _places(coordinate_transformation_mode, t.shape[axis], sides[axis], scales[axis])
        if mode == "nearest":
            pixels = _ROUNDINGS[nearest_mode](places.round(6)).clip(0, t.shape[axis] - 1)
            x = g.take_along(x, axis, g.constant(pixels.astype(INT64)))
        else:
            x = _mixed(x, axis, places, _REACH[mode])
    return narrowed(x, t)


@operation
def subsample(t: Tensor, strides: Any) -> Tensor:
    steps = integers(strides, "a stride", 1)
    require(len(steps) == read(t).rank, "each axis needs a stride")
    return shapes.slice(t, step=steps)


@operation
def roi_align(
    t: Tensor,
    rois: Tensor,
    batch_index: Any,
    output_size: Any,
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """The mean of each bin of each region, which is a row of `x1, y1, x2, y2`."""
    (x, boxes), images = widened(t, rois, floats=True), positions(batch_index)
    require(x.rank == 4, "the input must be a batch of images")
    require(images.rank == 1 and boxes.shape == (*images.shape, 4), "each region needs an image")
    bins = integers(output_size, "output_size", 1)
    require(len(bins) == 2, "output_size needs two entries")
    images, scale = shapes.within(images, 0, t.shape[0] - 1), real(spatial_scale, "spatial_scale")
    samples = integer(sampling_ratio, "sampling_ratio", -1)
    pooled = interpolation.roi_align(
        recorder(), x, images, boxes, scale, (bins[0], bins[1]), samples, False
    )
    return narrowed(pooled, t)
