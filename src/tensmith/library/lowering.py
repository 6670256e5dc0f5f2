"""Turns a schedule into a program: a place for each stored node, and kernels for each chain."""

from collections.abc import Iterator
from dataclasses import replace

from tensmith.core.machine import Machine
from tensmith.core.shapes import Index, replaced
from tensmith.core.symbolic import maximum, minimum, product
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder
from tensmith.library.attention import emit_attention
from tensmith.library.convolution import emit_convolution
from tensmith.library.depthwise import emit_depthwise
from tensmith.library.elementwise import emit_border, emit_box, emit_map
from tensmith.library.matmul import emit_matmul
from tensmith.library.reduction import emit_reduction, emit_scan
from tensmith.library.site import Placement, Row, Site
from tensmith.schedule.chains import ROW_AXIS, Chain
from tensmith.schedule.steps import Nesting, Schedule, corners


def lower(schedule: Schedule, machine: Machine) -> ir.Program:
    graph = schedule.graph
    lowering = _Lowering(schedule, machine)
    steps = tuple(
        tuple(kernel for chain in step for kernel in lowering.kernels(chain) if kernel.body)
        for step in schedule.steps
    )
    buffers = {node: placement.buffer for node, placement in lowering.placements.items()}
    return ir.Program(
        steps,
        tuple(buffers[node] for node in graph.inputs),
        tuple(buffers[node] for node in graph.outputs),
        {buffers[n]: n.op.array for n in graph.nodes if isinstance(n.op, ops.Constant)},
        graph.dimensions,
    )


class _Lowering:
    def __init__(self, schedule: Schedule, machine: Machine) -> None:
        self.schedule, self.machine = schedule, machine
        chains = [chain for step in schedule.steps for chain in step]
        self.rings = {
            stage.root: band.height
            for chain in chains
            for stage, band in zip(chain.stages[:-1], chain.bands, strict=False)
        }
        roots = {stage.root for chain in chains for stage in chain.stages}
        self.placements: dict[Node, Placement] = {}
        for node in reversed(schedule.graph.nodes):  # containers before their parts
            if node in roots or isinstance(node.op, ops.Input | ops.Constant):
                self.placements[node] = self._place(node)

    def _place(self, node: Node) -> Placement:
        if nesting := self.schedule.nestings.get(node):
            outer = self.placements[nesting.container]
            corner = tuple(a + b for a, b in zip(outer.corner, nesting.corner, strict=True))
            return replace(outer, corner=corner)
        layout, corner = self.schedule.layouts[node], (0,) * node.rank
        if node not in self.rings:
            buffer = ir.Buffer(node.dtype, product(layout.room(node.shape)))
            return Placement(buffer, layout.order, layout.strides(node.shape), corner)
        shape = replaced(replaced(node.shape, 0, 1), ROW_AXIS, self.rings[node])
        buffer = ir.Buffer(node.dtype, product(layout.room(shape)), ir.Space.SHARED)
        strides = replaced(layout.strides(shape), 0, 0)
        return Placement(buffer, layout.order, strides, corner, self.rings[node])

    def kernels(self, chain: Chain) -> Iterator[ir.Kernel]:
        stage, root = chain.stages[-1], chain.stages[-1].root
        if root.type.size == 0:
            return
        if len(chain.stages) == 1 and isinstance(root.op, ops.Pad | ops.Concat):
            # Each part is shared out in its own way.
            for part, corner in self._copied_parts(root):
                site = Site(KernelBuilder(chain.name, self.machine), stage, self.placements)
                emit_box(site, part, corner, part.shape, None, parallel=True)
                yield site.k.finish()
        k = KernelBuilder(chain.name, self.machine)
        if len(chain.stages) == 1:
            self._emit(Site(k, stage, self.placements), None)
        else:
            self._emit_rows(k, chain)
        yield k.finish()

    def _emit_rows(self, k: KernelBuilder, chain: Chain) -> None:
        """One task for each row of the last stage."""
        shape = chain.stages[-1].root.shape
        image, y = k.tasks(shape[0], shape[ROW_AXIS])
        for stage, band in zip(chain.stages, chain.bands, strict=True):
            first = band.step * y + band.first
            # The rows that the task before also needed are still in the ring.
            start = first + k.continues(y) * max(0, band.height - band.step)
            stop = minimum(first + band.height, stage.root.shape[ROW_AXIS])
            for row in k.loop(maximum(start, 0), stop):
                self._emit(Site(k, stage, self.placements), Row(image, row))

    def _emit(self, site: Site, row: Row | None) -> None:
        stage = site.stage
        node = stage.anchor or stage.root
        site.k.origin = node.origins[0]
        match node.op:
            case ops.PackedMatMul():
                emit_matmul(site)
            case ops.PackedConv():
                emit_convolution(site, row)
            case ops.DepthwiseConv():
                emit_depthwise(site, row)
            case ops.Attention():
                emit_attention(site)
            case ops.Scan():
                emit_scan(site)
            case ops.Pad():
                emit_border(site, row)
                for part, corner in self._copied_parts(node) if row else ():
                    emit_box(site, part, corner, part.shape, row, parallel=False)
            case ops.Concat():
                pass  # it is nothing but its parts
            case _ if stage.frame:
                first = stage.per_row[0]
                data = first.operands[0] if isinstance(first.op, ops.Reduce) else stage.root
                emit_reduction(site, self.schedule.layouts[data].order)
            case _:
                emit_map(site, row)

    def _copied_parts(self, node: Node) -> list[tuple[Node, Index]]:
        """The parts of a `Pad` or `Concat` that were not written in place, with their corners."""
        return [
            (part, corner)
            for part, corner in zip(node.operands, corners(node), strict=False)
            if self.schedule.nestings.get(part) != Nesting(node, corner)
        ]
