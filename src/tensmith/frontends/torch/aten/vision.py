"""torchvision's operators. They are known by name, for only a user imports that package."""

from typing import Any

import numpy as np

from tensmith.core.dtypes import INT64
from tensmith.core.symbolic import Size
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.masks import index_by_mask
from tensmith.frontends.torch.aten.table import RULES_BY_NAME, Builder, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.frontends.torch.untraceable import MOST_SHIFTED
from tensmith.graph import ops
from tensmith.graph.formulas import per_channel
from tensmith.graph.interpolation import roi_align, sample
from tensmith.graph.ir import Node


def _nms(g: Builder, boxes: Node, scores: Node, limit: float, classes: Node | None = None) -> Node:
    if boxes.dtype != scores.dtype:
        raise Unsupported("the boxes and the scores must have one type")
    count = scores.shape[0]
    order = g.add(ops.Order(True, count), scores)
    classes = g.full([count], 0, INT64) if classes is None else g.take(classes, [order])
    # Eager compares in float64. To round the threshold down gives the same answers.
    near = boxes.dtype.type(limit)
    threshold = float(
        np.nextafter(near, -np.inf, dtype=boxes.dtype) if float(near) > limit else near
    )
    return index_by_mask(
        g, order, 0, g.add(ops.Suppress(threshold), g.take(boxes, [order]), classes)
    )


@imports("tensmith::batched_nms")
def _batched_nms(g: Builder, boxes: Node, scores: Node, classes: Node, limit: float) -> Node:
    """Eager moves a few boxes apart by class, which rounds them, and takes many class by class."""
    are_few = g.t(boxes.type.size, INT64) <= MOST_SHIFTED
    spacing = g.term(g.reduce("maximum", boxes, [0, 1])) + 1
    shifts = g.t(g.reshape(classes, (*classes.shape, 1)), boxes.dtype) * spacing
    boxes = are_few.pick(g.term(boxes) + shifts, g.term(boxes)).value
    return _nms(g, boxes, scores, limit, are_few.pick(0, g.t(classes, INT64)).value)


def _roi_align(g: Builder, x: Node, regions: Node, scale: float, *settings: Any) -> Node:
    *bins, samples, is_aligned = settings
    if not all(isinstance(n, int) for n in (*bins, samples)):
        raise Unsupported("the number of bins and of samples must be static")
    images = g.t(g.reshape(g.slice(regions, 1, 0, 1), regions.shape[:1]))
    exists = (images > -1) & (images < g.t(x.shape[0]))
    chosen = g.checked(exists.pick(images, 0).value, exists.value, "a region's image is missing")
    boxes, chosen = g.operand(g.slice(regions, 1, 1, 4)), g.cast(chosen, INT64)
    return roi_align(g, x, chosen, boxes, scale, (bins[0], bins[1]), samples, is_aligned)


def _deform_conv(
    g: Builder, x: Node, weights: Node, offsets: Node, mask: Node, bias: Node, *settings: Any
) -> Node:
    """Samples a row of `[groups, taps, channels]` for each pixel, which a GEMM then takes."""
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, has_mask = settings[6:]
    (batch, channels, *sides), (outputs, inputs, *size) = x.shape, weights.shape
    taps, pixels = size[0] * size[1], g.shape[2:]
    reach = zip(sides, padding, dilation, size, stride, strict=True)
    expected = [
        (n + 2 * margin - gap * (k - 1) - 1) // step + 1 for n, margin, gap, k, step in reach
    ]
    _insist_on_shape(g, offsets, "offsets", batch, offset_groups * taps * 2, *expected)
    _insist_on_shape(g, bias, "bias", outputs)
    if channels != inputs * groups or channels % offset_groups or outputs % groups:
        raise Unsupported("the groups do not divide the channels")

    def by_tap(y: Node, count: int, number: int) -> Term:
        """As `[N, *pixels, *size, offset groups]`."""
        split = g.reshape(y, (batch, offset_groups, *size, count, *pixels))
        ordered = g.permute(g.slice(split, 4, number, 1), (0, 5, 6, 2, 3, 1, 4))
        return g.t(g.reshape(ordered, ordered.shape[:-1]))

    places = []
    for axis in range(2):
        pixel, tap = g.term(g.iota(pixels[axis], 4 - axis)), g.term(g.iota(size[axis], 2 - axis))
        plain = pixel * stride[axis] - padding[axis] + tap * dilation[axis]
        place = plain.to(g.dtype) + by_tap(offsets, 2, axis)
        places.append(place.call("at_least", -2).call("at_most", g.t(sides[axis])))  # or infinite
    if has_mask:
        _insist_on_shape(g, mask, "mask", batch, offset_groups * taps, *expected)
    split = g.reshape(x, (batch, offset_groups, channels // offset_groups, *sides))
    chosen = [g.iota(batch, 5), g.iota(offset_groups)]
    gain = by_tap(mask, 1, 0) if has_mask else None
    columns = sample(g, g.move_axis(split, 2, -1), chosen, places, gain=gain)

    count = batch * pixels[0] * pixels[1]
    rows = g.permute(g.reshape(columns, (count, taps, groups, inputs)), (2, 0, 1, 3))
    matrices = g.permute(
        g.reshape(weights, (groups, outputs // groups, inputs, taps)), (0, 3, 2, 1)
    )
    products = g.add(
        ops.MatMul(),
        g.reshape(rows, (groups, count, taps * inputs)),
        g.reshape(matrices, (groups, taps * inputs, outputs // groups)),
    )
    result = g.reshape(g.permute(products, (1, 0, 2)), (batch, *pixels, outputs))
    return g.apply("add", g.move_axis(result, -1, 1), per_channel(g, bias, 4))


def _insist_on_shape(g: Builder, x: Node, name: str, *shape: Size) -> None:
    """torchvision checks this only when it runs."""
    reason = f"the shape of the {name} must be {list(shape)}"
    if x.rank != len(shape):
        raise Unsupported(reason)
    for gap in (own - wanted for own, wanted in zip(x.shape, shape, strict=True) if own != wanted):
        if isinstance(gap, int):
            raise Unsupported(reason)
        g.insist(g.t(gap, INT64).equals(0).value, reason)


RULES_BY_NAME |= {
    "torchvision.nms.default": _nms,
    "torchvision.roi_align.default": _roi_align,
    "torchvision.deform_conv2d.default": _deform_conv,
}
