"""The operators of object detectors."""

import math

import numpy as np

from tensmith.core.dtypes import INT64
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.indexing import picked
from tensmith.frontends.onnx.operators.shapes import unsqueeze
from tensmith.frontends.onnx.operators.table import choose, imports
from tensmith.graph import formulas, ops
from tensmith.graph.compaction import coordinates
from tensmith.graph.ir import Node


@imports("NonMaxSuppression")
def _suppress(
    g: Builder,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    least: Node | None = None,
    *,
    center_point_box: int,
) -> Node:
    """All candidates go through one suppression, in a group for each image and class."""
    batch, classes, count = scores.shape
    a, b = (g.term(g.slice(g.fitted(boxes, (batch, count, 4)), 2, n, 2)) for n in (0, 2))
    low, high = (
        (a - b / 2, a + b / 2) if center_point_box else (a.call("minimum", b), a.call("maximum", b))
    )
    is_candidate = g.term(scores) > (g.term(g.scalar(least)) if least else -math.inf)
    found = picked(g, is_candidate.value)
    found = g.take(found, [g.add(ops.Order(True, found.shape[0]), g.take(g.flat(scores), [found]))])
    found = g.take(
        found, [g.add(ops.Order(False, found.shape[0]), g.apply("quotient", found, count))]
    )
    image, label, box = coordinates(g, found, scores.shape)
    corners = g.take(g.concat([low.value, high.value], 2), [image, box])
    group = (g.term(image) * classes + g.term(label)).value
    stays = g.term(g.add(ops.Suppress(g.item(overlap) if overlap else 0.0), corners, group))
    # Its rank among those that stay in its group: the total so far, less that before the group.
    total, position = (
        g.term(g.add(ops.Scan("add", 0), stays.to(INT64).value)),
        g.term(g.iota(found.shape[0])),
    )
    is_first = g.term(group).differs(
        g.term(g.take(group, [(position - 1).call("maximum", 0).value]))
    )
    before = g.term(g.add(ops.Scan("maximum", 0), is_first.pick(total - stays.to(INT64), 0).value))
    kept = picked(g, (stays & (total - before <= g.term(g.number(most or 0, INT64)))).value)
    return g.concat([unsqueeze(g, g.take(x, [kept]), [1]) for x in (image, label, box)], 1)


@imports("RoiAlign")
def _roi_align(
    g: Builder,
    x: Node,
    regions: Node,
    images: Node,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Node:
    choose("mode", mode, {"avg": None})
    shift = choose(
        "mode", coordinate_transformation_mode, {"half_pixel": 0.5, "output_half_pixel": 0}
    )
    bins, regions = (
        (output_height, output_width),
        g.fitted(g.cast(regions, x.dtype), (images.shape[0], 4)),
    )
    chosen = g.checked(
        images,
        ((g.term(images) >= 0) & (g.term(images) < x.shape[0])).value,
        "a region's image is missing",
    )
    first, last = (g.term(g.slice(regions, 1, n, 2, -1)) * spatial_scale - shift for n in (1, 3))
    sides = (last - first if shift else (last - first).call("at_least", 1)) / g.term(
        g.constant(np.array(bins, x.dtype))
    )
    counts = (
        g.full(sides.value.shape, sampling_ratio, x.dtype)
        if sampling_ratio > 0
        else formulas.ceil(sides).value
    )
    sums = g.add(
        ops.RoiAlign(bins), g.move_axis(x, 1, -1), chosen, first.value, sides.value, counts
    )
    total = g.term(unsqueeze(g, g.reduce("multiply", counts, [1]), [2, 3]))
    return g.move_axis((g.term(sums) / total.call("maximum", 1)).value, -1, 1)
