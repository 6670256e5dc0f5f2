"""Takes a reduction in two steps, where that is less work or gives every thread some.

sum(x[1000, 1000])   ->   sum(sum(x, axis=1))
max_pool_13x13(x)    ->   max_pool_13x1(max_pool_1x13(x))
"""

import math
from dataclasses import replace

from tensmith.core.symbolic import product, typical
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite

_LONG_ROW = 1 << 16  # elements, which are worth waking the threads for
_HUGE_ROW = 1 << 20  # which is worth storing for that
_FEW_ROWS = 4
_PARTS = range(64, 7, -1)  # how many a row may be cut into, the best first
_SHORTEST_PART = 256
_SMALL_WINDOW = 25  # taps


def split_reductions(graph: Graph) -> Graph:
    users = graph.users()

    def is_shared(x: Node) -> bool:
        """Whether the row's one step computes it for several readers. Two would store it."""
        chain = [x]
        for y in chain:
            if isinstance(y.op, ops.Elementwise | ops.Cast):
                if len(set(users[y])) > 1:
                    return True
                chain += set(y.operands)
        return False

    def rule(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if isinstance(node.op, ops.Reduce) and typical(node.type.size) <= _FEW_ROWS:
            if typical((x := node.operands[0]).type.size) < _HUGE_ROW and is_shared(x):
                return None
            result = _in_parts(builder, node.op, *operands)
            return result and builder.reshape(result, node.shape)
        return _axis_by_axis(builder, node.op, *operands) if isinstance(node.op, ops.Pool) else None

    return rewrite(graph, rule)


def _in_parts(builder: GraphBuilder, op: ops.Reduce, x: Node) -> Node | None:
    """A row is one task. The parts do not depend on the threads, so neither does the result."""
    if (length := typical(product(x.shape[axis] for axis in op.axes))) < _LONG_ROW:
        return None
    for number, axis in enumerate(op.axes):
        extent, outer = x.shape[axis], op.axes[: number + 1]
        length //= typical(extent)
        if length < _SHORTEST_PART:
            if not (parts := next((n for n in _PARTS if extent % n == 0), 0)):
                return None
            x = builder.reshape(x, (*x.shape[:axis], parts, extent // parts, *x.shape[axis + 1 :]))
            inner = [later + 1 for later in op.axes[number:]]
        elif typical(product(x.shape[axis] for axis in outer)) >= _PARTS[-1]:
            inner = list(op.axes[number + 1 :])
        else:
            continue
        return builder.reduce(op.function, builder.reduce(op.function, x, inner), outer)
    return None


def _axis_by_axis(builder: GraphBuilder, op: ops.Pool, x: Node) -> Node | None:
    window, count = op.window, len(op.window.size)
    separately = sum(n * math.prod(window.stride[:axis]) for axis, n in enumerate(window.size))
    overlaps = all(typical(n) > 1 for n in window.positions(x.shape))
    if not overlaps or window.taps <= max(_SMALL_WINDOW, 3 * separately):
        return None
    for axis in reversed(range(count)):
        settings = (window.size, window.stride, window.dilation)
        along = (tuple(x[n] if n == axis else 1 for n in range(count)) for x in settings)
        x = builder.add(replace(op, window=ops.Window(*along)), x)
    return x
