"""Decides which tensors are in memory and with what strides, and then fuses the rest into stages.

A call of PyTorch reads a strided view of a stored tensor. Where no such view suits it, a copy is
put before it, which fuses with whatever computes the operand.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensmith.core.dtypes import BOOL
from tensmith.core.origin import Origin
from tensmith.core.shapes import Shape, dense_strides, dot
from tensmith.core.symbolic import Size, Symbol, product, stride, substitute, typical
from tensmith.errors import CompilerBug
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import remove_dead_code, rewrite
from tensmith.schedule.fusion import Rules, Stage, fuse
from tensmith.schedule.layout import Order
from tensmith.targets.gpu.calls import CALLS, FusedAttention, PaddedConv, Product
from tensmith.targets.gpu.narrow import widens

# A kernel reads through padding and concatenation with masks.
_RULES = Rules(
    assemblers=(*CALLS, ops.Control),
    is_free=lambda node: isinstance(node.op, ops.View | ops.Pad) or widens(node),
)
_ATTENTION_ALIGNMENT = 8  # elements
TRUE = ops.Literal(True, BOOL)  # As a loop's flag, it stays on the host.


class Strides(NamedTuple):
    """A tensor of this shape, in the memory of `base`."""

    base: Node
    shape: Shape
    steps: tuple[Size, ...]
    start: Size

    def is_dense(self, order: Order) -> bool:
        """Whether it is all of that memory, with its axes nested in this order."""
        axes = zip(self.shape, self.steps, dense_strides(self.shape, order), strict=True)
        is_whole = self.start == 0 and self.base.type.size == product(self.shape)
        return is_whole and all(extent == 1 or step == wanted for extent, step, wanted in axes)


Suits: TypeAlias = Callable[[Strides], bool]


@dataclass
class GpuLayouts:
    orders: dict[Node, Order] = field(default_factory=dict)  # of every node, should it be stored
    stored: set[Node] = field(default_factory=set)

    def steps(self, node: Node) -> tuple[Size, ...]:
        return dense_strides(node.shape, self.orders[node])

    def strides(self, node: Node) -> Strides | None:
        """A node as a strided view of a stored tensor, if PyTorch can express that."""
        shape, axes = node.shape, [Symbol("axis", 0, extent - 1) for extent in node.shape]
        if 0 in shape:
            is_view = isinstance(node.op, ops.View) and node not in self.stored
            return None if is_view else Strides(node, shape, self.steps(node), 0)
        index = tuple(0 if n == 1 else axis.expr for axis, n in zip(axes, shape, strict=True))
        while isinstance(node.op, ops.View) and node not in self.stored:
            index, node = node.op.locate(index, node.operands[0].shape), node.operands[0]
        offset, steps = dot(index, self.steps(node)), list[Size]()
        for axis, extent, dense in zip(
            axes, shape, dense_strides(shape, row_major(shape)), strict=True
        ):
            step = dense if extent == 1 else stride(offset, axis)
            if step is None or typical(step) < 0:  # A dynamic step is a multiple of extents.
                return None
            steps.append(step)
        start = substitute(offset, lambda symbol: 0 if symbol in axes else symbol.expr)
        return Strides(node, shape, tuple(steps), start)

    def view_of(self, node: Node) -> Strides:
        """`strides` for an output or a call's operand, which was placed so as to have them."""
        found = self.strides(node)
        if found is None:
            raise CompilerBug(f"{node} is not a strided view of a stored tensor")
        return found


@dataclass(frozen=True)
class StagePlan:
    graph: Graph
    memory: GpuLayouts
    stages: list[Stage]


def row_major(shape: Shape) -> Order:
    return tuple(range(len(shape)))


def channels_last(shape: Shape) -> Order:
    """The order that cuDNN is fastest in. PyTorch has no such format for one spatial axis."""
    return (0, *range(2, len(shape)), 1) if len(shape) > 3 else row_major(shape)


