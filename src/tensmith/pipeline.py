"""The way from a graph to an artifact, stage by stage. docs/architecture.md describes each."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from tensmith.core.dtypes import INT8
from tensmith.core.machine import Machine
from tensmith.core.symbolic import Size, bounds, total
from tensmith.graph.ir import Graph
from tensmith.graph.ops.tiles import TileProgram
from tensmith.graph.printer import format_graph
from tensmith.graph.rewrite import everywhere
from tensmith.kernel.ir import Procedure
from tensmith.kernel.printer import format_procedure
from tensmith.library.counting import count_bytes, find_sites
from tensmith.library.jit.lowering import lower_alone
from tensmith.library.lowering import lower
from tensmith.options import Options
from tensmith.passes.choose_winograd import choose_winograd
from tensmith.passes.fold_constants import fold_all_but_narrow_weights, fold_constants
from tensmith.passes.fold_scales import fold_scales
from tensmith.passes.lower_to_integers import lower_to_integers
from tensmith.passes.pack_weights import pack_weights
from tensmith.passes.share import share_subexpressions
from tensmith.passes.simplify import simplify
from tensmith.passes.unroll import unroll
from tensmith.quant.io import choose_scales, with_coded_ends
from tensmith.quant.layers import Layers
from tensmith.quant.quantise import quantise
from tensmith.quant.range_checks import check_ranges
from tensmith.quant.recipe import Recipe
from tensmith.runtime import instruments
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.manifest import Manifest
from tensmith.schedule.steps import CostFormula, schedule
from tensmith.targets.cpu.costs import costs_of
from tensmith.targets.cpu.describe import Interface, describe, describe_kernel, format_plan
from tensmith.targets.cpu.emit import emit
from tensmith.targets.cpu.generated import Generated, Variant
from tensmith.targets.cpu.isa import Isa
from tensmith.targets.cpu.peak import at_peak
from tensmith.targets.cpu.platform import platform_named
from tensmith.targets.cpu.storage import Storage, Weights, allocate
from tensmith.targets.dump import Dump
from tensmith.targets.npu.files import Delegated, require_whole
from tensmith.targets.npu.partition import format_partition
from tensmith.targets.npu.pipeline import NpuLayers, check_delegable, delegate
from tensmith.targets.npu.simulation import simulate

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
        partial(lower_to_integers, codes=machine.codes),
        partial(choose_winograd, machine=machine),
        partial(pack_weights, machine=machine),
        fold_constants,
        simplify,
    )


@dataclass(frozen=True)
class Built:
    generated: Generated  # for the target
    artifact: Artifact  # for this machine
    delegated: Delegated | None = None  # of which those two are then a simulation

    @property
    def source(self) -> str:
        return self.generated.variants[0].code.source.text


def build(graph: Graph, interface: Interface, options: Options, dump: Dump | None = None) -> Built:
    dump = dump or Dump(options.dump)
    return finish(prepare(graph, options, dump), interface, options, dump)


def prepare(graph: Graph, options: Options, dump: Dump) -> Graph:
    dump.write("imported.txt", partial(format_graph, graph))
    log.info("Folding weights")
    if not options.npu:
        return _run(FIRST_PASSES, graph, dump)
    graph = _run((unroll, *FIRST_PASSES), graph, dump)
    check_delegable(graph)
    return graph


def layers_of(graph: Graph, options: Options) -> Layers:
    """What calibration has to watch."""
    return NpuLayers(graph) if options.npu else Layers(graph)


def narrow(layers: Layers, recipe: Recipe, options: Options) -> Graph:
    """A graph that means what a build with this recipe computes, for trials of its error."""
    if options.npu and (recipe.precision != "fp32" or recipe.exceptions):
        return simulate(delegate(layers, recipe, options.npu, {}).partition, {}, INT8)
    return quantise(layers.graph, recipe, options.target.isas[0].machine(1), layers)


def finish(graph: Graph, interface: Interface, options: Options, dump: Dump) -> Built:
    """Between `prepare` and this, calibration may complete the options' recipe."""
    delegated = None
    if options.npu:
        log.info("Choosing regions for the NPU")
        ends = interface.plain_ends(graph) if options.recipe.int8_ends else {}
        delegated = delegate(NpuLayers(graph), options.recipe, options.npu, ends)
        if options.requires_full_delegation:
            require_whole(delegated.partition.left_on_cpu, "full delegation is required")
        dump.write("regions.txt", partial(format_partition, delegated.partition))
        graph = simulate(delegated.partition, delegated.ends, options.target.isas[0].codes)
        graph, options = _run([simplify], graph, dump), replace(options, recipe=Recipe())
    generated = here = generate(graph, interface, options, dump)
    if not options.target.runs_here:
        here = generate(graph, interface, replace(options, target=options.target.stand_in()))
    log.info("Running the C compiler")
    return Built(generated, here.artifact_for_here(), delegated)


