"""The operators of object detectors."""

import math

from tensmith.core.dtypes import INT64
from tensmith.frontends.onnx.builder import Builder
from tensmith.frontends.onnx.operators.indexing import picked
from tensmith.frontends.onnx.operators.shapes import unsqueeze
from tensmith.frontends.onnx.operators.table import choose, imports
from tensmith.graph import ops
from tensmith.graph.compaction import coordinates
from tensmith.graph.interpolation import roi_align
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
    modes = {"half_pixel": True, "output_half_pixel": False}
    is_aligned = choose("mode", coordinate_transformation_mode, modes)
    boxes = g.fitted(g.cast(regions, x.dtype), (images.shape[0], 4))
    exists = (g.term(images) >= 0) & (g.term(images) < x.shape[0])
    chosen = g.checked(images, exists.value, "a region's image is missing")
    bins = output_height, output_width
    return roi_align(g, x, chosen, boxes, spatial_scale, bins, sampling_ratio, is_aligned)