def plan_stages(graph: Graph, is_inner: bool = False) -> StagePlan:
    """Places and fuses a graph. Outputs are row-major and, unless `is_inner`, unaliased."""
    placing = _Placing()
    graph = rewrite(graph, placing.place)
    g, outputs, taken = GraphBuilder(), [], set[Node]()
    g.nodes, g.inputs = list(graph.nodes), list(graph.inputs)

    def is_own(found: Strides) -> bool:
        is_shared = found.base in taken or isinstance(found.base.op, ops.Source | ops.Result)
        return _is_row_major(found) and (is_inner or not is_shared)

    for node in graph.outputs:
        g.origins = node.origins or (Origin("output"),)
        outputs.append(placing.require(g, node, is_own, row_major(node.shape)))
        taken.add(placing.memory.view_of(outputs[-1]).base)
    graph = remove_dead_code(g.finish(outputs, graph.dimensions, graph.conditions))
    stages, _ = fuse(graph, placing.memory.stored, _RULES)
    placing.memory.stored.update(stage.root for stage in stages)
    return StagePlan(graph, placing.memory, stages)


class _Placing:
    def __init__(self) -> None:
        self.memory = GpuLayouts()

    def place(self, g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node:
        if isinstance(node.op, (*CALLS, ops.Control)):
            known = int(isinstance(node.op, ops.Loop) and operands[0].op == TRUE)
            placed = (self.require(g, x, *_needs(node, x)) for x in operands[known:])
            operands = (*operands[:known], *placed)
        result = g.add(node.op, *operands)
        self.memory.orders[result] = self._natural_order(result)
        return result

    def require(self, g: GraphBuilder, node: Node, suits: Suits, order: Order) -> Node:
        """`node` as a view of something stored, or else a copy of it in this order."""
        found = self.memory.strides(node)
        if found and suits(found) and not isinstance(found.base.op, ops.Literal | ops.Iota):
            self.memory.stored.add(found.base)
            return node
        if isinstance(node.op, ops.Constant):
            again = g.add(node.op)  # which is laid out as it goes to the GPU
            self.memory.orders[again] = order
            if (found := self.memory.strides(again)) and suits(found):
                return again
        copy = g.apply("copy", node)
        self.memory.orders[copy] = order
        self.memory.stored.add(copy)
        return copy

    def _natural_order(self, node: Node) -> Order:
        """The order that PyTorch gives, or the one in which a kernel reads and writes in step."""
        match node.op:
            case PaddedConv():
                return channels_last(node.shape)
            case FusedAttention():
                return (0, 2, 1, 3)
            case ops.Constant(data):
                return _order_with([abs(step) for step in data.read().strides], node.shape)
            case ops.View():
                found = self.memory.strides(node)
                return _order_with(found.steps, node.shape) if found else row_major(node.shape)
        if not isinstance(node.op, (*CALLS, ops.Control, ops.Result, ops.Gather)):
            for x in node.operands:
                is_full = x.shape == node.shape or not isinstance(node.op, ops.Elementwise)
                if is_full and x.rank == node.rank and self.memory.orders[x] != row_major(x.shape):
                    return self.memory.orders[x]
        return row_major(node.shape)


def _order_with(steps: Sequence[Size], shape: Shape) -> Order:
    """The order that has these strides. An axis that never moves keeps its place."""
    moving = [axis for axis, step in enumerate(steps) if step != 0 and shape[axis] != 1]
    ranked = iter(sorted(moving, key=lambda axis: -typical(steps[axis])))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(shape)))


def _needs(call: Node, operand: Node) -> tuple[Suits, Order]:
    """Which views of an operand a call takes as they are, and the order to copy others into."""
    order = row_major(operand.shape)
    match call.op:
        case Product():
            return _is_matrix, order
        case PaddedConv():
            order = channels_last(operand.shape)
            return lambda found: found.is_dense(order), order
        case FusedAttention():
            return _is_aligned, order
        case ops.Control():
            return _is_row_major, order
    return lambda found: True, order


def _is_row_major(found: Strides) -> bool:
    return found.is_dense(row_major(found.shape))


def _is_matrix(found: Strides) -> bool:
    """Whether cuBLAS takes it: row-major or column-major."""
    return 1 in found.steps[-2:] and 0 not in found.steps[-2:]


def _is_aligned(found: Strides) -> bool:
    outer = [step for step, n in zip(found.steps[:-1], found.shape, strict=False) if n != 1]
    is_aligned = all(step % _ATTENTION_ALIGNMENT == 0 for step in (found.start, *outer))
    return _is_row_major(found) or (found.steps[-1] == 1 and is_aligned)
