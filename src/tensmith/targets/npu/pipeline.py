"""The NPU target: recognise its operations, partition, quantise, and simulate on this CPU."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from tensmith.core.dtypes import FLOAT32, INT8
from tensmith.core.origin import Problem, refusal
from tensmith.core.progress import log
from tensmith.core.symbolic import typical
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node
from tensmith.graph.program import Entry, Program
from tensmith.passes.simplify import simplify
from tensmith.passes.unroll import MOST_ITERATIONS, unroll
from tensmith.quant.io import choose_scales
from tensmith.quant.layers import Layers
from tensmith.quant.quantiser import LARGE_ERROR, Quantiser
from tensmith.quant.recipe import Recipe
from tensmith.runtime.executable import Executable
from tensmith.runtime.manifest import Step
from tensmith.targets.cpu.pipeline import CpuCompiled, CpuTarget
from tensmith.targets.dump import Dump
from tensmith.targets.npu.devices import Npu
from tensmith.targets.npu.files import Delegated, require_whole, write_for_npu
from tensmith.targets.npu.operations import MOVES, Operation, recognise
from tensmith.targets.npu.partition import format_partition, partition
from tensmith.targets.npu.quantise import quantise_networks
from tensmith.targets.npu.simulation import simulate
from tensmith.targets.npu.suitability import Seen, delicate, too_coarse, unsuited_values
from tensmith.targets.target import Compiled, Export, Target


@dataclass(frozen=True)
class NpuTarget(Target):
    npu: Npu
    simulator: CpuTarget
    requires_full_delegation: bool = False
    first_passes = (unroll,)
    has_dynamic_sizes = False

    @property
    def name(self) -> str:
        return self.npu.name

    @property
    def quantiser(self) -> Quantiser:
        return NpuQuantiser(self.simulator.quantiser.machine, self.npu)

    def check_options(self, recipe: Recipe, has_data: bool, falls_back: bool) -> None:
        if recipe.precision != "int8":
            raise TensmithError(
                f"an NPU computes in int8, not in {recipe.precision}: set the precision to int8"
            )
        if not has_data:
            raise TensmithError("an NPU needs a fixed scale for each tensor: pass calibration data")
        if falls_back:
            raise TensmithError("a board has no PyTorch to fall back on: leave out fallback")

    def check_tools(self) -> None:
        self.simulator.check_tools()

    def check_entry(self, entry: Entry) -> None:
        graph = entry.graph
        for number in entry.updates:
            raise TensmithError(
                "a model for an NPU must change nothing, but this one updates "
                f"{[*entry.input_names, *entry.state][number]!r}: let it take that as an argument, "
                "and return the new value"
            )
        if graph.dimensions:
            names = ", ".join(dimension.name for dimension in graph.dimensions)
            raise TensmithError(f"an NPU needs fixed shapes, but these sizes are dynamic: {names}")
        if any(isinstance(node.op, ops.Quantize | ops.Dequantize) for node in graph.nodes):
            raise TensmithError(
                "the model is quantised already. An NPU has rules of its own for that: "
                "pass the float model, with calibration data"
            )
        loop = f"only a loop with a fixed trip count, up to {MOST_ITERATIONS}, can be unrolled"
        kernel = "it is a kernel for a CPU or a GPU"
        controls = [
            Problem(x.origins[0], kernel if isinstance(x.op, ops.Launch) else loop)
            for x in graph.nodes
            if isinstance(x.op, ops.Control)
        ]
        if controls:
            raise refusal("{count} cannot be written for an NPU", controls)

    def compile(self, program: Program, recipe: Recipe, dump: Dump) -> "NpuCompiled":
        log.info("Choosing regions for the NPU")
        (entry,) = program.entries.values()
        delegated = delegate(NpuLayers(entry), recipe, self.npu)
        if self.requires_full_delegation:
            require_whole(delegated.partition.left_on_cpu, "full delegation is required")
        dump.write("regions.txt", partial(format_partition, delegated.partition))
        activations = self.simulator.platform.isas[0].activations
        graph = simulate(delegated.partition, delegated.io_scales, activations)
        graph = dump.run([simplify], graph)
        exact = Recipe(range_check=recipe.range_check)
        simulation = self.simulator.compile(
            Program({entry.name: replace(entry, graph=graph)}), exact, dump
        )
        return NpuCompiled(program, recipe, self.npu, delegated, simulation)


@dataclass(frozen=True)
class NpuCompiled(Compiled):
    npu: Npu
    delegated: Delegated
    simulation: CpuCompiled

    def listing(self, entry: str) -> tuple[tuple[Step, ...], str]:
        return self.simulation.listing(entry)

    def load(self, entry: str) -> Executable:
        return self.simulation.load(entry)

    def export(self, request: Export) -> object:
        (entry,) = self.program.entries.values()
        names = [*entry.input_names, *entry.output_names]
        return write_for_npu(self.delegated, names, self.npu, request)


@dataclass(frozen=True)
class NpuQuantiser(Quantiser):
    """An NPU quantises more than layers, and what it does not take stays in float32."""

    npu: Npu
    halfway = None

    def layers(self, entry: Entry) -> Layers:
        return NpuLayers(entry)

    def simulate(self, layers: Layers, recipe: Recipe) -> Graph:
        if recipe.precision == "fp32" and not recipe.exceptions:
            return layers.graph
        delegated = delegate(layers, replace(recipe, int8_io=False), self.npu)
        return simulate(delegated.partition, {}, INT8)

    def costs(self, layers: Layers) -> Counter[str]:
        assert isinstance(layers, NpuLayers)
        costs = Counter[str]()
        for op in layers.operations:
            if op.kind and op.kind not in MOVES:
                costs[op.origins[0].module] += sum(typical(node.flops) for node in op.nodes)
        return costs

    def precisions(self, layers: Layers, recipe: Recipe) -> Iterable[tuple[str, str]]:
        return ((module, recipe.precision_of(module)) for module in self.costs(layers))

    def warnings(
        self, recipe: Recipe, is_idle: bool, error: Callable[[], float] | None
    ) -> Iterator[str]:
        if error and not (measured := error()) <= LARGE_ERROR:
            yield (
                f"With the NPU's one scale for each tensor, the error is {measured:.2g} on "
                "calibration data. Set max_error to leave the worst modules on the CPU."
            )


class NpuLayers(Layers):
    """With a graph's operations. Calibration watches every tensor that a region could hold."""

    def __init__(self, entry: Entry) -> None:
        self.operations = recognise(entry.graph)
        tensors = (x for op in self.operations if op.kind for x in (*op.reads, op.result))
        super().__init__(entry, dict.fromkeys(x for x in tensors if x.dtype == FLOAT32))


