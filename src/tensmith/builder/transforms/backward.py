"""Records the backward pass of a recorded graph, by the rules of `graph/derivatives.py`.

It starts with a copy of the forward pass, so it needs only that one's inputs. Where both are called
in one graph, the compiler shares the work between them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tensmith.builder.records import (
    CallOp,
    HostToDeviceStream,
    IfOp,
    PseudoOp,
    RecordedGraph,
    TransferOp,
    WithGradient,
)
from tensmith.core.dtypes import working
from tensmith.core.origin import backward_of
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.derivatives import has_gradient, pull_back
from tensmith.graph.ir import IllTyped, Node, require

Load = Callable[[Node], Node]  # gives a stand-in for what the forward pass has loaded


def copy_forward(
    g: GraphBuilder, body: RecordedGraph, arguments: Sequence[Node], load: Load | None
) -> dict[Node, Node]:
    """Without its stores and its order, and with its calls inlined."""
    values, results = dict(zip(body.inputs, arguments, strict=True)), dict[Node, list[Node]]()
    for node in (x for x in body.nodes if x not in values):
        g.origins, op = node.origins, node.op
        if isinstance(op, ops.Result) and node.operands[0] in results:
            values[node] = results[node.operands[0]][op.position]
        elif isinstance(op, TransferOp):
            if isinstance(op.stream, HostToDeviceStream):
                require(load is not None, f"{node.origins[0]} must be in the outermost graph")
                values[node] = load(node) if load else node
        elif isinstance(op, CallOp) and op.count is None:
            inner = copy_forward(g, op.body, [values[x] for x in node.operands], None)
            results[node] = [inner[x] for x in op.body.results]
        else:
            transfers = isinstance(op, PseudoOp) and op.transfer_counts.most
            require(
                not transfers, f"{node.origins and node.origins[0]} transfers to or from the host"
            )
            values[node] = g.add(op, *(values[x] for x in node.operands))
    return values


def gradients_of(
    g: GraphBuilder, seeds: Sequence[tuple[Node, Node]], sources: Sequence[Node]
) -> list[Node | None]:
    """`seeds` pairs nodes with their gradients. A source that reaches none of them gets None."""
    forward, active = list(g.nodes), set(sources)
    for node in forward:
        carries = isinstance(node.op, CallOp | IfOp) or has_gradient(node)
        if carries and not active.isdisjoint(_differentiable(node)):
            active.add(node)
    sums, results = dict[Node, Node](), dict[Node, dict[int, Node]]()

    def add(node: Node, share: Node) -> None:
        share = g.cast(share, working(share.dtype))
        sums[node] = g.apply("add", sums[node], share) if node in sums else share

    for node, seed in seeds:
        add(node, seed)
    for node in (x for x in reversed(forward) if x in active and (x in sums or x in results)):
        g.origins = (
            tuple(replace(x, module=backward_of(x.module)) for x in node.origins) or g.origins
        )
        if isinstance(node.op, ops.Result):
            results.setdefault(node.operands[0], {})[node.op.position] = sums[node]
        else:
            for operand, share in _shares(g, node, sums.get(node), results.get(node, {}), active):
                add(operand, share)
    return [g.cast(sums[x], x.dtype) if x in sums else None for x in sources]


def _differentiable(node: Node) -> Sequence[Node]:
    return node.operands[isinstance(node.op, WithGradient) :]


def _shares(
    g: GraphBuilder,
    node: Node,
    dy: Node | None,
    of_results: Mapping[int, Node],
    active: Collection[Node],
) -> Iterator[tuple[Node, Node]]:
    if isinstance(node.op, IfOp):
        yield from _through_branch(g, node, node.op, of_results, active)
        return
    if dy is None:
        raise IllTyped(f"{node.origins[0]} has no derivative: differentiate the graph it repeats")
    if isinstance(node.op, WithGradient):
        shares = node.op.pull(g, dy, *node.operands)
        yield from zip(_differentiable(node), shares, strict=True)
        return
    for number, operand in enumerate(node.operands):
        if operand in active:
            yield operand, pull_back(g, node, dy, number)


def _through_branch(
    g: GraphBuilder, node: Node, choice: IfOp, seeds: Mapping[int, Node], active: Collection[Node]
) -> Iterator[tuple[Node, Node]]:
    """Another branch, whose two sides take the same tensors and then the seeds."""
    flag, *tensors = node.operands
    wanted, operands = (
        [n for n, x in enumerate(tensors) if x in active],
        [*tensors, *seeds.values()],
    )
    bodies = []
    for body, numbers, changes in zip(choice.bodies, choice.arguments, choice.changed, strict=True):
        inner = GraphBuilder()
        inputs = [inner.input("", x.dtype, x.shape) for x in operands]
        values = copy_forward(inner, body, [inputs[n] for n in numbers], None)
        results, inner.origins = [values[x] for x in body.results], g.origins
        finals = results[len(body.outputs) :]
        results[len(body.outputs) :] = (
            finals[changes[n]] if n in changes else inputs[n] for n in choice.all_changed
        )
        pairs = [(results[n], x) for n, x in zip(seeds, inputs[len(tensors) :], strict=True)]
        found = gradients_of(inner, pairs, [inputs[n] for n in wanted])
        outputs = [x or zeros_like(inner, inputs[n]) for x, n in zip(found, wanted, strict=True)]
        bodies.append(RecordedGraph(tuple(inner.nodes), tuple(inputs), tuple(outputs), {}))
    backward = g.add(
        IfOp(tuple(bodies), (tuple(range(len(operands))),) * 2, ({}, {})), flag, *operands
    )
    for position, number in enumerate(wanted):
        yield tensors[number], g.add(ops.Result(position, tensors[number].type), backward)


def zeros_like(g: GraphBuilder, x: Node) -> Node:
    return g.cast(g.full(x.shape, 0, working(x.dtype)), x.dtype)
