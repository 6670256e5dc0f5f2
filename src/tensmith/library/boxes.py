"""Non-maximum suppression, with a box in each lane, and RoIAlign, with a channel in each."""

from collections.abc import Iterator
from itertools import product

from tensmith.core.dtypes import INT32, INT64
from tensmith.core.symbolic import Size, ceil_divide, round_up
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.kernel.builder import KernelBuilder, Span
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage

_MOST_SAMPLES = 1 << 24  # along a side of a bin, up to which a float32 counts them


def emit_suppression(fused: FusedStage) -> None:
    """Each box that stays marks those that it suppresses, in whole vectors from its own on."""
    k, root = fused.k, fused.stage.root
    assert isinstance(root.op, ops.Suppress)
    (boxes, classes), (count,), lanes = root.operands, root.shape, k.machine.lanes
    room = round_up(count, lanes)
    *corners, labels, marks = (k.scratch(x, room) for x in (*[boxes.dtype] * 4, INT64, INT32))
    for n in k.loop(0, count):
        for number, buffer in enumerate(corners):
            k.store(buffer, n, fused.read(boxes, (n, number)))
        k.store(labels, n, fused.read(classes, (n,)))
        k.store(marks, n, k.immediate(0, INT32))
    for n in k.loop(count, room):
        for buffer in (*corners, labels, marks):
            k.store(buffer, n, k.immediate(0, buffer.dtype))

    def box(place: Size) -> list[Term]:
        return [maths.term(k, k.load(buffer, place)) for buffer in (*corners, labels, marks)]

    for n in k.loop(0, count):
        x1, y1, x2, y2, label, mark = box(n)
        stays, area = mark.equals(0).value, (x2 - x1) * (y2 - y1)
        fused.write((n,), stays)
        for _ in k.provided(stays):
            for vector in k.loop(n // lanes, ceil_divide(count, lanes)):
                place = vector * lanes + k.lane()
                u1, v1, u2, v2, other, old = box(place)
                width = (x2.call("at_most", u2) - x1.call("at_least", u1)).call("at_least", 0)
                height = (y2.call("at_most", v2) - y1.call("at_least", v1)).call("at_least", 0)
                shared = width * height
                overlap = shared / (area + (u2 - u1) * (v2 - v1) - shared)
                goes = (overlap > root.op.threshold) & other.equals(label)
                k.store(marks, place, goes.pick(1, old).value)


def emit_roi_align(fused: FusedStage) -> None:
    k, root = fused.k, fused.stage.root
    (x, images, *geometry), (regions, down, across, channels) = root.operands, root.shape
    region, row = k.tasks(regions, down)
    image = _clamped(k, maths.term(k, fused.read(images, (region,))), x.shape[0])
    vertical, horizontal = (
        [maths.term(k, fused.read(y, (region, axis))) for y in geometry] for axis in (0, 1)
    )
    sums, everything = k.scratch(x.dtype, channels), Span.whole(channels)
    for column in k.loop(0, across):
        for c in k.vectors(everything):
            k.store(sums, c, k.immediate(0, x.dtype))
        for rows in _samples(k, x.shape[1], row, *vertical):
            for columns in _samples(k, x.shape[2], column, *horizontal):
                taps = [(i, j, (a * b).value) for (i, a), (j, b) in product(rows, columns)]
                for c in k.vectors(everything):
                    total = k.load(sums, c)
                    for i, j, weight in taps:
                        total = k.apply("fma", fused.read(x, (image, i, j, c)), weight, total)
                    k.store(sums, c, total)
        for c in k.vectors(everything):
            fused.write((region, row, column, c), k.load(sums, c))


def _samples(
    k: KernelBuilder, extent: Size, number: Size, corner: Term, side: Term, count: Term
) -> Iterator[list[tuple[Size, Term]]]:
    """Loops over a bin's samples along one axis. Each reads two pixels, with these weights."""

    def real(size: Size) -> Term:
        return maths.term(k, k.from_index(size)).to(side.dtype)

    def sample_at(place: Term | float) -> Term:
        return (place - start) / (side / count)

    def counted(x: Term) -> Size:
        return _clamped(k, (x > 0).pick(x.call("at_most", _MOST_SAMPLES), 0), _MOST_SAMPLES + 1)

    # However large a region is, only the samples near the image are visited.
    start, end = corner + real(number) * side, real(extent)
    first = (side > 0).pick(sample_at(-2), 0)
    stop = (side > 0).pick((sample_at(end + 1) + 1).call("at_most", count), count)
    for sample in k.loop(counted(first), counted(stop)):
        place = start + (real(sample) + 0.5) * side / count
        for _ in k.provided(((place >= -1) & (place <= end)).value):
            inside = place.call("at_least", 0).call("at_most", end - 1)
            pixel = inside.to(INT64)
            share = inside - pixel.to(side.dtype)
            yield [(_clamped(k, pixel, extent), 1 - share), (_clamped(k, pixel + 1, extent), share)]


def _clamped(k: KernelBuilder, x: Term, extent: Size) -> Size:
    last = maths.term(k, k.from_index(extent - 1))
    return k.to_index(x.to(INT64).call("at_most", last).call("at_least", 0).value, extent, None)
