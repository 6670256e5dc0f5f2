"""The way from a float graph to regions for an NPU: recognise, partition, quantise."""

from collections import Counter
from collections.abc import Iterator, Mapping

from tensmith.core.dtypes import FLOAT32
from tensmith.core.origin import Problem, refusal
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node
from tensmith.passes.unroll import MOST_TURNS
from tensmith.quant.io import choose_scales
from tensmith.quant.layers import Layers
from tensmith.quant.recipe import Recipe
from tensmith.targets.npu.devices import Npu
from tensmith.targets.npu.files import Delegated
from tensmith.targets.npu.operations import Operation, recognise
from tensmith.targets.npu.partition import partition
from tensmith.targets.npu.quantise import quantise_networks
from tensmith.targets.npu.suitability import Seen, delicate, unsuited_values


def check_delegable(graph: Graph) -> None:
    if graph.dimensions:
        names = ", ".join(dimension.name for dimension in graph.dimensions)
        raise TensmithError(f"an NPU needs fixed shapes, but these sizes are dynamic: {names}")
    if any(isinstance(node.op, ops.Quantize | ops.Dequantize) for node in graph.nodes):
        raise TensmithError(
            "the model is quantised already. An NPU has rules of its own for that: "
            "pass the float model, with calibration data"
        )
    reason = (
        f"only a loop with a fixed number of turns, of {MOST_TURNS} at the most, can be unrolled"
    )
    controls = [
        Problem(
            x.origins[0],
            "it is a kernel for a CPU or a GPU" if isinstance(x.op, ops.Launch) else reason,
        )
        for x in graph.nodes
        if isinstance(x.op, ops.Control)
    ]
    if controls:
        raise refusal("{count} cannot be written for an NPU", controls)


class NpuLayers(Layers):
    """With a graph's operations. Calibration watches every tensor that a region could hold."""

    def __init__(self, graph: Graph) -> None:
        self.operations = recognise(graph)
        ends = (x for op in self.operations if op.kind for x in (*op.reads, op.result))
        super().__init__(graph, dict.fromkeys(x for x in ends if x.dtype == FLOAT32))


def delegate(layers: Layers, recipe: Recipe, npu: Npu, coded_ends: Mapping[int, str]) -> Delegated:
    """`coded_ends` names the inputs and outputs that are to be int8, by their position."""
    assert isinstance(layers, NpuLayers)
    graph, operations = layers.graph, layers.operations
    seen = dict(_seen(layers, recipe))
    barred = dict(delicate(operations, graph.outputs))
    barred |= {op: reason for op in operations if (reason := _bar(op, recipe, seen))}
    divided = partition(graph, operations, npu.rules, barred)
    networks = [region.network for region in divided.regions]
    quantise_networks(networks, seen, graph.outputs, npu.scales_linear_by_channel)
    # An end that a region touches has that region's scale, so that nothing stands between them.
    own = {node: x.scale for y in networks for node, x in (*y.inputs.items(), *y.outputs.items())}
    nodes = (*graph.inputs, *graph.outputs)
    chosen = choose_scales(graph, recipe.profiles, coded_ends)
    return Delegated(divided, {n: own.get(nodes[n], scale) for n, scale in chosen.items()})


def _seen(layers: Layers, recipe: Recipe) -> Iterator[tuple[Node, Seen]]:
    axes = Counter(site.node for site in layers.readers)  # along which products sum
    for node, site in layers.watched.items():
        if profile := recipe.profiles.get(layers.names[site]):
            yield node, Seen(profile, axes[node] == 1)


def _bar(op: Operation, recipe: Recipe, seen: Mapping[Node, Seen]) -> str | None:
    if op.kind is None:
        return op.obstacle
    if any(recipe.keeps_float(origin.module) for origin in op.origins):
        return "keep_float names it"
    if recipe.precision_of(op.origins[0].module) != "int8":
        return "it stays in float32, to meet max_error"
    return unsuited_values(op, seen)
