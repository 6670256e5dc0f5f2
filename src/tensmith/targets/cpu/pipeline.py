"""The CPU target: quantise, pack, schedule, lower, write C and run the C compiler."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensmith.core.constants import Weight
from tensmith.core.dtypes import Array
from tensmith.core.machine import Machine
from tensmith.core.progress import log
from tensmith.core.symbolic import Size, total
from tensmith.core.trees import FORWARD, Tree
from tensmith.errors import TensmithError
from tensmith.graph.ops.tiles import TileProgram
from tensmith.graph.program import Entry, Program
from tensmith.kernel.ir import Procedure
from tensmith.library.counting import count_bytes, find_sites
from tensmith.library.jit.lowering import lower_alone
from tensmith.library.lowering import lower
from tensmith.passes.as_pairs import as_pairs
from tensmith.passes.bound_attention import bound_attention
from tensmith.passes.choose_winograd import choose_integer_winograd, choose_winograd
from tensmith.passes.defer_upsampling import defer_upsampling
from tensmith.passes.find_sigmoids import find_sigmoids
from tensmith.passes.fold_constants import fold_packing
from tensmith.passes.hoist_slices import hoist_slices
from tensmith.passes.hoist_updates import hoist_updates
from tensmith.passes.interleave import interleave_pairs
from tensmith.passes.join_products import join_products
from tensmith.passes.keep_narrow_weights import keep_narrow_weights
from tensmith.passes.lower_to_integers import lower_to_integers
from tensmith.passes.pack_weights import pack_weights
from tensmith.passes.recompute import recompute_cheap_values
from tensmith.passes.rotate_halves import rotate_halves
from tensmith.passes.simplify import simplify
from tensmith.passes.split_fourier import split_fourier
from tensmith.passes.split_reductions import split_reductions
from tensmith.passes.update_in_place import update_in_place
from tensmith.quant.io import choose_scales, with_int8_io
from tensmith.quant.quantise import quantise
from tensmith.quant.quantiser import Quantiser
from tensmith.quant.range_checks import check_ranges
from tensmith.quant.recipe import Recipe
from tensmith.runtime import instruments
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.manifest import Signature, Step, TensorSpec
from tensmith.runtime.threads import resolve_threads
from tensmith.schedule.computed_sizes import refuse_unbounded, with_extents_output
from tensmith.schedule.steps import CostFormula, schedule
from tensmith.targets.c.export import export_c
from tensmith.targets.cpu.compilers import compiler_for, find_compiler
from tensmith.targets.cpu.costs import costs_of
from tensmith.targets.cpu.describe import largest, plan_of, signature_of, steps_of
from tensmith.targets.cpu.emit import emit
from tensmith.targets.cpu.generated import Generated, Variant
from tensmith.targets.cpu.isa import Isa, native_isa
from tensmith.targets.cpu.peak import at_peak
from tensmith.targets.cpu.platform import Platform, platform_named
from tensmith.targets.cpu.polling import has_long_branch
from tensmith.targets.cpu.storage import allocate
from tensmith.targets.cpu.weights import WeightTable
from tensmith.targets.dump import Dump, Pass
from tensmith.targets.target import Compiled, Export, Target


def last_passes(machine: Machine) -> tuple[Pass, ...]:
    return (
        find_sigmoids,
        partial(lower_to_integers, activations=machine.activations),
        hoist_slices,
        join_products,
        rotate_halves,
        bound_attention,
        as_pairs,
        partial(split_fourier, machine=machine),
        keep_narrow_weights,
        *[split_reductions] * (not machine.is_scalar),
        partial(choose_winograd, machine=machine),
        partial(pack_weights, machine=machine),
        fold_packing,
        partial(choose_integer_winograd, machine=machine),
        simplify,
        interleave_pairs,
        hoist_updates,
        recompute_cheap_values,
    )


@dataclass(frozen=True)
class CpuTarget(Target):
    platform: Platform
    threads: int | None = None  # None leaves it to the machine that runs the model
    tile_rank: int = 0  # see `Machine`
    draws: bool = True  # Without it, a fallback leaves random numbers to PyTorch.
    computes_sizes = True
    further_passes = (defer_upsampling,)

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
        for entry in here.values():
            entry.for_here()
        return CpuCompiled(program, recipe, self, generated, here)

    def generate(
        self, entry: Entry, recipe: Recipe, dump: Dump | None = None, takes_int8: bool = False
    ) -> Generated:
        """A variant for each of the platform's instruction sets that the entry has a use for."""
        dump, platform, scales = dump or Dump(None), self.platform, choose_scales(entry, recipe)
        int8_inputs = {x: scales[n] for n, x in enumerate(entry.graph.inputs) if n in scales}
        variants, isas, may_not_end = list[Variant](), list(platform.isas), False
        failures: Sequence[str] = ()
        while isas:
            machine = isas[0].machine(platform.threads(self.threads))
            machine = replace(machine, tile_rank=self.tile_rank)
            log.info("Packing weights")
            graph = quantise(entry, recipe, machine, inputs=int8_inputs)
            graph = dump.graph("quantise", with_int8_io(graph, scales, takes_int8))
            graph = seen = with_extents_output(graph, len(entry.output_names))
            graph = dump.run((*[check_ranges] * recipe.range_check, *last_passes(machine)), graph)
            if platform.part:
                refuse_unbounded(graph, platform.name)
            graph = dump.graph("update_in_place", update_in_place(graph, entry.updates))

            log.info("Generating kernels")
            plan = schedule(graph, machine, entry.updates)
            code = dump.procedure(lower(plan, machine))
            isa = isas[0].least_for(code)
            isas = [other for other in isas[1:] if not set(other.features) >= set(isa.features)]
            tensors = (*seen.inputs, *seen.outputs[: len(code.outputs)])
            extents, costs = [n for node in tensors for n in node.shape], costs_of(plan, code)
            variant = build_variant(code, isa, steps_of(plan, costs), extents, costs, failures)
            dump.plan(variant.plan.steps)
            dump.write("model.c", partial(str, variant.code.source.text))
            variants.append(replace(variant, peak=tuple(at_peak(code)) if platform.part else ()))
            failures = variant.code.failures
            may_not_end |= code.may_not_end or has_long_branch(code)

        signature = signature_of(entry, seen, failures, may_not_end)
        sizes = tuple(largest(x.bytes) for x in (*code.inputs, *code.outputs))
        return Generated(platform, signature, tuple(variants), sizes, scales if takes_int8 else {})


