"""TFLite's ways to resize an image, and which of them some nodes amount to."""

from collections.abc import Sequence

import numpy as np

from tensmith.core.dtypes import FLOAT32, INT64, Array
from tensmith.graph.ir import Node
from tensmith.targets.npu.activations import Settings, evaluate

NEAREST, BILINEAR = "RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"
WHOLE = 1 << 10  # a pixel, in the units of a bilinear weight

_MODES = (
    (NEAREST, False, False),
    (NEAREST, False, True),
    (BILINEAR, False, True),
    (BILINEAR, True, False),
)


def nearest_pixels(old: int, new: int, half_pixel_centers: bool) -> Array:
    places = (np.arange(new, dtype=FLOAT32) + 0.5 * half_pixel_centers) * (np.float32(old) / new)
    return np.asarray(np.minimum(places, old - 1), INT64)


def neighbours(old: int, new: int, align_corners: bool) -> tuple[Array, Array, Array]:
    """The two old pixels beside each new one, and the weight of the second."""
    spans = (old - 1, new - 1) if align_corners and new > 1 else (old, new)
    step = (WHOLE * spans[0] + spans[1] // 2) // spans[1]
    places = np.arange(new) * step + (0 if align_corners else step // 2 - WHOLE // 2)
    first = np.maximum(places // WHOLE, 0)
    return first, (-(-places // WHOLE)).clip(0, old - 1), places - first * WHOLE


def identify(source: Node, nodes: Sequence[Node]) -> tuple[str, Settings] | None:
    """The resize mode that the nodes compute, if TFLite's fixed point matches it in int8."""
    old, new = (tuple(map(int, x.shape)) for x in (source, nodes[-1]))
    if len(old) not in (3, 4) or len(old) != len(new) or old[:2] != new[:2]:
        return None
    image = np.random.default_rng(0).random(old, FLOAT32)
    wanted = evaluate(nodes, source, image)
    for kind, align_corners, half_pixel_centers in _MODES:
        x: Array = image
        for axis in range(2, len(old)):
            if kind == NEAREST:
                x = x.take(nearest_pixels(old[axis], new[axis], half_pixel_centers), axis)
                continue
            first, second, weights = neighbours(old[axis], new[axis], align_corners)
            share = (weights / WHOLE).reshape(-1, *(1,) * (len(old) - 1 - axis))
            x = x.take(first, axis, mode="clip") * (1 - share) + x.take(second, axis) * share
        if np.allclose(x, wanted, 0, 0 if kind == NEAREST else 1 / 255):
            return kind, {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    return None
