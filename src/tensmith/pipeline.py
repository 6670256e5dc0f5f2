"""The way from a graph to an artifact, stage by stage. docs/architecture.md describes each."""

import logging
from dataclasses import dataclass
from functools import partial

from tensmith.describe import Interface, describe, format_plan
from tensmith.dumping import Dump
from tensmith.graph.ir import Graph
from tensmith.graph.printer import format_graph
from tensmith.graph.rewrite import everywhere
from tensmith.kernel.printer import format_kernel
from tensmith.library.lowering import lower
from tensmith.options import Options
from tensmith.passes.fold_constants import fold_constants
from tensmith.passes.fold_scales import fold_scales
from tensmith.passes.pack_weights import pack_weights
from tensmith.passes.share import share_subexpressions
from tensmith.passes.simplify import simplify
from tensmith.runtime import host
from tensmith.runtime.artifact import Artifact, Code
from tensmith.runtime.threads import resolve_threads
from tensmith.schedule.steps import origins, schedule
from tensmith.targets.cpu.emit import emit
from tensmith.targets.cpu.storage import allocate
from tensmith.targets.cpu.toolchain import build_library, build_pool

log = logging.getLogger("tensmith")

PASSES = (
    simplify,
    fold_constants,
    simplify,  # again, with the masks and flags that folding has turned into literals
    share_subexpressions,
    fold_scales,
    pack_weights,
    fold_constants,
    simplify,
)


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    source: str


def build(graph: Graph, interface: Interface, options: Options, dump: Dump | None = None) -> Built:
    isa, dump = options.isa, dump or Dump(options.dump)
    machine = isa.machine(resolve_threads(options.threads))
    dump.write("imported.txt", partial(format_graph, graph))

    log.info("Folding and packing weights")
    for rewrite in PASSES:
        graph = everywhere(rewrite, graph)
        dump.write(f"{rewrite.__name__}.txt", partial(format_graph, graph))

    log.info("Generating kernels")
    plan = schedule(graph, machine)
    program = lower(plan, machine)
    dump.write("kernels.txt", lambda: "\n\n".join(map(format_kernel, program.kernels)))
    storage = allocate(program)
    extents = [extent for node in (*graph.inputs, *graph.outputs) for extent in node.shape]
    emitted = emit(program, storage, isa, list(map(origins, plan.steps)), extents)
    manifest = describe(interface, plan, program, storage, emitted.failures, options.threads)
    dump.write("plan.txt", partial(format_plan, manifest.steps))
    dump.write("model.c", lambda: emitted.source.text)

    log.info("Running the C compiler")
    library = build_library(emitted.source, isa.flags)
    code = Code(isa.name, host.system(), host.architecture(), isa.features, library, build_pool())
    return Built(Artifact(manifest, (code,), storage.weights), emitted.source.text)