def generate(
    graph: Graph,
    interface: Interface,
    options: Options,
    dump: Dump | None = None,
    takes_codes: bool = False,
) -> Generated:
    """A variant for each of the target's instruction sets that the model has a use for."""
    dump, target, recipe = dump or Dump(None), options.target, options.recipe
    ends = interface.plain_ends(graph) if recipe.int8_ends else {}
    scales = choose_scales(graph, recipe.profiles, ends) if ends else {}
    coded_inputs = {x: scales[n] for n, x in enumerate(graph.inputs) if n in scales}
    weights, variants, manifests = Weights(), list[Variant](), list[Manifest]()
    isas = list(target.isas)
    while isas:
        machine = isas[0].machine(target.threads(options.threads))
        log.info("Packing weights")
        final = quantise(graph, recipe, machine, inputs=coded_inputs)  # but not inside loops
        final = with_coded_ends(final, scales, takes_codes) if scales else final
        dump.write("quantise.txt", partial(format_graph, final))
        final = _run([check_ranges] * options.range_check, final, dump)
        final = _run(last_passes(machine), final, dump)

        log.info("Generating kernels")
        plan = schedule(final, machine)
        program = lower(plan, machine, options.tile_ranks)
        dump.write("kernels.txt", partial(format_procedure, program))
        isa = isas[0].least_for(program)
        isas = [other for other in isas[1:] if not set(other.features) >= set(isa.features)]
        storage = allocate(program, weights)
        extents = [extent for node in (*final.inputs, *final.outputs) for extent in node.shape]
        costs, failures = costs_of(plan, program), variants[-1].code.failures if variants else ()
        manifests.append(describe(interface, plan, program, storage, costs, (), options.threads))
        variant = _emit(program, storage, weights, isa, manifests[-1], extents, costs, failures)
        dump.write("plan.txt", partial(format_plan, manifests[-1].steps))
        dump.write("model.c", partial(str, variant.code.source.text))
        peak = tuple(at_peak(program, storage)) if target.part else ()
        variants.append(replace(variant, peak=peak))

    manifest = replace(manifests[0], failures=variants[-1].code.failures)
    sizes = tuple(bounds(x.bytes)[1] for x in (*program.inputs, *program.outputs))
    stated = scales if takes_codes else {}
    return Generated(target, manifest, tuple(variants), weights.joined(), sizes, stated)


def build_kernel(tile_program: TileProgram, changing: Collection[int]) -> Artifact:
    """A user's kernel by itself, for this machine. It joins the way above at the kernel IR."""
    target, weights = platform_named("native"), Weights()
    (isa,) = target.isas
    program = lower_alone(tile_program, isa.machine(target.threads(None)), changing)
    storage = allocate(program, weights)
    manifest = describe_kernel(tile_program, storage, program.may_not_end)
    costs = [CostFormula(0, total(x.bytes for x in program.inputs), 0, 32)]
    variant = _emit(program, storage, weights, isa, manifest, (), costs, ())
    manifest = replace(manifest, failures=variant.code.failures)
    return Generated(target, manifest, (variant,), weights.joined(), ()).artifact_for_here()


def _emit(
    program: Procedure,
    storage: Storage,
    weights: Weights,
    isa: Isa,
    manifest: Manifest,
    extents: Sequence[Size],
    costs: Sequence[CostFormula],
    failures: Sequence[str],
) -> Variant:
    """The C, and whatever an instrument wants of it."""
    sources = [step.origins for step in manifest.steps]
    variant = Variant(
        emit(program, storage, isa, sources, extents, costs, failures), manifest.plan, ()
    )
    if (listing := instruments.listing()) and not listing.gpu:
        names = [step.label(number) for number, step in enumerate(manifest.steps)]
        listing.add(names, find_sites(program, sources))
    if not instruments.counts_bytes():
        return variant
    sites = tuple(find_sites(program, sources))
    twin = count_bytes(program, sources, sites, isa.machine(1))
    code = emit(twin, allocate(twin, weights), isa, sources, extents, costs, variant.code.failures)
    return replace(variant, counting=(code, sites))


def _run(passes: Iterable[Pass], graph: Graph, dump: Dump) -> Graph:
    for rewrite in passes:
        graph = everywhere(rewrite, graph)
        name = getattr(rewrite, "func", rewrite).__name__
        dump.write(f"{name}.txt", partial(format_graph, graph))
    return graph
