"""Writes the manifest: what a loader, and a person, need to know about a compiled model."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.core.symbolic import Size, bounds
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node
from tensmith.graph.ops.tiles import TileProgram
from tensmith.kernel import ir
from tensmith.runtime.manifest import Manifest, SizeRange, Step, TensorSpec, Tree
from tensmith.schedule.chains import Chain
from tensmith.schedule.steps import CostFormula, Schedule, origins
from tensmith.targets.cpu.polling import has_long_branch
from tensmith.targets.cpu.storage import Storage


@dataclass(frozen=True)
class Interface:
    """How the graph's flat inputs and outputs appear to the model's caller."""

    arguments: Tree
    results: Tree
    output_names: Sequence[str]
    state: int = 0  # how many of the last inputs are state
    updates: Sequence[int] = ()  # for each of the last outputs, the input that it overwrites

    def plain_ends(self, graph: Graph) -> dict[int, str]:
        """The names of the tensors that only go in or only come out, by position among both."""
        inputs = graph.inputs[: len(graph.inputs) - self.state]
        names = {n: x.op.name for n, x in enumerate(inputs) if isinstance(x.op, ops.Input)}
        names |= dict(enumerate(self.output_names, len(graph.inputs)))
        return {position: name for position, name in names.items() if position not in self.updates}

    @staticmethod
    def flat(graph: Graph) -> "Interface":
        tensors, count = (Tree("tensor"),), len(graph.inputs)
        names = [f"output.{number}" for number in range(len(graph.outputs))]
        arguments = Tree("dict", tensors * count, tuple(range(count)))
        return Interface(arguments, Tree("tuple", tensors * len(names)), names)


def describe(
    interface: Interface,
    plan: Schedule,
    program: ir.Procedure,
    storage: Storage,
    costs: Sequence[CostFormula],
    failures: tuple[str, ...],
    threads: int | None,
) -> Manifest:
    graph = plan.graph
    inputs = tuple(_spec(x.op.name, x) for x in graph.inputs if isinstance(x.op, ops.Input))
    given = len(inputs) - interface.state
    return Manifest(
        inputs=inputs[:given],
        state=inputs[given:],
        updates=tuple(interface.updates),
        may_not_end=program.may_not_end or has_long_branch(program),
        outputs=tuple(map(_spec, interface.output_names, graph.outputs)),
        arguments=interface.arguments,
        results=interface.results,
        sizes=tuple(SizeRange(d.name, d.low, d.high) for d in graph.dimensions),
        steps=tuple(map(_step, plan.steps, costs)),
        failures=failures,
        arena_bytes=_largest(storage.arena.bytes),
        live_bytes=storage.arena.live_bytes,
        scratch_bytes=max(map(_largest, storage.scratch_bytes), default=0),
        threads=threads,
    )


def describe_kernel(program: TileProgram, storage: Storage, may_not_end: bool) -> Manifest:
    """Of one that is launched by itself. It is never saved, and its caller gives the sizes."""
    return Manifest(
        inputs=tuple(TensorSpec(x.name, x.dtype.name, ()) for x in program.arrays),
        outputs=(),
        arguments=Tree("dict"),
        results=Tree("tuple"),
        sizes=(),
        steps=(Step(program.name, (program.origin,), 0, 0),),
        failures=(),
        arena_bytes=0,
        live_bytes=0,
        scratch_bytes=max(map(_largest, storage.scratch_bytes), default=0),
        threads=None,
        may_not_end=may_not_end,
    )


def format_plan(steps: Sequence[Step]) -> str:
    lines = []
    for number, step in enumerate(steps):
        lines.append(f"{number} {step.name}: {step.flops:,} flops, {step.bytes:,} bytes")
        lines += [f"    {origin}" for origin in step.origins]
    return "\n".join(lines)


def _spec(name: str, node: Node) -> TensorSpec:
    shape = tuple(extent if isinstance(extent, int) else str(extent) for extent in node.shape)
    return TensorSpec(name, node.dtype.name, shape)


def _step(chains: Sequence[Chain], cost: CostFormula) -> Step:
    return Step(chains[-1].name, origins(chains), _largest(cost.flops), _largest(cost.bytes))


def _largest(size: Size) -> int:
    return bounds(size)[1]
