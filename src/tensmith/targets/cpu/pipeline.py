"""The CPU target: quantise, pack, schedule, lower, write C and run the C compiler."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensmith.core.machine import Machine
from tensmith.core.progress import log
from tensmith.core.symbolic import Size, bounds, total
from tensmith.errors import TensmithError
from tensmith.graph.ops.tiles import TileProgram
from tensmith.graph.program import Entry, Program
from tensmith.kernel.ir import Procedure
from tensmith.library.counting import count_bytes, find_sites
from tensmith.library.jit.lowering import lower_alone
from tensmith.library.lowering import lower
from tensmith.passes.choose_winograd import choose_winograd
from tensmith.passes.fold_constants import fold_constants
from tensmith.passes.lower_to_integers import lower_to_integers
from tensmith.passes.pack_weights import pack_weights
from tensmith.passes.simplify import simplify
from tensmith.quant.io import choose_scales, with_int8_io
from tensmith.quant.quantise import quantise
from tensmith.quant.quantiser import Quantiser
from tensmith.quant.range_checks import check_ranges
from tensmith.quant.recipe import Recipe
from tensmith.runtime import instruments
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.manifest import Manifest, Step
from tensmith.schedule.steps import CostFormula, schedule
from tensmith.targets.c.export import export_c
from tensmith.targets.cpu.compilers import compiler_for, find_compiler
from tensmith.targets.cpu.costs import costs_of
from tensmith.targets.cpu.describe import describe, describe_kernel
from tensmith.targets.cpu.emit import emit
from tensmith.targets.cpu.generated import Generated, Variant
from tensmith.targets.cpu.isa import Isa
from tensmith.targets.cpu.peak import at_peak
from tensmith.targets.cpu.platform import Platform, platform_named
from tensmith.targets.cpu.storage import Storage, Weights, allocate
from tensmith.targets.dump import Dump, Pass
from tensmith.targets.target import Compiled, Export, Target


def last_passes(machine: Machine) -> tuple[Pass, ...]:
    return (
        partial(lower_to_integers, activations=machine.activations),
        partial(choose_winograd, machine=machine),
        partial(pack_weights, machine=machine),
        fold_constants,
        simplify,
    )


@dataclass(frozen=True)
class CpuTarget(Target):
    platform: Platform
    threads: int | None = None  # None leaves it to the machine that runs the model
    tile_rank: int = 0  # see `Machine`

    @property
    def name(self) -> str:
        return self.platform.name

    @property
    def quantiser(self) -> Quantiser:
        return Quantiser(self.platform.isas[0].machine(1))

    def check_tools(self) -> None:
        find_compiler()
        compiler_for(self.platform)

    def compile(self, program: Program, recipe: Recipe, dump: Dump) -> "CpuCompiled":
        generated = {x.name: self.generate(x, recipe, dump) for x in program.entries.values()}
        here = generated
        if not self.platform.runs_here:
            stand_in = replace(self, platform=self.platform.stand_in())
            here = {x.name: stand_in.generate(x, recipe) for x in program.entries.values()}
        log.info("Running the C compiler")
        loadable = {name: x.artifact_for_here() for name, x in here.items()}
        return CpuCompiled(program, recipe, self, generated, loadable)

    def generate(
        self, entry: Entry, recipe: Recipe, dump: Dump | None = None, takes_int8: bool = False
    ) -> Generated:
        """A variant for each of the platform's instruction sets that the entry has a use for."""
        dump, platform, graph = dump or Dump(None), self.platform, entry.graph
        scales = choose_scales(entry, recipe)
        int8_inputs = {x: scales[n] for n, x in enumerate(graph.inputs) if n in scales}
        weights, variants, manifests = Weights(), list[Variant](), list[Manifest]()
        isas = list(platform.isas)
        while isas:
            machine = isas[0].machine(platform.threads(self.threads))
            machine = replace(machine, tile_rank=self.tile_rank)
            log.info("Packing weights")
            final = quantise(entry, recipe, machine, inputs=int8_inputs)  # but not inside loops
            final = dump.graph("quantise", with_int8_io(final, scales, takes_int8))
            final = dump.run((*[check_ranges] * recipe.range_check, *last_passes(machine)), final)

            log.info("Generating kernels")
            plan = schedule(final, machine)
            code = dump.procedure(lower(plan, machine))
            isa = isas[0].least_for(code)
            isas = [other for other in isas[1:] if not set(other.features) >= set(isa.features)]
            storage = allocate(code, weights)
            extents = [extent for node in (*final.inputs, *final.outputs) for extent in node.shape]
            costs, failures = costs_of(plan, code), variants[-1].code.failures if variants else ()
            manifests.append(describe(entry, plan, code, storage, costs, (), self.threads))
            variant = _emit(code, storage, weights, isa, manifests[-1], extents, costs, failures)
            dump.plan(manifests[-1].steps)
            dump.write("model.c", partial(str, variant.code.source.text))
            peak = tuple(at_peak(code, storage)) if platform.part else ()
            variants.append(replace(variant, peak=peak))

        manifest = replace(manifests[0], failures=variants[-1].code.failures)
        sizes = tuple(bounds(x.bytes)[1] for x in (*code.inputs, *code.outputs))
        stated = scales if takes_int8 else {}
        return Generated(platform, manifest, tuple(variants), weights.joined(), sizes, stated)


@dataclass(frozen=True)
class CpuCompiled(Compiled):
    target: CpuTarget
    generated: Mapping[str, Generated]  # for the target
    loadable: Mapping[str, Artifact]  # for this machine

    def source(self, entry: str) -> str:
        return self.generated[entry].variants[0].code.source.text

    def steps(self, entry: str) -> tuple[Step, ...]:
        return self.generated[entry].manifest.steps

    def load(self, entry: str) -> Executable:
        return Executable(self.loadable[entry], self.target.threads)

    def artifact(self) -> Artifact:
        if self.target.platform.part:
            raise TensmithError(
                f"{self.target.name} cannot load a .tsm file: use export('model.c')"
            )
        ((name, entry),) = self.program.entries.items()
        is_same = self.target.name == "native"
        artifact = self.loadable[name] if is_same else self.generated[name].artifact()
        return replace(
            artifact, state=tuple(self.program.state[x]().tobytes() for x in entry.state)
        )

    def export(self, request: Export) -> object:
        ((name, entry),) = self.program.entries.items()

        def generate(platform: Platform) -> Generated:
            """C programs get int8 inputs and outputs as they are, with no conversion."""
            if platform is self.target.platform and not self.recipe.int8_io:
                return self.generated[name]
            target = replace(self.target, platform=platform)
            return target.generate(entry, self.recipe, takes_int8=True)

        state = [self.program.state[x]() for x in entry.state]
        return export_c(generate, self.target.platform, state, request)


def compile_kernel(tile_program: TileProgram, changing: Collection[int]) -> Artifact:
    """A user's kernel by itself, for this machine. It joins the way above at the kernel IR."""
    platform, weights = platform_named("native"), Weights()
    (isa,) = platform.isas
    machine = isa.machine(platform.threads(None))
    code = Dump(None).procedure(lower_alone(tile_program, machine, changing))
    storage = allocate(code, weights)
    manifest = describe_kernel(tile_program, storage, code.may_not_end)
    costs = [CostFormula(0, total(x.bytes for x in code.inputs), 0, 32)]
    variant = _emit(code, storage, weights, isa, manifest, (), costs, ())
    manifest = replace(manifest, failures=variant.code.failures)
    return Generated(platform, manifest, (variant,), weights.joined(), ()).artifact_for_here()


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
