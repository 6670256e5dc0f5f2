"""What each step of a plan computes and moves, as formulas of the dynamic sizes."""

from collections.abc import Sequence

from tensmith.core.symbolic import Size, maximum, total, typical
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.kernel import ir
from tensmith.schedule.chains import Chain
from tensmith.schedule.steps import CostFormula, Schedule
from tensmith.targets.cpu.kernels import tensors_of


def costs_of(plan: Schedule, program: ir.Procedure) -> list[CostFormula]:
    pairs = zip(plan.steps, program.steps, strict=True)
    return [_cost(chains, launches, plan, program) for chains, launches in pairs]


def _cost(
    chains: Sequence[Chain], launches: Sequence[ir.Launch], plan: Schedule, program: ir.Procedure
) -> CostFormula:
    nodes = list(
        dict.fromkeys(x for chain in chains for stage in chain.stages for x in stage.nodes)
    )
    tensors = dict.fromkeys(x for kernel in ir.kernels_in(launches) for x in tensors_of(kernel))
    untouched = _untouched(nodes, plan) if tensors else {}
    traffic = total(x.bytes for x in tensors) - total(untouched.values())
    weights = total(x.bytes for x in tensors if x in program.constants) - total(
        size for node, size in untouched.items() if isinstance(node.op, ops.Constant)
    )
    heaviest = max(nodes, key=lambda node: typical(node.flops))
    return CostFormula(
        total(x.flops for x in nodes), maximum(traffic, 0), maximum(weights, 0), _bits(heaviest)
    )


def _untouched(nodes: Sequence[Node], plan: Schedule) -> dict[Node, Size]:
    """The bytes that a step leaves alone, of a table that it picks from or a tensor it fills."""
    inside, touched = set(nodes), dict[Node, Size]()
    for node in nodes:
        for position, x in enumerate(node.operands):
            is_picked = isinstance(node.op, ops.Gather | ops.Slice) and position == 0
            if isinstance(node.op, ops.WriteRows) and position == 0:
                touched[x] = node.operands[1].type.size
            elif isinstance(node.op, ops.PagedAttention) and position == 1:
                touched[x] = node.flops * node.op.layout.heads // (2 * typical(node.shape[1]))
            elif x not in inside and not isinstance(x.op, ops.Literal | ops.Iota):
                touched[x] = touched.get(x, 0) + (node if is_picked else x).type.size
        # An earlier step has written these straight into their places.
        placed = {x for x in node.operands if x not in inside and _container(x, plan) is node}
        whole = _container(node, plan) or node
        if whole not in inside or placed:
            written = node.type.size - total(x.type.size for x in placed)
            touched[whole] = touched.get(whole, 0) + written
    return {x: maximum(x.type.size - size, 0) * x.dtype.itemsize for x, size in touched.items()}


def _container(node: Node, plan: Schedule) -> Node | None:
    return plan.nestings[node].container if node in plan.nestings else None


def _bits(node: Node) -> int:
    if isinstance(node.op, ops.PACKED) and node.op.narrow:
        return 8 * node.op.narrow.left.itemsize
    return 8 if isinstance(node.op, ops.GroupedMatMul) else max(32, 8 * node.dtype.itemsize)
