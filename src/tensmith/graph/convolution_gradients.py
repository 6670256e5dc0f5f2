"""The two gradients of a convolution, as convolutions and products."""

import itertools
from collections.abc import Sequence

from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Size, maximum, product
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.formulas import patches
from tensmith.graph.ir import Node
from tensmith.graph.transposed import transposed_convolution


def cut_to(g: GraphBuilder, x: Node, shape: Sequence[Size]) -> Node:
    for axis, extent in enumerate(shape[2:], 2):
        x = g.slice(x, axis, 0, extent)
    return x


def gradient_of_input(
    g: GraphBuilder,
    dy: Node,
    weights: Node,
    window: ops.Window,
    groups: int,
    padding: Sequence[int],
    shape: Shape,
) -> Node:
    """With a stride, each phase of the result is a convolution with just its own taps."""
    if any(gap > 1 < step for gap, step in zip(window.dilation, window.stride, strict=True)):
        return transposed_convolution(g, dy, weights, None, window, groups, padding, shape[2:])
    outputs, inputs, *taps = weights.shape
    split = g.reshape(weights, (groups, outputs // groups, inputs, *taps))
    turned = g.reshape(g.move_axis(split, 2, 1), (groups * inputs, outputs // groups, *taps))

    def phase(rests: Sequence[int]) -> Node:
        """Its pixels are `rest + step * n`, up to a whole number of steps."""
        part, counts = (
            turned,
            [-(-n // step) for n, step in zip(shape[2:], window.stride, strict=True)],
        )
        margins, sizes = [], []
        for n, (rest, step, gap) in enumerate(
            zip(rests, window.stride, window.dilation, strict=True)
        ):
            ahead, first = divmod(rest + padding[n], step)
            if not (own := range(first, window.size[n], step)):
                return g.full((*shape[:2], *counts), 0, dy.dtype)
            part = g.slice(part, 2 + n, own[-1], len(own), -step)
            margins.append(((len(own) - 1) * gap - ahead, counts[n] + ahead - dy.shape[2 + n]))
            sizes.append(len(own))
        source = g.pad(dy, [(max(low, 0), maximum(high, 0)) for low, high in margins])
        plain = ops.Window(tuple(sizes), (1,) * len(sizes), window.dilation)
        for n, (low, _) in enumerate(margins):
            source = g.slice(source, 2 + n, max(-low, 0), counts[n] + plain.reach[n] - 1)
        return g.add(ops.Conv(plain, groups), source, part)

    def woven(rests: tuple[int, ...]) -> Node:
        """The phases that begin so, interleaved along the later axes, and with channels last."""
        if len(rests) == len(window.stride):
            return g.move_axis(phase(rests), 1, -1)
        axis, parts = len(rests) + 1, [woven((*rests, n)) for n in range(window.stride[len(rests)])]
        before, after = parts[0].shape[: axis + 1], parts[0].shape[axis + 1 :]
        joined = g.concat([g.reshape(x, (*before, 1, *after)) for x in parts], axis + 1)
        return g.reshape(joined, (*before[:-1], before[-1] * len(parts), *after))

    return cut_to(g, g.move_axis(woven(()), -1, 1), shape)


def gradient_of_weights(
    g: GraphBuilder, x: Node, dy: Node, window: ops.Window, groups: int
) -> Node:
    """A product over all pixels, with the patches of `x`, which stay a view."""
    channels, (batch, outputs, *pixels), count = x.shape[1], dy.shape, x.rank - 2
    if outputs == channels == groups > 1:
        return _tap_by_tap(g, x, dy, window)
    inputs, rows, under = channels // groups, product((batch, *pixels)), patches(g, x, window)
    for axis, extent in enumerate(pixels, 2 + count):
        under = g.slice(under, axis, 0, extent)
    split = g.reshape(under, (batch, groups, inputs, *under.shape[2:]))
    under = g.permute(split, (1, 0, *range(3 + count, split.rank), *range(3, 3 + count), 2))
    left = g.permute(
        g.reshape(g.move_axis(dy, 1, -1), (rows, groups, outputs // groups)), (1, 2, 0)
    )
    sums = g.add(ops.MatMul(), left, g.reshape(under, (groups, rows, window.taps * inputs)))
    return g.move_axis(g.reshape(sums, (outputs, *window.size, inputs)), -1, 1)


def _tap_by_tap(g: GraphBuilder, x: Node, dy: Node, window: ops.Window) -> Node:
    """For groups of one channel, whose products would fill no vector."""
    sums = []
    for tap in itertools.product(*map(range, window.size)):
        under = x
        for n, start in enumerate(window.locate((0,) * len(tap), tap)):
            under = g.slice(under, 2 + n, start, dy.shape[2 + n], window.stride[n])
        total = g.reduce("add", g.apply("multiply", under, dy), (0, *range(2, dy.rank)))
        sums.append(g.reshape(total, (dy.shape[1], 1)))
    return g.reshape(g.concat(sums, 1), (dy.shape[1], 1, *window.size))
