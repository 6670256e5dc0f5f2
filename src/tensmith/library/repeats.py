"""Lowers a layer that repeats only once. Its later kernels are the first, on other tensors."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.kernel import ir
from tensmith.library.fused_stage import Placement
from tensmith.library.maths.quantising import shrinks
from tensmith.schedule.chains import Chain
from tensmith.schedule.row_groups import RowGroup
from tensmith.schedule.steps import Schedule

# Their kernels cannot fail, and read no constant's values but as `_Pattern` notes.
_PLAIN = (
    *(ops.Elementwise, ops.Cast, ops.Bitcast, ops.Quantize, ops.Dequantize, ops.View, ops.Words),
    *(*ops.PACKED, ops.MatMul, ops.Attention, ops.Pool, ops.Reduce, ops.Pad),
)


class _Pattern:
    """All that a chain's kernels depend on, with a number for each buffer and each origin."""

    def __init__(self, chain: Chain, plan: Schedule, places: Mapping[Node, Placement]) -> None:
        self._plan, self._places = plan, places
        self._nodes: dict[Node, int] = {}
        self._numbers: dict[int, int] = {}
        self.particulars: list[object] = []  # the buffers and the origins
        self._lines: list[Hashable] = [isinstance(chain, RowGroup), chain.name]
        for stage in chain.stages:
            for node in stage.nodes:
                operands, origins = map(self._number, node.operands), map(self._own, node.origins)
                is_shrinking = isinstance(node.op, ops.Quantize) and shrinks(node.operands[1])
                self._lines.append(
                    (node.op, (*operands,), (*origins,), is_shrinking, self._number(node))
                )
            self._lines.append((stage.frame, *map(self._number, (stage.root, *stage.per_row))))
        self.key = tuple(self._lines)

    def _number(self, node: Node) -> int:
        if node not in self._nodes:
            self._nodes[node] = len(self._nodes)
            place, nesting = self._places.get(node), self._plan.nestings.get(node)
            is_virtual = isinstance(node.op, ops.Literal | ops.Iota)
            kind = (node.op, repr(node.op)) if is_virtual else isinstance(node.op, ops.Constant)
            self._lines.append(
                (kind, node.type, self._plan.layouts[node], nesting and nesting.corner)
            )
            if place:
                buffer = self._own(place.buffer), place.buffer.size, place.buffer.space
                self._lines.append((buffer, place.order, place.strides, place.corner, place.ring))
        return self._nodes[node]

    def _own(self, particular: object) -> int:
        if id(particular) not in self._numbers:
            self._numbers[id(particular)] = len(self.particulars)
            self.particulars.append(particular)
        return self._numbers[id(particular)]


@dataclass
class Repeats:
    originals: dict[ir.Kernel, ir.Kernel] = field(default_factory=dict)  # of each copy
    _seen: dict[Hashable, tuple[list[object], list[ir.Kernel]]] = field(default_factory=dict)

    def lower(
        self,
        chain: Chain,
        plan: Schedule,
        places: Mapping[Node, Placement],
        afresh: Callable[[Chain], Iterable[ir.Launch]],
    ) -> Iterable[ir.Launch]:
        if not all(isinstance(x.op, _PLAIN) for stage in chain.stages for x in stage.nodes):
            return afresh(chain)
        pattern = _Pattern(chain, plan, places)
        if pattern.key not in self._seen:
            self._seen[pattern.key] = pattern.particulars, ir.kernels_in(afresh(chain))
            return self._seen[pattern.key][1]
        earlier, kernels = self._seen[pattern.key]
        own = dict(zip(map(id, earlier), pattern.particulars, strict=True))
        copies = [_copy(kernel, lambda x: own.get(id(x), x)) for kernel in kernels]
        self.originals.update(zip(copies, kernels, strict=True))
        return copies


def _copy(kernel: ir.Kernel, own: Callable[[Any], Any]) -> ir.Kernel:
    def copy(x: ir.Statement) -> ir.Statement:
        match x:
            case ir.Load():
                return ir.Load(x.result, own(x.buffer), x.offset, own(x.origin), x.mask)
            case ir.Store():
                return ir.Store(own(x.buffer), x.offset, x.value, own(x.origin), x.mask)
            case ir.Prefetch():
                return ir.Prefetch(own(x.buffer), x.offset, x.near)
            case ir.For() | ir.When():
                return replace(x, body=tuple(map(copy, x.body)))
        return x

    return replace(
        kernel, buffers=tuple(map(own, kernel.buffers)), body=tuple(map(copy, kernel.body))
    )
