"""Prepares a graph whose sizes are computed from its data.

A node may use such a size without reading what computes it, as `zeros(count)` does.
"""

from collections.abc import Iterator

from tensmith.core.dtypes import INT64
from tensmith.core.origin import Origin, Problem, refusal
from tensmith.core.symbolic import (
    ComputedSize,
    Condition,
    Room,
    Size,
    Symbol,
    capacity,
    is_computed,
    symbols,
)
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.ops.control import with_inner_nodes
from tensmith.graph.rewrite import rewrite


def computed_axes(graph: Graph, results: int) -> list[tuple[int, int]]:
    """The number and the axis of each such extent, among the first outputs."""
    return [
        (number, axis)
        for number, node in enumerate(graph.outputs[:results])
        for axis, extent in enumerate(node.shape)
        if is_computed(extent)
    ]


def rooms_of(graph: Graph) -> list[Room]:
    """Those that some tensor's memory depends on. They follow the graph's own dimensions."""
    extents = {n for node in with_inner_nodes(graph.nodes) for n in node.shape if is_computed(n)}
    return sorted({x for n in extents for x in symbols(capacity(n)) if isinstance(x, Room)})


def refuse_unbounded(graph: Graph, target: str) -> None:
    limits = [room.expr for room in rooms_of(graph)]
    reason = "give its size a bound, as with torch._check(y.shape[0] <= 1000)"
    bindings = (
        x for x in graph.nodes if isinstance(x.op, ops.BindSize) and x.op.size.limit in limits
    )
    if problems := [Problem(node.origins[0], reason) for node in bindings]:
        raise refusal(
            f"{{count}} may need any amount of memory, but {target} has no heap", problems
        )


def fits_in(room: Room, size: ComputedSize) -> Condition:
    return Condition(room.expr - size.expr, outgrown(room))


def outgrown(room: Room) -> str:
    return f"the data needs more than {room.name}: call again with more"


def with_extents_output(graph: Graph, results: int) -> Graph:
    """After the results, one more output tells the caller those extents, if there are any."""
    extents: list[Size] = [
        graph.outputs[n].shape[axis] for n, axis in computed_axes(graph, results)
    ]
    if not extents:
        return graph
    g = GraphBuilder.continuing(graph)
    g.origins = (Origin("output"),)
    listed = g.concat([g.full([1], extent, INT64) for extent in extents], 0)
    outputs = [*graph.outputs[:results], listed, *graph.outputs[results:]]
    return g.finish(outputs, graph.dimensions, graph.conditions)


def after_bindings(graph: Graph) -> Graph:
    """Orders each node after the bindings of the sizes that it uses."""
    bindings: dict[Symbol, Node] = {}
    follows: dict[Node, set[Symbol]] = {}  # the sizes that are bound by the time that a node runs

    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node:
        known = set[Symbol]().union(*(follows[x] for x in (*node.operands, *node.after)))
        if not isinstance(node.op, ops.Source):
            used = {*_symbols(node)}
            g.follow(x for size, x in bindings.items() if size in used and size not in known)
            known |= used & bindings.keys()
        result, follows[node] = g.add(node.op, *operands), known
        if isinstance(node.op, ops.BindSize):
            bindings[node.op.size] = result
            known.add(node.op.size)
        return result

    has_bindings = any(isinstance(node.op, ops.BindSize) for node in graph.nodes)
    return rewrite(graph, rule) if has_bindings else graph


def _symbols(node: Node) -> Iterator[Symbol]:
    for x in (*with_inner_nodes([node]), *node.operands):
        yield from x.symbols
