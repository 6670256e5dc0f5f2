"""Gives every product its weights in panels (see `graph/ops/packed.py`).

    x @ w   ->   packed_matmul(x, permute(reshape(pad(w))))

Packing is made of ordinary operators. Constant folding evaluates them for weights, and for any
other operand they become a kernel.
"""

from functools import partial

import numpy as np

from tensmith.core.dtypes import BYTES, FLOAT32, INT16, UINT8
from tensmith.core.machine import Machine
from tensmith.core.symbolic import at_most, ceil_divide
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node, Op
from tensmith.graph.rewrite import rewrite

_MOST_EXACT_TAPS = 1 << 9  # products of bytes that a float32 can add up
_MOST_JOINED_TAPS = 49  # for their kernel is unrolled


def pack_weights(graph: Graph, machine: Machine) -> Graph:
    return rewrite(graph, partial(_pack, machine))


def _pack(
    machine: Machine, builder: GraphBuilder, node: Node, operands: tuple[Node, ...]
) -> Node | None:
    if isinstance(node.op, ops.MatMul):
        a, b = operands
        narrow = None
        if node.op.sums is not None:
            narrow, b = _narrow(a, b, b.rank - 2), builder.add(ops.Words(b.rank - 2), b)
            a = _fill_words(builder, a, a.rank - 1, 1, narrow)
        return builder.add(ops.PackedMatMul(b.shape[-1], narrow), a, panels(builder, b, b.rank - 2))
    if not isinstance(node.op, ops.Conv):
        return None
    x, weights = operands
    window, groups, narrow = node.op.window, node.op.groups, None
    columns = weights.shape[0] // groups
    assert isinstance(columns, int)
    is_integer = node.op.sums is not None and x.dtype in BYTES
    if is_depthwise(node.op, weights) and not (is_integer and window.taps > _MOST_EXACT_TAPS):
        taps = builder.move_axis(builder.reshape(weights, (groups, *window.size)), 0, -1)
        # Bytes of neighbouring rows fill a word. Without a dot product, floats are faster.
        has_rows = len(window.size) == 2 and window.size[0] > 1 and window.taps <= _MOST_JOINED_TAPS
        if is_integer and has_rows and machine.has_dot(x.dtype):
            narrow, taps = ops.Narrow(x.dtype, weights.dtype), builder.add(ops.Words(0), taps)
        elif node.op.sums is not None:
            taps = builder.cast(taps, FLOAT32)
        sums = builder.add(ops.DepthwiseConv(window, groups, narrow), x, panels(builder, taps, 0))
        return builder.cast(sums, node.dtype)
    if node.op.sums is not None:
        narrow, weights = _narrow(x, weights, 1), builder.add(ops.Words(1), weights)
        x = _fill_words(builder, x, 1, groups, narrow)
    grouped = builder.reshape(weights, (groups, columns, *weights.shape[1:]))
    taps = builder.permute(grouped, (0, *range(3, grouped.rank), 2, 1))
    op = ops.PackedConv(window, groups, columns, narrow)
    return builder.add(op, x, panels(builder, taps, 1))


def is_depthwise(op: Op, weights: Node) -> bool:
    return isinstance(op, ops.Conv) and op.groups > 1 and weights.shape[:2] == (op.groups, 1)


def _narrow(x: Node, weights: Node, axis: int) -> ops.Narrow:
    if x.dtype not in BYTES or not isinstance(weights.op, ops.Constant):
        return ops.Narrow(x.dtype, weights.dtype)
    rows = np.moveaxis(weights.op.array, axis, 0)
    even, odd = rows[: len(rows) - 1 : 2].astype(INT16), rows[1::2]
    if x.dtype == UINT8:
        fits = np.abs(even + odd).max(initial=0) <= 128  # times 255
    else:
        fits = (even + odd).min(initial=0) > -256  # times -128
    return ops.Narrow(x.dtype, weights.dtype, bool(fits))


def _fill_words(builder: GraphBuilder, x: Node, axis: int, groups: int, narrow: ops.Narrow) -> Node:
    """`x` with a whole number of words in each group along an axis.

    An image's few channels lie apart in memory, so they are joined too.
    """
    depth, is_read_in_words = x.shape[axis] // groups, x.dtype != FLOAT32
    is_few = is_read_in_words and axis != x.rank - 1 and at_most(x.shape[axis], narrow.steps)
    if depth % narrow.steps == 0 and not is_few:
        return x
    if is_read_in_words and isinstance(x.op, ops.Pad) and x.op.margins[axis] == (0, 0):
        inner, fill = x.operands
        builder.follow(x.after)
        word = builder.add(ops.Words(0), builder.broadcast(fill, [narrow.steps]))
        return builder.add(
            x.op, _fill_words(builder, inner, axis, groups, narrow), builder.reshape(word, ())
        )
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    split = builder.reshape(x, (*before, groups, depth, *after)) if groups > 1 else x
    if is_read_in_words:
        whole = builder.add(ops.Words(axis + (groups > 1)), split)
    else:
        whole = builder.pad(split, [(0, -depth % narrow.steps), *[(0, 0)] * len(after)])
    return builder.reshape(whole, (*before, groups * whole.shape[axis + (groups > 1)], *after))


def panels(builder: GraphBuilder, x: Node, axis: int) -> Node:
    """Cuts the last axis into panels, and counts them along a new axis at `axis`."""
    count = ceil_divide(x.shape[-1], ops.PANEL)
    whole = builder.pad(x, [(0, count * ops.PANEL - x.shape[-1])])
    return builder.move_axis(builder.reshape(whole, (*x.shape[:-1], count, ops.PANEL)), -2, axis)
