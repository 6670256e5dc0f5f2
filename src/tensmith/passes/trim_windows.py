"""Drops the taps of a window that lie in the padding wherever the window is.

pool_1280x1280(pad(x[7, 7]))   ->   pool_7x7(x)
conv_3x3(pad(x[14, 14], 36), w, dilation=36)   ->   conv_1x1(x, w[1, 1])
"""

import math
from dataclasses import replace

from tensmith.core.constants import is_finite
from tensmith.core.functions import identity
from tensmith.core.symbolic import bounds, maximum
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite

_SMALL = 25  # elements under a window that keeps its usual shape, for which NPUs have hardware


def trim_windows(graph: Graph) -> Graph:
    return rewrite(graph, _trim)


def _trim(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
    if not isinstance(op := node.op, ops.Conv | ops.Pool):
        return None
    (padded, *weights), window = operands, op.window
    if not isinstance(padded.op, ops.Pad) or math.prod(window.reach) <= _SMALL:
        return None
    (x, fill), margins = padded.operands, list(padded.op.margins)
    neutral = identity(op.function if isinstance(op, ops.Pool) else "add", x.dtype)
    kept = []
    for axis, (taps, step, gap) in enumerate(
        zip(window.size, window.stride, window.dilation, strict=True), 2
    ):
        low = margins[axis][0]
        first = -(bounds((node.shape[axis] - 1) * step - low)[1] // gap)
        first = min(max(first, 0), taps - 1)
        last = max(first, bounds(low + x.shape[axis] - 1)[1] // gap)
        kept.append(range(first, min(last + 1, taps)))
    trimmed = replace(window, size=tuple(map(len, kept)))
    is_neutral = isinstance(fill.op, ops.Literal) and fill.op.value == neutral
    if not (is_neutral and 2 * trimmed.taps <= window.taps and all(map(_is_finite, weights))):
        return None

    cuts = []
    for n, (axis, own) in enumerate(enumerate(kept, 2)):
        low = margins[axis][0] - own.start * window.dilation[n]
        extent = (node.shape[axis] - 1) * window.stride[n] + trimmed.reach[n]
        margins[axis] = maximum(low, 0), maximum(extent - low - x.shape[axis], 0)
        cuts.append((axis, maximum(-low, 0), extent))
        weights = [builder.slice(w, axis, own.start, len(own)) for w in weights]
    builder.follow(padded.after)
    x = builder.pad(x, margins, neutral)
    for cut in cuts:
        x = builder.slice(x, *cut)
    return builder.add(replace(op, window=trimmed), x, *weights)


def _is_finite(weights: Node) -> bool:
    """Any other weight makes NaN of the zeros under it."""
    while isinstance(weights.op, ops.Cast):
        (weights,) = weights.operands
    return isinstance(weights.op, ops.Constant) and is_finite(weights.op.data)
