"""Joins stages with sliding windows into chains that run row by row.

For each row of a chain's last stage, every earlier stage computes only the rows that are newly
needed, into a ring in the thread's scratch. The tensors in between never exist whole, and so never
leave the core's own cache. The price is that each thread recomputes a few rows where it starts.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensmith.core.machine import Machine
from tensmith.core.symbolic import Size, product, typical
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node
from tensmith.schedule.fusion import Stage
from tensmith.schedule.layout import CONVOLUTIONS
from tensmith.schedule.ordering import Precedence, data_keeps_order

ROW_AXIS = 2
_LONGEST_CHAIN = 8
_NARROWEST_ROW = 12  # pixels; fewer would not fill register tiles
_CACHE_SHARE = 0.7  # of a core's cache, for weights and rings; the rest is for the rows in and out
_BYTES_PER_CYCLE = 8  # for a tensor that one stage writes and the next reads back
# A check is not among them, since a chain skips the rows that a stride passes over.
_MAPS = (ops.Elementwise, ops.Cast, ops.Quantize, ops.Dequantize)


@dataclass(frozen=True)
class Band:
    """The rows of a stage that row `y` of the last stage needs: `height` from `step*y + first`."""

    step: int
    first: Size
    height: int


@dataclass(frozen=True)
class Chain:
    stages: tuple[Stage, ...]

    @property
    def name(self) -> str:
        names = [stage.name for stage in self.stages if not stage.name.startswith("pad")]
        names = names or [self.stages[-1].name]
        precision = "_int8" * all(name.endswith("_int8") for name in names)
        return "_".join(name.removesuffix(precision) for name in names) + precision

    @property
    def rings(self) -> dict[Node, int]:
        """The tensors that never exist whole, and how many rows of each are kept."""
        return {
            stage.root: band.height
            for stage, band in zip(self.stages[:-1], self.bands, strict=False)
        }

    @property
    def bands(self) -> list[Band]:
        bands = [Band(1, 0, 1)]
        for stage in self.stages[:0:-1]:
            band, op = bands[-1], _window_node(stage).op
            if isinstance(op, ops.Pad):
                bands.append(Band(band.step, band.first - op.margins[ROW_AXIS][0], band.height))
            else:
                assert isinstance(op, ops.PackedConv | ops.DepthwiseConv | ops.Pool)
                step, reach = op.window.stride[0], op.window.reach[0]
                height = (band.height - 1) * step + reach
                bands.append(Band(band.step * step, band.first * step, height))
        return bands[::-1]


def form_chains(
    graph: Graph, stages: Sequence[Stage], precedence: Precedence[Stage], machine: Machine
) -> list[Chain]:
    """Every stage in one chain, most of them alone, in launch order."""
    readers = Counter(node for stage in stages for node in stage.reads)
    readers.update(graph.outputs)
    paths: dict[Node, list[Stage]] = {}  # by the root at their end
    tied = precedence.joined({})  # in which the stages of a path lead to each other
    images = {x.root for x in stages if x.anchor and isinstance(x.anchor.op, CONVOLUTIONS)}
    for stage in stages:
        if _maps_pixels(stage, images):
            paths[stage.root] = [stage]
        if not _runs_by_rows(stage):
            continue
        source = _window_node(stage).operands[0]
        readings = sum(node.operands.count(source) for node in stage.nodes)
        is_private = readers[source] == 1 and readings == 1
        if is_private and source in paths and _keeps_order([*paths[source], stage], tied):
            tied.add(stage, paths[source][-1:])
            paths[stage.root] = [*paths.pop(source), stage]
        else:
            paths[stage.root] = [stage]

    chains = {chain.stages[-1]: chain for path in paths.values() for chain in _cut(path, machine)}
    lasts = {stage: last for last, chain in chains.items() for stage in chain.stages}
    order = precedence.joined(lasts).arrange([s for s in stages if lasts.get(s, s) is s])
    return [chains.get(stage, Chain((stage,))) for stage in order]


def _keeps_order(path: Sequence[Stage], precedence: Precedence[Stage]) -> bool:
    """Whether the last stage of a path may be interleaved with the others."""
    outside = {later for stage in path[:-1] for later in precedence.later[stage]}.difference(path)
    nodes = [node for stage in path for node in stage.nodes]
    awaited = {earlier for node in path[-1].nodes for earlier in node.after}.intersection(nodes)
    return not precedence.leads(outside, path[-1]) and all(
        data_keeps_order(earlier, nodes) for earlier in awaited
    )


def _window_node(stage: Stage) -> Node:
    return stage.anchor or stage.root


def _runs_by_rows(stage: Stage) -> bool:
    node = _window_node(stage)
    by_tiles = isinstance(node.op, ops.WinogradConv | ops.IntegerWinogradConv)
    if node.rank != 4 or node.shape != stage.root.shape or by_tiles:
        return False
    if isinstance(node.op, ops.Pad):
        return node.op.margins[:ROW_AXIS] == ((0, 0),) * ROW_AXIS
    if isinstance(node.op, ops.PackedConv):
        return typical(node.shape[-1]) >= _NARROWEST_ROW
    return isinstance(node.op, ops.DepthwiseConv | ops.Pool)


def _maps_pixels(stage: Stage, images: Collection[Node]) -> bool:
    """Whether it only applies functions to some of these images, as a gate does.

    It can then start a chain. A convolution's result has channels last, so nothing is transposed.
    """
    root = stage.root
    if stage.anchor or stage.frame or root.rank != 4 or not isinstance(root.op, _MAPS):
        return False
    return all(
        x.shape == root.shape and (isinstance(x.op, _MAPS) if x in stage.nodes else x in images)
        for x in (*stage.reads, *stage.nodes)
        if product(x.shape[ROW_AXIS:]) != 1  # The rest have one value for a channel.
    )


def _cut(path: list[Stage], machine: Machine) -> list[Chain]:
    """The cheapest way to cut a path into chains."""
    best: list[tuple[float, int]] = [(0, 0)]  # for each prefix: its cost, and its last cut
    for stop in range(1, len(path) + 1):
        best.append(
            min(
                (best[start][0] + _overhead(Chain(tuple(path[start:stop])), machine), start)
                for start in range(max(0, stop - _LONGEST_CHAIN), stop)
            )
        )
    chains, stop = [], len(path)
    while stop:
        start = best[stop][1]
        chains.append(Chain(tuple(path[start:stop])))
        stop = start
    return chains


def _overhead(chain: Chain, machine: Machine) -> float:
    """Roughly the cycles that a chain spends on anything but its share of the arithmetic."""
    first, last = chain.stages[0], chain.stages[-1]
    if isinstance(last.root.op, ops.Pad):
        return 0 if first is last else float("inf")  # alone, it only fills a border
    cycles = _bytes(last.root) / _BYTES_PER_CYCLE
    if first is last:
        return cycles
    if isinstance(first.root.op, ops.Pad):
        cycles += _bytes(first.root) / (4 * _BYTES_PER_CYCLE)  # it copies, within the cache
    resident = 0.0
    for stage, band in zip(chain.stages, chain.bands, strict=True):
        node = _window_node(stage)
        rows = max(1, typical(node.shape[0] * node.shape[ROW_AXIS]))
        flops = typical(node.flops)
        # A microcontroller has one thread, which repeats nothing, and memory is what it lacks.
        repeated_rows = (
            0 if machine.is_scalar else max(0, band.height - band.step) * machine.threads
        )
        cycles += repeated_rows * flops / rows / (4 * machine.lanes)
        resident += sum(map(_bytes, node.operands[1:])) if stage.anchor else 0
        if not isinstance(node.op, ops.Pad) or stage is first:
            resident += band.height * _bytes(stage.root) / rows
    tasks = typical(last.root.shape[0] * last.root.shape[ROW_AXIS])
    if resident > _CACHE_SHARE * machine.cache_bytes or tasks < 2 * machine.threads:
        return float("inf")
    return cycles


def _bytes(node: Node) -> int:
    return typical(node.type.size) * node.dtype.itemsize