@dataclass(frozen=True)
class CpuCompiled(Compiled):
    target: CpuTarget
    generated: Mapping[str, Generated]  # for the target
    here: Mapping[str, Generated]  # the same, unless this machine cannot run that

    def listing(self, entry: str) -> tuple[tuple[Step, ...], str]:
        best = self.generated[entry].variants[0]
        return best.plan.steps, best.code.source.text

    def load(self, entry: str) -> Executable:
        return Executable(Artifact({FORWARD: self.here[entry].for_here()}), self.target.threads)

    def repacked(self, changed: Collection[Weight]) -> "CpuCompiled | None":
        if not all(weight.keeps_code() for weight in changed):
            return None
        generated = here = {name: x.repacked(changed) for name, x in self.generated.items()}
        if self.here is not self.generated:
            here = {name: x.repacked(changed) for name, x in self.here.items()}
        return replace(self, generated=generated, here=here)

    def joined(self, other: Compiled) -> "CpuCompiled":
        assert isinstance(other, CpuCompiled)
        generated, here = {**self.generated, **other.generated}, {**self.here, **other.here}
        return replace(
            self, program=self.program.joined(other.program), generated=generated, here=here
        )

    def artifact(self) -> Artifact:
        if self.target.platform.part:
            raise TensmithError(
                f"{self.target.name} cannot load a .tsm file: use export('model.c')"
            )
        entries = {name: x.for_platform() for name, x in self.generated.items()}
        return Artifact(entries, self._state(), self.target.threads)

    def export(self, request: Export) -> object:
        def generate(platform: Platform) -> Mapping[str, Generated]:
            """C programs get int8 inputs and outputs as they are, with no conversion."""
            if platform is self.target.platform and not self.recipe.int8_io:
                return self.generated
            target, entries = replace(self.target, platform=platform), self.program.entries
            return {k: target.generate(x, self.recipe, takes_int8=True) for k, x in entries.items()}

        return export_c(generate, self.target.platform, self._state(), self.target.threads, request)

    def _state(self) -> dict[str, Array]:
        names = (name for entry in self.program.entries.values() for name in entry.state)
        return {name: self.program.state[name]() for name in names}


def load_procedure(
    code: Procedure,
    signature: Signature,
    steps: Sequence[Step],
    costs: Sequence[CostFormula],
    threads: int | None = None,
) -> Executable:
    """Kernels that join the way above at the kernel IR, as a user's do, for this machine."""
    platform = platform_named("native")
    extents = [n for spec in (*signature.inputs, *signature.outputs) for n in map(int, spec.shape)]
    variant = build_variant(Dump(None).procedure(code), platform.isas[0], steps, extents, costs)
    signature = replace(signature, failures=variant.code.failures, may_not_end=code.may_not_end)
    entry = Generated(platform, signature, (variant,)).for_here()
    return Executable(Artifact({FORWARD: entry}), threads)


def load_kernel(program: TileProgram, changing: Collection[int]) -> Executable:
    """A user's kernel by itself. Its caller gives the sizes."""
    code = lower_alone(program, native_isa().machine(resolve_threads(None)), changing)
    arrays = tuple(TensorSpec(x.name, x.dtype.name, ()) for x in program.arrays)
    signature = Signature(arrays, (), Tree("dict"), Tree("tuple"))
    costs = [CostFormula(0, total(x.bytes for x in code.inputs), 0, 32)]
    return load_procedure(code, signature, [Step(program.name, (program.origin,), 0, 0)], costs)


def build_variant(
    code: Procedure,
    isa: Isa,
    steps: Sequence[Step],
    extents: Sequence[Size],
    costs: Sequence[CostFormula],
    failures: Sequence[str] = (),
) -> Variant:
    """The C and the packed weights, and whatever an instrument wants of them."""
    storage, sources = allocate(code), [step.origins for step in steps]
    emitted = emit(code, storage, isa, sources, extents, costs, failures)
    weights = WeightTable.of([code.constants[buffer] for buffer in storage.weights])
    variant = Variant(emitted, plan_of(steps, storage), weights)
    if (listing := instruments.listing()) and not listing.gpu:
        listing.add([x.label(number) for number, x in enumerate(steps)], find_sites(code, sources))
    if not instruments.counts_bytes():
        return variant
    sites = tuple(find_sites(code, sources))
    twin = count_bytes(code, sources, sites, isa.machine(1))
    counting = emit(twin, allocate(twin), isa, sources, extents, costs, emitted.failures)
    return replace(variant, counting=(counting, sites))
