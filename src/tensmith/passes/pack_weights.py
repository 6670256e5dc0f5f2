"""Gives every product its weights in panels (see `graph/ops/packed.py`).

    x @ w   ->   packed_matmul(x, permute(reshape(pad(w))))

Packing is made of ordinary operators. Constant folding evaluates them for weights, and for any
other operand they become a kernel. But a matmul in float32 packs such an operand itself, a block at
a time (`library/live_matmul.py`).
"""

import numpy as np

from tensmith.core.constants import Data
from tensmith.core.dtypes import BYTES, FLOAT32, INT8, INT16, INT32, UINT8
from tensmith.core.machine import Machine
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import at_most, ceil_divide, product, typical
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.folding import are_same, transposed
from tensmith.graph.ir import Graph, Node, Op
from tensmith.graph.rewrite import rewrite

_MOST_EXACT_TAPS = 1 << 9  # products of bytes that a float32 can add up
_MOST_JOINED_TAPS = 49  # for their kernel is unrolled


def pack_weights(graph: Graph, machine: Machine) -> Graph:
    tied, packed, live = _tied_tables(graph), dict[Data, Node](), set[Node]()
    for node in graph.nodes:
        if isinstance(node.op, ops.Input) or not live.isdisjoint(node.operands):
            live.add(node)

    def pack_matrix(builder: GraphBuilder, b: Node, in_words: bool) -> Node:
        """A constant is packed once, whoever reads it."""
        data = _matrix(b)
        if data in packed:
            return packed[data]
        result = panels(
            builder, builder.add(ops.Words(b.rank - 2), b) if in_words else b, b.rank - 2
        )
        return packed.setdefault(data, result) if data and data in tied.values() else result

    def rule(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if isinstance(node.op, ops.Gather) and (weights := tied.get(node.operands[0])):
            matrix = pack_matrix(builder, builder.constant(weights), weights.dtype.itemsize < 4)
            return _look_up(builder, node.op, matrix, *operands)
        if not isinstance(node.op, ops.MatMul):
            return _pack_convolution(machine, builder, node, operands)
        (a, b), narrow = operands, None
        if a.shape[-2] == 1 and node.op.sums is None and _is_read_once(node):
            terms = builder.apply("multiply", builder.move_axis(a, -1, -2), b)
            return builder.reshape(builder.reduce("add", terms, [terms.rank - 2]), node.shape)
        is_plain = node.op.sums is None and node.dtype == FLOAT32 and not machine.is_scalar
        if is_plain and node.operands[1] in live and 0 not in (*a.shape, *b.shape):
            return None
        if node.op.sums is not None:
            narrow = _narrow(a, b, b.rank - 2)
            a = _fill_words(builder, a, a.rank - 1, 1, narrow)
        op = ops.PackedMatMul(b.shape[-1], narrow)
        return builder.add(op, a, pack_matrix(builder, b, narrow is not None))

    return rewrite(graph, rule)


def _is_read_once(node: Node) -> bool:
    """Packing a right operand that is not constant would then cost more than the product."""
    b = node.operands[1]
    return not isinstance(b.op, ops.Constant) and b.shape[:-2] == node.shape[:-2]


def _matrix(node: Node) -> Data | None:
    return node.op.data if isinstance(node.op, ops.Constant) and node.rank == 2 else None


def _tied_tables(graph: Graph) -> dict[Node, Data]:
    """Each table whose transpose a product has as its weights, as with tied embeddings."""
    products = (x for x in graph.nodes if isinstance(x.op, ops.MatMul))
    matrices = [
        data
        for x in products
        if (data := _matrix(x.operands[1])) and (x.dtype != data.dtype) == (data.dtype.itemsize < 4)
    ]
    return {
        x.operands[0]: matrix
        for x in graph.nodes
        if isinstance(x.op, ops.Gather) and len(x.operands) == 2
        if (table := _matrix(x.operands[0]))
        for matrix in matrices
        if matrix.shape == table.shape[::-1] and are_same(transposed(matrix), table)
    }


def _look_up(builder: GraphBuilder, op: Op, matrix: Node, table: Node, index: Node) -> Node:
    """Rows of a table, which are columns of a packed matrix."""
    count, depth, _ = matrix.shape
    columns = builder.reshape(builder.permute(matrix, (0, 2, 1)), (count * ops.PANEL, depth))
    rows = builder.add(op, builder.slice(columns, 0, 0, table.shape[0]), index)
    if rows.dtype == table.dtype:
        return rows
    steps, bits = 4 // table.dtype.itemsize, 8 * table.dtype.itemsize
    words = builder.reshape(rows, (*rows.shape, 1))
    parts = builder.apply(
        "shift_right", words, builder.constant(np.arange(0, 32, bits, dtype=INT32))
    )
    numbers = builder.add(
        ops.Bitcast(table.dtype), builder.cast(parts, INT8 if bits == 8 else INT16)
    )
    whole = builder.reshape(numbers, (*index.shape, depth * steps))
    return builder.slice(whole, index.rank, 0, table.shape[1])


def _pack_convolution(
    machine: Machine, builder: GraphBuilder, node: Node, operands: tuple[Node, ...]
) -> Node | None:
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


def fills_words(weights: Shape) -> bool:
    """With few channels for each output, words would be part empty. A large window repays that."""
    channels, terms = typical(weights[1]), typical(product(weights[1:]))
    return channels >= 4 or (channels > 1 and terms >= 64)


def _narrow(x: Node, weights: Node, axis: int) -> ops.Narrow:
    if x.dtype not in BYTES or not isinstance(weights.op, ops.Constant):
        return ops.Narrow(x.dtype, weights.dtype)
    rows = np.moveaxis(weights.op.data.read(), axis, 0)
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
