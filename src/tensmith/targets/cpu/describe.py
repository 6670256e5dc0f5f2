"""Writes the manifest: what a loader, and a person, need to know about a compiled model."""

from collections.abc import Sequence

from tensmith.core.symbolic import Size, bounds
from tensmith.core.trees import Tree
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops.tiles import TileProgram
from tensmith.graph.program import Entry
from tensmith.kernel import ir
from tensmith.runtime.manifest import Manifest, SizeRange, Step, TensorSpec
from tensmith.schedule.chains import Chain
from tensmith.schedule.steps import CostFormula, Schedule, origins
from tensmith.targets.cpu.polling import has_long_branch
from tensmith.targets.cpu.storage import Storage


def describe(
    entry: Entry,
    plan: Schedule,
    program: ir.Procedure,
    storage: Storage,
    costs: Sequence[CostFormula],
    failures: tuple[str, ...],
    threads: int | None,
) -> Manifest:
    graph = plan.graph
    inputs = tuple(_spec(x.op.name, x) for x in graph.inputs if isinstance(x.op, ops.Input))
    given = len(inputs) - len(entry.state)
    return Manifest(
        inputs=inputs[:given],
        state=inputs[given:],
        updates=tuple(entry.updates),
        may_not_end=program.may_not_end or has_long_branch(program),
        outputs=tuple(map(_spec, entry.output_names, graph.outputs)),
        arguments=entry.arguments,
        results=entry.results,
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


def _spec(name: str, node: Node) -> TensorSpec:
    shape = tuple(extent if isinstance(extent, int) else str(extent) for extent in node.shape)
    return TensorSpec(name, node.dtype.name, shape)


def _step(chains: Sequence[Chain], cost: CostFormula) -> Step:
    return Step(chains[-1].name, origins(chains), _largest(cost.flops), _largest(cost.bytes))


def _largest(size: Size) -> int:
    return bounds(size)[1]
