"""Hands GEMMs, convolutions, attention and scatters to PyTorch, each in its operator's dtype.

conv(pad(x), w)       ->   padded_conv(x, w)
half(x @ w + bias)    ->   product(half(x), half(w), half(bias))
"""

from collections.abc import Sequence
from functools import partial

from tensmith.core.dtypes import BOOL, FLOAT32, FLOATS, NARROW_FLOATS, UINT8, DType
from tensmith.core.symbolic import product
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.ops.control import with_inner_nodes
from tensmith.graph.rewrite import everywhere, rewrite
from tensmith.passes.bound_attention import is_causal_bias
from tensmith.targets.gpu.calls import FusedAttention, PaddedConv, Product


def choose_calls(graph: Graph) -> Graph:
    # The importer ends an operator on narrow floats with a cast that has the operator's origin.
    narrow = {
        id(node.origins[-1]): node.dtype
        for node in with_inner_nodes(graph.nodes)
        if isinstance(node.op, ops.Cast) and node.dtype in NARROW_FLOATS and node.origins
    }
    return everywhere(partial(_choose, narrow), graph)


def _choose(narrow: dict[int, DType], graph: Graph) -> Graph:
    users, ordered = graph.users(), graph.ordered_nodes()

    def type_of(node: Node) -> DType:
        # A product that is still to be scaled might overflow where the operator's result does not.
        is_scaled = any(user.op == ops.Elementwise("multiply") for user in users[node])
        is_wide = node.dtype != FLOAT32 or is_scaled
        return node.dtype if is_wide else narrow.get(id(node.origins[0]), FLOAT32)

    def takes_bias(node: Node, bias: Node) -> bool:
        return (
            isinstance(node.op, ops.MatMul)
            and node.dtype in FLOATS
            and node.operands[1].rank == 2
            and bias.shape == node.shape[-1:]
            and len(users[node]) == 1
            and node not in graph.outputs
            and ordered.isdisjoint((node, *users[node]))
        )

    biased = {x.operands[0] for x in graph.nodes if x.op == _ADD and takes_bias(*x.operands)}
    matrices: dict[Node, tuple[Node, ...]] = {}

    def choose(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        match node.op:
            case ops.MatMul() if node in biased:
                matrices[node] = operands
                return None
            case ops.Elementwise("add") if (first := node.operands[0]) in biased:
                g.origins = first.origins + node.origins
                result = _product(g, type_of(first), node, *matrices[first], operands[1])
            case ops.MatMul() if node.dtype in FLOATS:
                result = _product(g, type_of(node), node, *operands)
            case ops.MatMul():
                result = _integer_product(g, *operands)
            case ops.Conv() as conv:
                result = _convolution(g, type_of(node), conv, *operands)
            case ops.Attention() as attention:
                result = _attention(g, type_of(node), attention, operands)
            case ops.Scatter(function) as scatter:
                result = _scatter(g, node.dtype if function else type_of(node), scatter, *operands)
            case _:
                return None
        return g.cast(g.reshape(result, node.shape), node.dtype)

    return rewrite(graph, choose)


_ADD = ops.Elementwise("add")


def _product(g: GraphBuilder, dtype: DType, node: Node, *operands: Node) -> Node:
    a, b, *bias = (g.cast(x, dtype) for x in operands)
    if b.rank == 2:
        return g.add(Product(), g.reshape(a, (product(a.shape[:-1]), a.shape[-1])), b, *bias)
    batch = node.shape[:-2]
    a, b = (g.broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return g.add(Product(), *(g.reshape(x, (product(batch), *x.shape[-2:])) for x in (a, b)))


def _integer_product(g: GraphBuilder, a: Node, b: Node) -> Node:
    """An integer GEMM as a multiply and a sum, since cuBLAS has none."""
    rows, columns = g.reshape(a, (*a.shape, 1)), g.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    terms = g.apply("multiply", rows, columns)
    return g.reduce("add", terms, [terms.rank - 2])


def _convolution(g: GraphBuilder, dtype: DType, conv: ops.Conv, x: Node, weights: Node) -> Node:
    padding = (0,) * (x.rank - 2)
    if isinstance(x.op, ops.Pad) and x.operands[1].op == ops.Literal(0.0, x.dtype):
        even = [low for low, high in x.op.margins if isinstance(low, int) and low == high]
        if len(even) == x.rank and even[:2] == [0, 0]:
            g.follow(x.after)
            g.origins = x.origins + g.origins
            x, padding = x.operands[0], tuple(even[2:])
    return g.add(PaddedConv(conv, padding), g.cast(x, dtype), g.cast(weights, dtype))


def _attention(g: GraphBuilder, dtype: DType, op: ops.Attention, operands: Sequence[Node]) -> Node:
    """Attention as the fused kernels take it: four axes, and a bias column for each key."""
    queries, keys, values, *bias = operands
    *batch, heads = queries.shape[:-2] or (1,)
    is_causal = bool(bias) and is_causal_bias(bias[0], queries, keys)
    tensors = [
        g.reshape(g.cast(x, dtype), (product(batch), heads, *x.shape[-2:]))
        for x in (queries, keys, values)
    ]
    if bias and not is_causal:
        shape = (*(1,) * (len(batch) + 3 - bias[0].rank), *bias[0].shape)
        outer = shape[:-3] if product(shape[:-3]) == 1 else batch
        spread = g.broadcast(g.cast(bias[0], dtype), (*outer, *shape[-3:-1], keys.shape[-2]))
        tensors.append(g.reshape(spread, (product(outer), *spread.shape[-3:])))
    return g.add(FusedAttention(op, is_causal), *tensors)


def _scatter(
    g: GraphBuilder, dtype: DType, op: ops.Scatter, table: Node, updates: Node, *indices: Node
) -> Node:
    """A scatter of whole rows. A gather checks the indices, so PyTorch sees no bad one."""
    indexed, rest = table.shape[: len(indices)], product(table.shape[len(indices) :])
    rows = g.take(g.reshape(g.iota(product(indexed)), indexed), indices, op.wraps)
    dtype = UINT8 if dtype == BOOL else dtype
    return g.add(
        ops.Scatter(op.function, wraps=False),
        g.reshape(g.cast(table, dtype), (product(indexed), rest)),
        g.reshape(g.cast(updates, dtype), (rows.type.size, rest)),
        g.reshape(rows, (rows.type.size,)),
    )
