"""Operators that give shapes, make tensors of them, and move elements without an index."""

import itertools
from collections.abc import Sequence
from typing import Any

from tensmith.core.dtypes import FLOAT32, FLOAT64, INT64
from tensmith.core.symbolic import Size, at_most, ceil_divide, maximum, minimum, product, total
from tensmith.frontends.onnx.builder import Builder, Ints
from tensmith.frontends.onnx.operators.table import axis_in, choose, imports
from tensmith.frontends.onnx.reading import Unsupported, dtype_of
from tensmith.graph import formulas
from tensmith.graph.ir import Node

_ENDLESS = 2**31 - 1  # What exporters write for "to the end" is at least this.


@imports("Shape", is_exact=True)
def _shape(g: Builder, x: Node, start: int = 0, end: int | None = None) -> Node:
    return g.tensor(x.shape[start:end])


@imports("Size", is_exact=True)
def _size(g: Builder, x: Node) -> Node:
    return g.literal(x.type.size, INT64)


@imports("ConstantOfShape", is_exact=True)
def _filled(g: Builder, shape: Node, value: Node | None = None) -> Node:
    return g.broadcast(g.scalar(value) if value else g.literal(0, FLOAT32), g.sizes(shape))


@imports("EyeLike", is_exact=True)
def _eye(g: Builder, x: Node, k: int, dtype: int | None = None) -> Node:
    rows, columns = x.shape
    ones = (g.term(g.iota(rows, 1)) + k).equals(g.term(g.iota(columns))).value
    return g.cast(g.cast(ones, FLOAT32), x.dtype if dtype is None else dtype_of(dtype))


@imports("Range")
def _range(g: Builder, start: Node, limit: Node, delta: Node, stash_type: int = 1) -> Any:
    first, stop, step = (g.term(g.scalar(x)) for x in (start, limit, delta))
    whole = [_whole(g, x) for x in (start, limit, delta)]
    if None not in whole and isinstance(whole[2], int) and whole[2]:
        count = ceil_divide((whole[1] - whole[0]) * (1 if whole[2] > 0 else -1), abs(whole[2]))
    else:
        span = (stop - first).to(FLOAT64) / step.to(FLOAT64)
        count = g.size(formulas.ceil(span).call("fmax", 0).call("fmin", 2.0**62).to(INT64).value)
    return (first + g.term(g.iota(maximum(count, 0))).to(start.dtype) * step).value


def _whole(g: Builder, x: Node) -> Any:
    """Its value as a size, if that is known."""
    if x not in g.known or not g.is_settled(g.known[x]):
        return None
    value = g.known[x].item()
    return value if not isinstance(value, float) else int(value) if value.is_integer() else None


@imports("Reshape")
def _reshape(g: Builder, x: Node, shape: Node, allowzero: int = 0) -> Node:
    sizes = g.sizes(shape)
    for axis, n in enumerate(sizes):
        if n == 0 and not allowzero:
            sizes[axis] = x.shape[axis]
        elif not isinstance(n, int):
            g.assume(n)
            if not allowzero and x.shape[axis : axis + 1] != (n,):  # A 0 would mean the old extent.
                g.assume(maximum(n - 1, -x.shape[axis]) if axis < x.rank else n - 1)
    if -1 in sizes:
        rest = [n for n in sizes if n != -1]
        old = list(x.shape)
        for n in list(rest):  # Equal factors cancel, where a division would not.
            if n in old:
                old.remove(n)
                rest.remove(n)
        g.assume(product(rest) - 1, "a size of -1 beside one of 0 is ambiguous")
        sizes[sizes.index(-1)] = product(old) // product(rest)
    g.equated(x.type.size, product(sizes))
    return g.reshape(x, sizes)


@imports("Flatten")
def _flatten(g: Builder, x: Node, axis: int) -> Node:
    axis = axis if axis == x.rank else axis_in(x.rank, axis)
    return g.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@imports("Squeeze")
