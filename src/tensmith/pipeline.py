"""The way from a graph to an artifact, stage by stage. docs/architecture.md describes each."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tensmith.core.machine import Machine
from tensmith.costs import costs_of
from tensmith.describe import Interface, describe, format_plan
from tensmith.dumping import Dump
from tensmith.graph.ir import Graph
from tensmith.graph.printer import format_graph
from tensmith.graph.rewrite import everywhere
from tensmith.kernel.printer import format_kernel
from tensmith.library.lowering import lower
from tensmith.options import Options
from tensmith.passes.compute_on_codes import compute_on_codes
from tensmith.passes.fold_constants import fold_all_but_narrow_weights, fold_constants
from tensmith.passes.fold_scales import fold_scales
from tensmith.passes.pack_weights import pack_weights
from tensmith.passes.share import share_subexpressions
from tensmith.passes.simplify import simplify
from tensmith.quant.quantise import quantise
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.threads import resolve_threads
from tensmith.schedule.steps import origins, schedule
from tensmith.targets.cpu.emit import emit
from tensmith.targets.cpu.storage import allocate
from tensmith.targets.cpu.toolchain import build_code

log = logging.getLogger("tensmith")

Pass: TypeAlias = Callable[[Graph], Graph]

# These leave a graph as the quantiser wants to see it.
FIRST_PASSES: tuple[Pass, ...] = (
    simplify,
    fold_all_but_narrow_weights,
    simplify,  # again, with the masks and flags that folding has turned into literals
    share_subexpressions,
    fold_scales,
)


def last_passes(machine: Machine) -> tuple[Pass, ...]:
    return (
        partial(compute_on_codes, codes=machine.codes),
        partial(pack_weights, machine=machine),
        fold_constants,
        simplify,
    )


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    source: str


def build(graph: Graph, interface: Interface, options: Options, dump: Dump | None = None) -> Built:
    dump = dump or Dump(options.dump)
    return finish(prepare(graph, dump), interface, options, dump)


def prepare(graph: Graph, dump: Dump) -> Graph:
    dump.write("imported.txt", partial(format_graph, graph))
    log.info("Folding weights")
    return _run(FIRST_PASSES, graph, dump)


def finish(graph: Graph, interface: Interface, options: Options, dump: Dump) -> Built:
    """Between `prepare` and this, calibration may complete the options' recipe."""
    machine = options.isa.machine(resolve_threads(options.threads))
    log.info("Packing weights")
    graph = quantise(graph, options.recipe, machine)  # but not inside loops and branches
    dump.write("quantise.txt", partial(format_graph, graph))
    graph = _run(last_passes(machine), graph, dump)

    log.info("Generating kernels")
    plan = schedule(graph, machine)
    program = lower(plan, machine)
    dump.write("kernels.txt", lambda: "\n\n".join(map(format_kernel, program.kernels)))
    isa = options.isa.least_for(program)
    storage = allocate(program)
    extents = [extent for node in (*graph.inputs, *graph.outputs) for extent in node.shape]
    costs = costs_of(plan, program)
    emitted = emit(program, storage, isa, list(map(origins, plan.steps)), extents, costs)
    manifest = describe(interface, plan, program, storage, costs, emitted.failures, options.threads)
    dump.write("plan.txt", partial(format_plan, manifest.steps))
    dump.write("model.c", lambda: emitted.source.text)

    log.info("Running the C compiler")
    code = build_code(emitted.source, isa)
    return Built(Artifact(manifest, (code,), storage.weights), emitted.source.text)


def _run(passes: Iterable[Pass], graph: Graph, dump: Dump) -> Graph:
    for rewrite in passes:
        graph = everywhere(rewrite, graph)
        name = getattr(rewrite, "func", rewrite).__name__
        dump.write(f"{name}.txt", partial(format_graph, graph))
    return graph