def delegate(layers: Layers, recipe: Recipe, npu: Npu) -> Delegated:
    assert isinstance(layers, NpuLayers)
    graph, operations = layers.graph, layers.operations
    seen = dict(_seen(layers, recipe))
    barred = dict(too_coarse(operations, seen))
    barred |= {op: reason for op in operations if (reason := _bar(op, recipe, seen))}
    barred = dict(delicate(operations, graph.outputs, barred)) | barred
    divided = partition(graph, operations, npu.rules, barred)
    networks = [region.network for region in divided.regions]
    quantise_networks(networks, seen, graph.outputs, npu.scales_linear_by_channel)
    # An input or output that a region touches has the region's scale, and so needs no rescaling.
    own = {node: x.scale for y in networks for node, x in (*y.inputs.items(), *y.outputs.items())}
    nodes = (*graph.inputs, *graph.outputs)
    chosen = choose_scales(layers.entry, recipe)
    return Delegated(divided, {n: own.get(nodes[n], scale) for n, scale in chosen.items()})


def _seen(layers: Layers, recipe: Recipe) -> Iterator[tuple[Node, Seen]]:
    axes = Counter(site.node for site in layers.readers)  # along which products sum
    for node, site in layers.watched.items():
        if profile := recipe.statistics.get(layers.names[site]):
            yield node, Seen(profile, axes[node] == 1)


def _bar(op: Operation, recipe: Recipe, seen: Mapping[Node, Seen]) -> str | None:
    if op.kind is None:
        return op.obstacle
    if any(recipe.keeps_float(origin.module) for origin in op.origins):
        return "keep_float names it"
    if recipe.precision_of(op.origins[0].module) != "int8":
        return "it stays in float32, to meet max_error"
    return unsuited_values(op, seen)