def squeeze(g: Builder, x: Node, axes: Ints | None = None) -> Node:
    listed = [axis_in(x.rank, axis) for axis in ([] if axes is None else g.ints(axes))]
    listed = listed or [
        a for a, n in enumerate(x.shape) if g.is_at_most(n, 1) and g.is_at_most(1, n)
    ]
    x = g.fitted(x, [1 if axis in listed else n for axis, n in enumerate(x.shape)])
    return g.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in listed])


@imports("Unsqueeze")
def unsqueeze(g: Builder, x: Node, axes: Ints) -> Node:
    listed, old = g.ints(axes), iter(x.shape)
    rank = x.rank + len(listed)
    if len(new := {axis_in(rank, axis) for axis in listed}) < len(listed):
        raise Unsupported("it names an axis twice")
    return g.reshape(x, [1 if axis in new else next(old) for axis in range(rank)])


@imports("Transpose")
def _transpose(g: Builder, x: Node, perm: Sequence[int] | None = None) -> Node:
    return g.permute(x, range(x.rank)[::-1] if perm is None else perm)


@imports("Expand")
def _expand(g: Builder, x: Node, shape: Node) -> Node:
    return g.broadcast(x, g.broadcast_shape([x.shape, g.sizes(shape)]))


@imports("Tile")
def _tile(g: Builder, x: Node, repeats: Node) -> Node:
    pairs = list(zip(g.sizes(repeats), x.shape, strict=True))
    spread = g.reshape(x, [n for _, extent in pairs for n in (1, extent)])
    return g.reshape(g.broadcast(spread, [*itertools.chain(*pairs)]), [a * b for a, b in pairs])


@imports("Concat")
def concat(g: Builder, *parts: Node, axis: int) -> Node:
    """Exporters join an empty list of any shape."""
    full = [x for x in parts if x.shape != (0,)] or parts
    axis = axis_in(full[0].rank, axis)
    return g.concat([x for x in full if x.shape[axis] != 0] or full, axis)


