"""Writes an entry's signature and plan: what a loader, and a person, need to know of its code."""

from collections.abc import Sequence

from tensmith.core.symbolic import Size, bounds, capacity
from tensmith.graph.ir import Graph, Node
from tensmith.graph.program import Entry
from tensmith.runtime.manifest import Plan, RoomRange, Signature, SizeRange, Step, TensorSpec
from tensmith.schedule.computed_sizes import computed_axes, outgrown, rooms_of
from tensmith.schedule.steps import CostFormula, Schedule, origins
from tensmith.targets.cpu.storage import Storage


def signature_of(
    entry: Entry, graph: Graph, failures: Sequence[str], may_not_end: bool
) -> Signature:
    """`graph` is the entry's after quantising, which may have made its floats int8."""
    inputs = tuple(map(_spec, [*entry.input_names, *entry.state], graph.inputs))
    given = len(entry.input_names)
    return Signature(
        inputs=inputs[:given],
        outputs=tuple(map(_spec, entry.output_names, graph.outputs)),
        arguments=entry.arguments,
        results=entry.results,
        sizes=tuple(SizeRange(d.name, d.low, d.high) for d in graph.dimensions),
        rooms=tuple(
            RoomRange(x.name, x.FIRST, x.LARGEST, 1 + failures.index(outgrown(x)))
            for x in rooms_of(graph)
        ),
        failures=tuple(failures),
        state=inputs[given:],
        updates=tuple(entry.updates),
        computed=tuple(computed_axes(graph, len(entry.output_names))),
        may_not_end=may_not_end,
        draws=entry.draws,
    )


def steps_of(schedule: Schedule, costs: Sequence[CostFormula]) -> tuple[Step, ...]:
    return tuple(
        Step(chains[-1].name, origins(chains), largest(cost.flops), largest(cost.bytes))
        for chains, cost in zip(schedule.steps, costs, strict=True)
    )


def plan_of(steps: Sequence[Step], storage: Storage) -> Plan:
    scratch = max(map(largest, storage.scratch_bytes), default=0)
    return Plan(tuple(steps), largest(storage.arena.bytes), storage.arena.live_bytes, scratch)


def largest(size: Size) -> int:
    return bounds(capacity(size))[1]


def _spec(name: str, node: Node) -> TensorSpec:
    shape = tuple(extent if isinstance(extent, int) else str(extent) for extent in node.shape)
    return TensorSpec(name, node.dtype.name, shape)
