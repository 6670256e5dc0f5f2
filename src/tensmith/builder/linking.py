"""Turns a recorded program into one pure graph.

Calls are inlined. A stream becomes two values that pass through every loop and branch that uses
it: all of its transfers, and a count of those made so far.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensmith.builder.checks import shape_of
from tensmith.builder.records import (
    CallOp,
    DeviceToHostStream,
    HostToDeviceStream,
    IfOp,
    PrintStream,
    PseudoOp,
    RecordedGraph,
    Stream,
    TransferOp,
    WithGradient,
)
from tensmith.builder.replication import replicate, rows_of, stack
from tensmith.core.constants import Data, Weight
from tensmith.core.dtypes import BOOL, INT64, Array
from tensmith.core.origin import Origin
from tensmith.core.trees import FORWARD, Tree
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node, require
from tensmith.graph.program import Entry, Program
from tensmith.graph.rewrite import remove_dead_code

_Slot = tuple[Stream, str]  # a stream's "data" or its "count"


@dataclass(frozen=True)
class RecordedProgram:
    main: RecordedGraph  # whose inputs are the variables
    inputs: tuple[HostToDeviceStream, ...]
    outputs: tuple[DeviceToHostStream, ...]
    transfers: int
    replicas: int
    stacked: Collection[int]  # the variables that have a row for each replica

    def capacity(self, stream: Stream) -> int:
        """How many transfers a replica has room for."""
        if isinstance(stream, PrintStream):
            return max(1, self.main.transfer_counts.most[stream])
        return self.transfers

    def host_shape(self, stream: Stream) -> tuple[int, ...]:
        counts = self.capacity(stream), self.replicas
        return shape_of((*(n for n in counts if n > 1), *stream.shape))

    def replica_axis(self, stream: Stream) -> int:
        return int(self.capacity(stream) > 1)

    def too_many(self, stream: Stream, times: object) -> str:
        return f"{stream} is transferred {times}, but num_host_transfers is {self.transfers}"


def variable_names(main: RecordedGraph) -> list[str]:
    return [node.op.name for node in main.inputs if isinstance(node.op, ops.Input)]


def link(recorded: RecordedProgram, variables: Sequence[Callable[[], Array]]) -> Program:
    """Variables that it changes are state, and the others packed weights.

    Its outputs are the streams, and then for those that print, how often each replica did.
    """
    for stream, count in recorded.main.transfer_counts.least.items():
        fits = count <= recorded.capacity(stream)
        require(fits, recorded.too_many(stream, f"{count} times in a run"))
    streams = (*recorded.inputs, *recorded.outputs)
    parts = {stream: [replace(stream) for _ in range(recorded.replicas)] for stream in streams}
    main = replicate(recorded.main, recorded.replicas, parts, recorded.stacked)
    program = replace(recorded, main=main, replicas=1)
    linker = _Linker(program, (Origin("run"),))
    g = linker.g
    for stream in streams:
        shape, kind = recorded.host_shape(stream), stream.dtype.dtype
        if stream in recorded.inputs:
            data = g.input(stream.name, kind, shape)
        else:
            data = g.broadcast(g.constant(np.zeros((), kind)), shape)
        rows = rows_of(g, data, recorded.replica_axis(stream)) if recorded.replicas > 1 else [data]
        for part, row in zip(parts[stream], rows, strict=True):
            linker.slots |= {(part, "data"): row, (part, "count"): g.literal(0, INT64)}
    names, arguments, weights = variable_names(main), [], dict[str, Weight]()
    for number, (node, name, read) in enumerate(zip(main.inputs, names, variables, strict=True)):
        if number in main.changed:
            arguments.append(g.add(node.op))
        else:
            weights[name] = Weight(name)
            arguments.append(
                g.constant(Data.of_weight(weights[name], node.dtype, read().shape, read))
            )
    finals = linker.inline(main, arguments)
    for stream in filter(linker.may_overrun, main.transfer_counts.most):
        g.insist(
            g.apply("less_equal", linker.slots[stream, "count"], program.transfers),
            program.too_many(stream, "too often"),
        )
    results, outputs = [], [stream.name for stream in program.outputs]
    for stream in program.outputs:
        rows = [linker.slots[part, "data"] for part in parts[stream]]
        results.append(stack(g, rows, recorded.replica_axis(stream)) if len(rows) > 1 else rows[0])
    for stream in (x for x in program.outputs if isinstance(x, PrintStream)):
        results.append(stack(g, [linker.slots[part, "count"] for part in parts[stream]], 0))
        outputs.append(f"{stream.name}.count")
    graph = remove_dead_code(g.finish([*results, *(finals[number] for number in main.changed)]))
    state = {names[number]: variables[number] for number in main.changed}
    entry = replace(
        Entry.of(graph, FORWARD, list(state), list(state)),
        results=Tree.of_names(outputs),
        output_names=outputs,
    )
    return Program({entry.name: entry}, weights, state)


class _Linker:
    """Builds the main graph, or that of one loop or branch."""

    def __init__(self, program: RecordedProgram, origins: tuple[Origin, ...]) -> None:
        self.program, self.g = program, GraphBuilder()
        self.g.origins = origins
        self.slots: dict[_Slot, Node] = {}

    def may_overrun(self, stream: Stream) -> bool:
        return self.program.main.transfer_counts.most[stream] > self.program.capacity(stream)

    def inline(self, body: RecordedGraph, arguments: Sequence[Node]) -> list[Node]:
        """Inlines a graph. Returns its outputs, and then the last value of each input."""
        g, outer, own_origins = self.g, self.g.after, self.g.origins
        values: dict[Node, Sequence[Node]] = {
            node: [x] for node, x in zip(body.inputs, arguments, strict=True)
        }
        sinks: dict[Node, Sequence[Node]] = {}  # the nodes that finish each recorded node
        origins: dict[int, Origin] = {}  # Each call of a graph is work of its own.
        for node in body.nodes:
            if isinstance(node.op, ops.Result):
                (call,) = node.operands
                values[node], sinks[node] = [values[call][node.op.position]], sinks[call]
            elif node not in values:
                g.origins = tuple(origins.setdefault(id(x), replace(x)) for x in node.origins)
                g.after = outer
                g.follow(sink for earlier in node.after for sink in sinks[earlier])
                values[node], sinks[node] = self._add(node, [values[x][0] for x in node.operands])
        g.after, g.origins = outer, own_origins
        return [values[node][0] for node in body.results]

    def _add(self, node: Node, operands: list[Node]) -> tuple[Sequence[Node], Sequence[Node]]:
        """The values of a recorded node, and the nodes that finish its work."""
        g, start = self.g, len(self.g.nodes)
        match node.op:
            case TransferOp(stream):
                values = [self._transfer(stream, *operands)]
            case CallOp(body, None):
                values = self.inline(body, operands)
            case CallOp(body, int(count)):
                values = self._repeat(body, count, operands)
            case IfOp() as choice:
                values = self._branch(choice, operands)
            case WithGradient():
                values = operands[:1]
            case _:
                values = [g.add(node.op, *operands)]
        streams = node.op.transfer_counts.most if isinstance(node.op, PseudoOp) else ()
        effects = [*values, *(self.slots[stream, "data"] for stream in streams)]
        made = {x for x in g.nodes[start:] if not isinstance(x.op, ops.Source)}
        return values, [x for x in effects if x in made] or g.after

    def _transfer(self, stream: Stream, value: Node | None = None) -> Node:
        g, data, count = self.g, self.slots[stream, "data"], self.slots[stream, "count"]
        self.slots[stream, "count"] = g.apply("add", count, 1)
        last = self.program.capacity(stream) - 1
        # A run that makes too many transfers goes on harmlessly, and fails at its end.
        place = g.apply("at_most", count, last) if self.may_overrun(stream) else count
        if value is None:
            return g.take(data, [place]) if last else data
        self.slots[stream, "data"] = (
            g.add(ops.Scatter(None, False), data, value, place) if last else value
        )
        return self.slots[stream, "data"]

    def _slots_of(self, bodies: Sequence[RecordedGraph]) -> tuple[list[_Slot], list[_Slot]]:
        """The stream slots that these bodies write, and those that they only read."""
        streams = dict.fromkeys(stream for body in bodies for stream in body.transfer_counts.most)
        stored = [(s, "data") for s in streams if isinstance(s, DeviceToHostStream)]
        loaded: list[_Slot] = [(s, "data") for s in streams if isinstance(s, HostToDeviceStream)]
        return [*((s, "count") for s in streams), *stored], loaded

    def _repeat(self, body: RecordedGraph, count: int, operands: Sequence[Node]) -> list[Node]:
        fed_back = len(body.outputs)
        nexts = {**body.changed, **dict(enumerate(body.outputs))}
        carried = [n for n in sorted(nexts) if nexts[n] is not body.inputs[n]]
        finals = list(operands)
        if count:
            changed, loaded = self._slots_of([body])
            moving = [*(operands[n] for n in carried), *map(self.slots.__getitem__, changed)]
            inner = _Linker(self.program, self.g.origins)
            inner.g.input("turn", INT64, ())
            state = [inner.g.input("", x.dtype, x.shape) for x in moving]
            fixed = [x for n, x in enumerate(operands) if n not in carried]
            passed, inside = inner._receive([*fixed, *map(self.slots.__getitem__, loaded)])
            inner.slots = dict(zip(changed, state[len(carried) :], strict=True))
            inner.slots |= {slot: inside[self.slots[slot]] for slot in loaded}
            own = dict(zip(carried, state, strict=False))
            given = inner.inline(body, [own.get(n) or inside[x] for n, x in enumerate(operands)])
            new = [given[n if n < fed_back else fed_back + n] for n in carried]
            graph = inner._finish([inner.g.literal(True, BOOL), *new], changed)
            loop = ops.Loop((graph,), len(moving), count)
            results = self.g.results(loop, self.g.literal(True, BOOL), *moving, *passed)
            self.slots |= zip(changed, results[len(carried) :], strict=True)
            for number, result in zip(carried, results, strict=False):
                finals[number] = result
        return [*finals[:fed_back], *finals]

    def _branch(self, choice: IfOp, operands: Sequence[Node]) -> list[Node]:
        flag, *tensors = operands
        changed, loaded = self._slots_of(choice.bodies)
        slots = {slot: self.slots[slot] for slot in (*changed, *loaded)}
        graphs = []
        for body, numbers, changes in zip(
            choice.bodies, choice.arguments, choice.changed, strict=True
        ):
            inner = _Linker(self.program, self.g.origins)
            passed, inside = inner._receive([*tensors, *slots.values()])
            inner.slots = {slot: inside[x] for slot, x in slots.items()}
            given = inner.inline(body, [inside[tensors[n]] for n in numbers])
            outputs, finals = given[: len(body.outputs)], given[len(body.outputs) :]
            outputs += [
                finals[changes[n]] if n in changes else inside[tensors[n]]
                for n in choice.all_changed
            ]
            graphs.append(inner._finish(outputs, changed))
        results = self.g.results(ops.Branch(tuple(graphs)), flag, *passed)
        self.slots |= zip(changed, results[len(outputs) :], strict=True)
        return results[: len(outputs)]

    def _receive(self, values: Sequence[Node]) -> tuple[list[Node], Mapping[Node, Node]]:
        """Captures values of the outer graph: those to pass in, and the inner node for each.

        Constants are not passed but copied, so that they can be packed.
        """
        inside = {}
        for value in dict.fromkeys(values):
            inside[value] = self._copy(value) or self.g.input("", value.dtype, value.shape)
        return [x for x in inside if isinstance(inside[x].op, ops.Input)], inside

    def _copy(self, node: Node) -> Node | None:
        if isinstance(node.op, ops.Constant | ops.Literal):
            return self.g.add(node.op)
        if isinstance(node.op, ops.View | ops.Cast) and (operand := self._copy(node.operands[0])):
            return self.g.add(node.op, operand)
        return None

    def _finish(self, outputs: Sequence[Node], slots: Sequence[_Slot]) -> Graph:
        return remove_dead_code(self.g.finish([*outputs, *(self.slots[slot] for slot in slots)]))