def cut(g: Builder, x: Node, axis: int, lengths: Sequence[Size]) -> list[Node]:
    g.equated(total(lengths), x.shape[axis])
    starts = itertools.accumulate(lengths, initial=0)
    return [g.slice(x, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


@imports("Split")
def _split(
    g: Builder, x: Node, split: Ints | None = None, *, axis: int, num_outputs: int | None = None
) -> tuple[Node, ...]:
    axis, count = axis_in(x.rank, axis), len(g.wanted)
    if split is not None and (lengths := g.sizes(split)):
        return tuple(cut(g, x, axis, lengths))
    if num_outputs not in (None, count):
        raise Unsupported(f"it has {count} results, and not {num_outputs}")
    extent = x.shape[axis]
    each = ceil_divide(extent, count) if num_outputs else extent // count
    last = extent - each * (count - 1) if num_outputs else each
    return tuple(cut(g, x, axis, [*[each] * (count - 1), last]))


@imports("Slice")
def _slice(
    g: Builder,
    x: Node,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Node:
    firsts, stops = g.sizes(starts), g.sizes(ends)
    listed = range(len(firsts)) if axes is None else g.ints(axes)
    strides = [1] * len(firsts) if steps is None else g.ints(steps)
    for axis, first, stop, step in zip(listed, firsts, stops, strides, strict=True):
        extent = x.shape[axis := axis_in(x.rank, axis)]
        if step > 0:
            first, stop = (_place(g, n, extent, 0, extent) for n in (first, stop))
        else:
            first, stop = (
                _place(g, n, extent, low, extent - 1) for n, low in ((first, 0), (stop, -1))
            )
        length = maximum(ceil_divide(stop - first if step > 0 else first - stop, abs(step)), 0)
        length = 0 if at_most(extent, first) or at_most(first, -1) else length
        x = g.slice(x, axis, 0 if length == 0 else first, length, 1 if length in (0, 1) else step)
    return x


def _place(g: Builder, n: Size, extent: Size, low: Size, high: Size) -> Size:
    if isinstance(n, int) and abs(n) >= _ENDLESS and not isinstance(extent, int):
        return high if n > 0 else minimum(low, high)
    return minimum(n if g.is_at_most(0, n) else maximum(n + extent, low), high)


@imports("Pad")
def _pad(
    g: Builder,
    x: Node,
    pads: Ints,
    value: Node | float | None = None,
    axes: Ints | None = None,
    *,
    mode: str,
) -> Node:
    amounts = g.sizes(pads)
    listed = [axis_in(x.rank, axis) for axis in (range(x.rank) if axes is None else g.ints(axes))]
    margins: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, *pair in zip(listed, amounts[: len(listed)], amounts[len(listed) :], strict=True):
        margins[axis] = pair[0], pair[1]
    shape = [low + n + high for n, (low, high) in zip(x.shape, margins, strict=True)]
    if mode != "constant":
        for axis, (low, high) in enumerate(margins):
            x = _pad_from_inside(g, x, axis, low, high, mode)
        return x
    x = g.pad(
        x, [(maximum(a, 0), maximum(b, 0)) for a, b in margins], g.number(value or 0, x.dtype)
    )
    for axis, (low, _) in enumerate(margins):
        x = g.slice(x, axis, maximum(-low, 0), shape[axis])
    return x


def _pad_from_inside(g: Builder, x: Node, axis: int, low: Size, high: Size, mode: str) -> Node:
    cuts = maximum(-low, 0), maximum(-high, 0)  # A negative margin crops first.
    x, low, high = (
        g.slice(x, axis, cuts[0], x.shape[axis] - total(cuts)),
        low + cuts[0],
        high + cuts[1],
    )
    extent = x.shape[axis]

    def margin(start: Size, count: Size) -> Node:
        place = g.term(g.iota(count)) + start
        period = g.term(g.literal(maximum(extent if mode == "wrap" else 2 * extent - 2, 1), INT64))
        wrapped = formulas.modulo(place, period)
        ways = {
            "edge": place.call("maximum", 0).call("minimum", extent - 1),
            "wrap": wrapped,
            "reflect": wrapped.call("minimum", period - wrapped),
        }
        return g.take_along(x, axis, choose("mode", mode, ways).value)

    before, after = (
        [margin(start, n)] if n != 0 else [] for start, n in ((-low, low), (extent, high))
    )
    return g.concat([*before, x, *after], axis)


@imports("DepthToSpace")
def _depth_to_space(g: Builder, x: Node, blocksize: int, mode: str = "DCR") -> Node:
    (batch, channels, height, width), b = x.shape, blocksize
    depth = channels // (b * b)
    g.equated(channels, depth * b * b)
    ways = {"DCR": ((b, b, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, b, b), (0, 1, 4, 2, 5, 3))}
    digits, order = choose("mode", mode, ways)
    moved = g.permute(g.reshape(x, (batch, *digits, height, width)), order)
    return g.reshape(moved, (batch, depth, height * b, width * b))


@imports("SpaceToDepth")
def _space_to_depth(g: Builder, x: Node, blocksize: int, mode: str = "DCR") -> Node:
    (batch, channels, height, width), b = x.shape, blocksize
    g.equated(height * width, height // b * (width // b) * b * b)
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    moved = g.permute(g.reshape(x, (batch, channels, height // b, b, width // b, b)), order)
    return g.reshape(moved, (batch, channels * b * b, height // b, width // b))


@imports("Trilu")
def _triangle(g: Builder, x: Node, k: Node | None = None, *, upper: int) -> Any:
    height = g.term(g.iota(x.shape[-1])) - g.term(g.iota(x.shape[-2], 1))
    offset = g.term(g.number(k or 0, INT64))
    return (height >= offset if upper else height <= offset).pick(g.term(x), 0).value
