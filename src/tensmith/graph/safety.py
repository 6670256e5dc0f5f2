"""Derives the run-time bounds checks that dynamic sizes need.

Type rules refuse only what is wrong at every size. With dynamic sizes, the rest is checked when a
call starts, or as soon as it has computed a size.
"""

from collections.abc import Iterator

from tensmith.core.symbolic import Condition, Size, at_most, maximum, minimum, product, total
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node
from tensmith.graph.ops.control import with_inner_nodes

NOT_TRACED = "was not traced for tensors of these sizes"
_INT32_LIMIT = 1 << 31


def safety_conditions(graph: Graph) -> list[Condition]:
    found: dict[Size, Condition] = {}
    is_dynamic = graph.dimensions or any(isinstance(x.op, ops.BindSize) for x in graph.nodes)
    for node in with_inner_nodes(graph.nodes) if is_dynamic else ():
        for slack in _slacks(node):
            if slack not in found and not at_most(0, slack):
                where = node.origins[0] if node.origins else "the model"
                found[slack] = Condition(slack, f"{where} {NOT_TRACED}")
    return list(found.values())


def _slacks(node: Node) -> Iterator[Size]:
    yield from node.shape
    op = node.op
    if not node.operands:
        return
    x = node.operands[0]
    match op:
        case ops.Reshape():
            yield minimum(x.type.size - node.type.size, node.type.size - x.type.size)
        case ops.Slice(axis, start, length, step):
            for end in (start, start + (length - 1) * step):
                yield maximum(minimum(end, x.shape[axis] - 1 - end), -length)
        case ops.Strided(shape, strides, start):
            last = start + total((n - 1) * step for n, step in zip(shape, strides, strict=True))
            yield maximum(x.type.size - 1 - last, -node.type.size)
        case ops.Pad(margins):
            yield from (margin for pair in margins for margin in pair)
        case ops.Conv() | ops.Pool():
            yield from (extent - 1 for extent in node.shape[2:])
        case ops.Gather() | ops.Scatter():
            indexed = len(node.operands) - 1 - isinstance(op, ops.Scatter)
            picked = node if isinstance(op, ops.Gather) else node.operands[1]
            yield from (maximum(extent - 1, -picked.type.size) for extent in x.shape[:indexed])
        case ops.Order(_, count):
            yield x.shape[-1] - count
        case ops.Fourier(_, length):
            yield length - 1
        case ops.Launch():
            yield from (*op.grid, _INT32_LIMIT - 1 - product(op.grid))
            for number in (n for n in op.numbers if not isinstance(n, int)):
                yield from (_INT32_LIMIT + number, _INT32_LIMIT - 1 - number)
        case ops.RoiAlign():
            yield from (maximum(extent - 1, -node.type.size) for extent in x.shape[:3])
        case ops.Attention():
            yield node.operands[1].shape[-2] - 1
