"""Puts the scheduling decisions together, and gathers chains into the steps of a plan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensmith.core.machine import Machine
from tensmith.core.origin import Origin
from tensmith.core.shapes import Index, replaced
from tensmith.core.symbolic import Size, is_computed
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.ops.control import with_inner_nodes
from tensmith.graph.rewrite import rewrite
from tensmith.schedule.chains import Chain, form_chains
from tensmith.schedule.computed_sizes import after_bindings
from tensmith.schedule.fusion import fuse
from tensmith.schedule.in_place import Step, deferred_steps, find_heirs
from tensmith.schedule.layout import (
    READ_FROM_MEMORY,
    Layout,
    choose_layouts,
    is_written_by_pixel,
    row_major_nodes,
    spread_inputs,
)
from tensmith.schedule.overwriting import find_successors, overwritten_nodes
from tensmith.schedule.row_groups import group_rows


class CostFormula(NamedTuple):
    """Of a step, as formulas of the dynamic sizes, in the order of `tensmith_costs`."""

    flops: Size
    bytes: Size  # of the tensors that it reads and writes, each once
    weight_bytes: Size
    bits: int


@dataclass(frozen=True)
class Nesting:
    """A tensor is written straight into the padding or concatenation that would copy it."""

    container: Node
    corner: Index


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    layouts: Mapping[Node, Layout]
    nestings: Mapping[Node, Nesting]
    successors: Mapping[Node, Node]  # each of which may take the memory of its key
    steps: tuple[Step, ...]
    updates: Sequence[int]  # the number of the input that each of the last outputs replaces
    deferred: int  # how many of the last steps run in the commit


def schedule(graph: Graph, machine: Machine, updates: Sequence[int] = ()) -> Schedule:
    transposed = 0 if machine.is_scalar else len(graph.outputs) - len(updates)
    graph = _separate_outputs(_store_operands(spread_inputs(graph, machine)), transposed)
    graph = after_bindings(graph)
    layouts = choose_layouts(graph)
    chains = group_rows(form_chains(graph, *fuse(graph, layouts.stored), machine), layouts.of)
    steps = _gather_steps(graph, chains)
    last = dict.fromkeys(deferred_steps(graph, steps, updates))
    steps = (*(x for x in steps if x not in last), *last)
    nestings, successors = _nest(graph, chains), find_successors(graph)
    fixed = {*row_major_nodes(graph), *nestings, *successors, *successors.values()}
    successors |= {} if machine.is_scalar else find_heirs(steps, fixed, machine)
    return Schedule(graph, layouts.of, nestings, successors, steps, updates, len(last))


def corners(node: Node) -> list[Index]:
    """Where each of the first operands starts, if the node holds them as they are."""
    if isinstance(node.op, ops.Pad):
        return [tuple(low for low, _ in node.op.margins)]
    if isinstance(node.op, ops.Scatter):
        return [(0,) * node.rank]
    if not isinstance(node.op, ops.Concat):
        return []
    result = []
    start: Size = 0
    for part in node.operands:
        result.append(replaced((0,) * node.rank, node.op.axis, start))
        start = start + part.shape[node.op.axis]
    return result


def origins(chains: Sequence[Chain]) -> tuple[Origin, ...]:
    """The source operators behind some chains. Two calls on one line are still two."""
    stages = (stage for chain in chains for stage in chain.stages)
    nodes = list(with_inner_nodes(node for stage in stages for node in stage.nodes))
    work = [node for node in nodes if not _is_position(node)] or nodes
    return tuple({id(origin): origin for node in work for origin in node.origins}.values())


def _is_position(node: Node) -> bool:
    """It is only a loop's index, and unrelated operators share it."""
    return isinstance(node.op, ops.Reshape) and isinstance(node.operands[0].op, ops.Iota)


def _store_operands(graph: Graph) -> Graph:
    """Some operators read their operands from memory, where a literal is not."""

    def store(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if not isinstance(node.op, READ_FROM_MEMORY):
            return None
        is_virtual = [isinstance(x.op, ops.Literal | ops.Iota) for x in operands]
        pairs = zip(operands, is_virtual, strict=True)
        return builder.add(node.op, *(builder.apply("copy", x) if copy else x for x, copy in pairs))

    return rewrite(graph, store)


def _separate_outputs(graph: Graph, transposed: int = 0) -> Graph:
    """Gives each output a node, and so a buffer, of its own. The first few may be transposed."""
    builder = GraphBuilder.continuing(graph)
    builder.origins = (Origin("output"),)
    outputs: dict[Node, None] = {}
    for number, node in enumerate(graph.outputs):
        is_taken = node in outputs or isinstance(node.op, ops.Source | ops.Result)
        is_taken |= (
            number < transposed and node.op != ops.Dequantize() and is_written_by_pixel(node)
        )
        outputs[builder.apply("copy", node) if is_taken else node] = None
    return builder.finish(list(outputs), graph.dimensions, graph.conditions)


def _nest(graph: Graph, chains: Sequence[Chain]) -> dict[Node, Nesting]:
    plain, overwritten = row_major_nodes(graph), overwritten_nodes(graph)
    # The chain whose ring holds each stored node, or None if the node exists whole.
    rings = {
        stage.root: chain if stage.root in chain.rings else None
        for chain in chains
        for stage in chain.stages
    }
    nestings = {}
    for node, ring in rings.items():
        # A part may be written before a computed size, and so its place, is known.
        if isinstance(node.op, ops.Pad | ops.Concat) and not is_computed(node.type.size):
            for part, corner in zip(node.operands, corners(node), strict=False):
                is_free = part in rings and part not in plain and part not in nestings
                is_safe = node not in overwritten or part in overwritten
                if is_free and is_safe and rings[part] is ring:
                    nestings[part] = Nesting(node, corner)
    return nestings


def _gather_steps(graph: Graph, chains: Sequence[Chain]) -> tuple[Step, ...]:
    """A chain that only prepares or checks an operand for another shares its step."""
    readers: defaultdict[Node, set[int]] = defaultdict(set)
    for number, chain in enumerate(chains):
        for stage in chain.stages:
            checks = (x for y in stage.nodes for x in y.after if isinstance(x.op, ops.Checked))
            for node in (*stage.reads, *(x for x in checks if x not in stage.nodes)):
                readers[node].add(number)
    awaited = {earlier for node in graph.nodes for earlier in node.after}
    for node in reversed(graph.nodes):
        awaited.update(node.operands if node in awaited and isinstance(node.op, ops.View) else ())
    steps = {number: [chain] for number, chain in enumerate(chains)}
    for number, chain in enumerate(chains):
        root = chain.stages[-1].root
        is_minor = _only_moves_data(chain) or isinstance(root.op, ops.Checked)
        if is_minor and len(readers[root] - {number}) == len(readers[root]) == 1:
            (reader,) = readers[root]
            is_part = set(map(id, root.origins)) <= set(map(id, origins([chains[reader]])))
            may_wait = reader == number + 1 or all(
                awaited.isdisjoint(stage.nodes)
                for member in steps[number]
                for stage in member.stages
            )
            if is_part and may_wait:
                steps[reader][-1:-1] = steps.pop(number)
    return tuple(map(tuple, steps.values()))


def _only_moves_data(chain: Chain) -> bool:
    nodes = (node for stage in chain.stages for node in stage.nodes)
    return all(isinstance(node.op, ops.View | ops.Pad | ops.Words) for node in nodes)
