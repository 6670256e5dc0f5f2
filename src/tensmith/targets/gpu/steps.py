"""A stage as a step of the plan: its name, its origins, and what it computes and moves."""

from tensmith.core.symbolic import Size, bounds, minimum, total, typical
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops.control import with_inner_nodes
from tensmith.runtime.manifest import Step
from tensmith.schedule.fusion import Stage
from tensmith.schedule.steps import CostFormula
from tensmith.targets.gpu.calls import FusedAttention, PaddedConv, Product

_CALLS: dict[type, str] = {Product: "matmul", PaddedConv: "conv", FusedAttention: "attention"}


def name_of(stage: Stage) -> str:
    return _CALLS.get(type(stage.root.op)) or stage.name


def step_of(stage: Stage, work: CostFormula) -> Step:
    origins = {id(origin): origin for x in with_inner_nodes(stage.nodes) for origin in x.origins}
    return Step(
        name_of(stage), tuple(origins.values()), bounds(work.flops)[1], bounds(work.bytes)[1]
    )


def work_of(stage: Stage) -> CostFormula:
    read = {
        node: _elements_read(node, stage) * node.dtype.itemsize
        for node in stage.reads
        if not isinstance(node.op, ops.Literal | ops.Iota)
    }
    weights = total(size for node, size in read.items() if isinstance(node.op, ops.Constant))
    moved = total(read.values()) + stage.root.type.size * stage.root.dtype.itemsize
    heaviest = max(stage.nodes, key=lambda node: typical(node.flops))
    bits = max(8 * heaviest.dtype.itemsize, 16 if type(heaviest.op) in _CALLS else 32)
    return CostFormula(total(node.flops for node in stage.nodes), moved, weights, bits)


def _elements_read(node: Node, stage: Stage) -> Size:
    """The elements that a stage reads of a tensor: all, unless it only gathers or slices."""
    readers = [x for x in stage.nodes if node in x.operands]
    picked = total(
        _elements_read(x, stage)
        if isinstance(x.op, ops.Cast) and x is not stage.root
        else (x if isinstance(x.op, ops.Gather | ops.Slice) else node).type.size
        for x in readers
    )
    return minimum(picked, node.type.size)
