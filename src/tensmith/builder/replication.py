"""Turns a recorded graph into one that does the work of all its replicas, in step.

Each tensor becomes one for each replica, so a collective is plain arithmetic. A graph's inputs and
outputs are laid out replica by replica within each of its own.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tensmith.builder.records import (
    CallOp,
    GatherOp,
    IfOp,
    RankOp,
    RecordedGraph,
    Stream,
    TransferOp,
)
from tensmith.core.dtypes import INT64
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node

Replicas = tuple[int, ...]
Streams = Mapping[Stream, Sequence[Stream]]  # one for each replica


def replicate(
    main: RecordedGraph, count: int, streams: Streams, stacked: Collection[int]
) -> RecordedGraph:
    """The variables that are `stacked` get a row for each replica, and the others are shared."""
    g, arguments = GraphBuilder(), []
    g.origins = next((x.origins for x in main.nodes if x.origins), ())
    for number, node in enumerate(main.inputs):
        assert isinstance(node.op, ops.Input)
        if number in stacked:
            arguments.append(rows_of(g, g.input(node.op.name, node.dtype, (count, *node.shape)), 0))
        else:
            arguments.append([g.add(node.op)] * count)
    values = _Replicator(streams).copy(g, main, tuple(range(count)), arguments)
    g.after = ()
    changed = {
        n: stack(g, values[x], 0) if n in stacked else values[x][0] for n, x in main.changed.items()
    }
    return RecordedGraph(tuple(g.nodes), tuple(g.inputs), (), changed)


def rows_of(g: GraphBuilder, x: Node, axis: int) -> list[Node]:
    count, shape = x.shape[axis], (*x.shape[:axis], *x.shape[axis + 1 :])
    assert isinstance(count, int)
    return [g.reshape(g.slice(x, axis, n, 1), shape) for n in range(count)]


def stack(g: GraphBuilder, rows: Sequence[Node], axis: int) -> Node:
    return g.concat([g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in rows], axis)


class _Replicator:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._bodies: dict[tuple[RecordedGraph, Replicas], RecordedGraph] = {}

    def copy(
        self, g: GraphBuilder, body: RecordedGraph, replicas: Replicas, inputs: list[list[Node]]
    ) -> dict[Node, list[Node]]:
        values = dict(zip(body.inputs, inputs, strict=True))
        for node in (x for x in body.nodes if x not in values):
            g.origins, operands = node.origins, [values[x] for x in node.operands]
            if _is_joint(node):
                g.after = ()
                g.follow(x for earlier in node.after for x in values[earlier])
                values[node] = [self._joint(g, node, operands, replicas)] * len(replicas)
                continue
            values[node] = []
            for place in range(len(replicas)):
                g.after = ()
                g.follow(values[earlier][place] for earlier in node.after)
                values[node].append(self._own(g, node, operands, replicas, place))
        return values

    def _own(
        self, g: GraphBuilder, node: Node, all_: list[list[Node]], replicas: Replicas, place: int
    ) -> Node:
        op, replica, operands = node.op, replicas[place], [x[place] for x in all_]
        match op:
            case GatherOp(grouping):
                return stack(g, [all_[0][peer] for peer in grouping.peers(replica)], 0)
            case RankOp(grouping):
                return g.literal(grouping.peers(replica).index(replica), INT64)
            case TransferOp(stream):
                op = TransferOp(self._streams[stream][replica])
            case IfOp(bodies):
                op = replace(op, bodies=tuple(self._body(x, (replica,)) for x in bodies))
            case ops.Result(position) if _is_joint(node.operands[0]):
                op = replace(op, position=position * len(replicas) + place)
        return g.add(op, *operands)

    def _joint(
        self, g: GraphBuilder, node: Node, operands: list[list[Node]], replicas: Replicas
    ) -> Node:
        op, count = node.op, len(replicas)
        if isinstance(op, CallOp):
            flat = (x for own in operands for x in own)
            return g.add(CallOp(self._body(op.body, replicas), op.count), *flat)
        assert isinstance(op, IfOp)
        (flag, *others), *tensors = operands
        for other in others:
            reason = "a branch has a collective, so all replicas must take the same one"
            flag = g.checked(flag, g.apply("equal", flag, other), reason)
        places = range(count)
        choice = IfOp(
            tuple(self._body(x, replicas) for x in op.bodies),
            tuple(tuple(n * count + r for n in own for r in places) for own in op.arguments),
            tuple(
                {n * count + r: x * count + r for n, x in own.items() for r in places}
                for own in op.changed
            ),
        )
        return g.add(choice, flag, *(x for own in tensors for x in own))

    def _body(self, body: RecordedGraph, replicas: Replicas) -> RecordedGraph:
        if (body, replicas) not in self._bodies:
            g, count = GraphBuilder(), len(replicas)
            inputs = [[g.add(x.op) for _ in replicas] for x in body.inputs]
            values = self.copy(g, body, replicas, inputs)
            outputs = tuple(x for output in body.outputs for x in values[output])
            changed = {
                n * count + r: x
                for n, last in body.changed.items()
                for r, x in enumerate(values[last])
            }
            copy = RecordedGraph(tuple(g.nodes), tuple(g.inputs), outputs, changed)
            self._bodies[body, replicas] = copy
        return self._bodies[body, replicas]


def _is_joint(node: Node) -> bool:
    """Whether the replicas run it together. Each takes its own way through most branches."""
    if isinstance(node.op, IfOp):
        return any(body.has_collectives for body in node.op.bodies)
    return isinstance(node.op, CallOp)
