"""Divides a graph's operations into as few regions for the NPU as its rules allow.

Work goes in rounds, alternately on the CPU and on the NPU, and each operation takes the first round
of its kind in which all that it needs is ready. So regions are large, and form no cycle.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensmith.core.origin import Origin, Problem
from tensmith.graph.ir import Graph, Node
from tensmith.targets.npu.lowering import lower
from tensmith.targets.npu.network import Network, NpuTensor
from tensmith.targets.npu.operations import MOVES, Operation
from tensmith.targets.npu.rules import Rules, broken_rule


@dataclass(frozen=True)
class Region:
    operations: tuple[Operation, ...]
    network: Network


@dataclass(frozen=True)
class Partition:
    graph: Graph
    steps: tuple[Operation | Region, ...]  # in launch order; an operation runs on the CPU
    left_on_cpu: tuple[Problem, ...]

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region)]


def partition(
    graph: Graph, operations: Sequence[Operation], rules: Rules, barred: Mapping[Operation, str]
) -> Partition:
    """Partitions the graph. The `barred` operations stay on the CPU, for the given reasons."""
    links, reasons = _Links(operations), dict(barred)
    while True:  # Whether a transpose is needed, and so allowed, depends on where regions end.
        on_cpu = links.whole_operators(reasons)
        rounds = links.rounds(on_cpu)
        steps = tuple(_steps(graph, links, rounds))
        regions = [step for step in steps if isinstance(step, Region)]
        found = {
            op.source: text
            for region in regions
            for op in region.network.operators
            if op.source and (text := broken_rule(rules, op))
        }
        if not found:
            idle = (x for region in regions for x in links.idle(region.operations))
            found = dict.fromkeys(idle, "it only moves data, and nothing beside it is on the NPU")
        if not found:
            return Partition(
                graph, steps, _problems([x for x in operations if x in reasons], reasons)
            )
        reasons |= found


def _problems(
    refused: Sequence[Operation], reasons: Mapping[Operation, str]
) -> tuple[Problem, ...]:
    """A problem for each source operator. A part that the NPU lacks is the best reason."""
    best: dict[Origin, str] = {}
    for x in sorted(refused, key=lambda x: x.kind is not None):
        best.setdefault(x.origins[0], reasons[x])
    return tuple(Problem(x, best[x]) for x in dict.fromkeys(x.origins[0] for x in refused))


def format_partition(partition: Partition) -> str:
    lines = []
    for step in partition.steps:
        if not isinstance(step, Region):
            lines.append(f"CPU: {step.result.type} from {step.origins[0]}")
            continue
        lines.append("NPU:")
        for op in step.network.operators:
            shapes = ", ".join(str(list(x.shape)) for x in op.inputs)
            scale, zero_point = op.output.scale
            result = f"{list(op.output.shape)} of scale {scale:.3g} and zero point {zero_point}"
            lines.append(f"    {op.kind}({shapes}) -> {result}")
    return "\n".join(lines)


def _steps(
    graph: Graph, links: "_Links", rounds: Mapping[Operation, int]
) -> Iterator[Operation | Region]:
    members, results = defaultdict(list), dict[Node, NpuTensor]()
    for operation, number in rounds.items():
        members[number].append(operation)
    for number, operations in sorted(members.items()):
        if number % 2 == 0:
            yield from operations
            continue
        wanted = set(graph.outputs)
        for x in operations:  # What nothing reads is there to be waited for, and must still run.
            if {rounds[reader] for reader in links.readers[x]} != {number}:
                wanted.add(x.result)
        network = lower(operations, wanted, results)
        results |= network.outputs
        yield Region(tuple(operations), network)


class _Links:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self.operations, makers = operations, {x.result: x for x in operations}
        self.sources = {x: [makers[y] for y in x.reads if y in makers] for x in operations}
        self.awaited = {x: [makers[y] for y in x.after if y in makers] for x in operations}
        self.readers: defaultdict[Operation, list[Operation]] = defaultdict(list)
        self._bits = {x: 1 << number for number, x in enumerate(operations)}
        self._ancestors: dict[Operation, int] = {}
        for x in operations:
            self._ancestors[x] = self._bits[x]
            for source in self.sources[x]:
                self.readers[source].append(x)
                self._ancestors[x] |= self._ancestors[source]

    def whole_operators(self, refused: Collection[Operation]) -> set[Operation]:
        """Adds the other parts of their source operators, as int8 between those loses too much."""
        return self._spread(refused, lambda x, y: not set(x.origins).isdisjoint(y.origins))

    def rounds(self, on_cpu: Collection[Operation]) -> dict[Operation, int]:
        """Each operation's round: even for the CPU, and odd for the NPU."""
        rounds: dict[Operation, int] = {}
        for x in self.operations:
            first = max((rounds[source] for source in self.sources[x]), default=0)
            for other in self.awaited[x]:
                # A vendor's compiler knows only of data, and may reorder all else in a region.
                is_free = other not in on_cpu and not self._ancestors[x] & self._bits[other]
                first = max(first, rounds[other] + is_free)
            rounds[x] = first + (first % 2 == (x in on_cpu))
        return rounds

    def idle(self, region: Sequence[Operation]) -> set[Operation]:
        """The operations that move data, with no link in the region to one that computes."""
        moves = {x for x in region if x.kind in MOVES}
        return moves - self._spread(set(region) - moves, lambda _, y: y in moves)

    def _spread(
        self, start: Collection[Operation], crosses: Callable[[Operation, Operation], bool]
    ) -> set[Operation]:
        """These, and all that they reach over the links that it `crosses`, in either direction."""
        found, waiting = set(start), list(start)
        for x in waiting:  # which grows meanwhile
            linked = {y for y in (*self.sources[x], *self.readers[x]) if crosses(x, y)}
            waiting += linked - found
            found |= linked
        return found
