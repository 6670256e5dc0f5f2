"""Turns a schedule into a procedure: a place for each stored node, and kernels for each chain."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tensmith.core.constants import Data
from tensmith.core.dtypes import INT64
from tensmith.core.machine import Machine
from tensmith.core.shapes import Index, replaced
from tensmith.core.symbolic import Symbol, is_computed, maximum, minimum, product, symbols
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node, TensorType
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder
from tensmith.library.attention import emit_attention
from tensmith.library.boxes import emit_roi_align, emit_suppression
from tensmith.library.control import copy_kernel
from tensmith.library.convolution import emit_convolution
from tensmith.library.depthwise import emit_depthwise
from tensmith.library.elementwise import emit_border, emit_box, emit_interleave, emit_map
from tensmith.library.fourier import emit_fourier
from tensmith.library.fused_stage import FusedStage, Placement, Row
from tensmith.library.grouped import emit_grouped_matmul, emit_quantize_groups
from tensmith.library.integer_winograd import emit_integer_winograd
from tensmith.library.jit.lowering import lower_tiles
from tensmith.library.live_matmul import emit_live_matmul
from tensmith.library.matmul import emit_matmul
from tensmith.library.matrices import emit_matrix_op
from tensmith.library.paged_attention import emit_paged_attention
from tensmith.library.reduction import emit_reduction, emit_row_group
from tensmith.library.repeats import Repeats
from tensmith.library.scan import emit_scan
from tensmith.library.scatter import emit_scatter
from tensmith.library.shuffle import emit_shuffle
from tensmith.library.sorting import emit_sort
from tensmith.library.winograd import emit_winograd
from tensmith.library.write_rows import RowWrite
from tensmith.schedule.chains import ROW_AXIS, Chain
from tensmith.schedule.computed_sizes import fits_in, rooms_of
from tensmith.schedule.layout import Layout
from tensmith.schedule.overwriting import in_place_chain, updated_inputs
from tensmith.schedule.row_groups import RowGroup
from tensmith.schedule.steps import Nesting, Schedule, corners, schedule


def lower(plan: Schedule, machine: Machine) -> ir.Procedure:
    graph, updates = plan.graph, plan.updates
    first_update = len(graph.outputs) - len(updates)
    places = {node: _whole(node.type) for node in graph.inputs}
    new_values = dict(zip(graph.outputs[first_update:], updates, strict=True))
    deferred = {x[0].stages[0].root for x in plan.steps[len(plan.steps) - plan.deferred :]}
    for node, number in new_values.items():
        in_place = [node] if node in deferred else in_place_chain(node)
        places |= dict.fromkeys(in_place, places[graph.inputs[number]])
    lowering = _Lowering(plan, machine, places, {}, Repeats())
    steps, places = tuple(map(lowering.launches, plan.steps)), lowering.placements
    inputs = [places[node] for node in graph.inputs]
    copies = (copy_kernel(machine, places[x], inputs[n], x.shape) for x, n in new_values.items())
    return ir.Procedure(
        steps,
        tuple(place.buffer for place in inputs),
        tuple(places[node].buffer for node in graph.outputs[:first_update]),
        lowering.constants,
        (*graph.dimensions, *lowering.rooms),
        tuple(x for x in graph.conditions if not is_computed(x.slack)),
        deferred=plan.deferred,
        commit=tuple(kernel for kernel in copies if kernel.body),
        rollback=tuple(reversed(lowering.undo_log)),
        updated=frozenset(inputs[number].buffer for number in updates),
        log_length=lowering.log_length if lowering.undo_log else None,
        originals=lowering.repeats.originals,
    )


def _whole(kind: TensorType, layout: Layout | None = None) -> Placement:
    layout = layout or Layout(tuple(range(len(kind.shape))))
    buffer = ir.Buffer(kind.dtype, product(layout.room(kind.shape)))
    return Placement(buffer, layout.order, layout.strides(kind.shape), (0,) * len(kind.shape))


class _Lowering:
    def __init__(
        self,
        plan: Schedule,
        machine: Machine,
        given: Mapping[Node, Placement],
        constants: dict[ir.Buffer, Data],
        repeats: Repeats,
    ) -> None:
        """A graph inside a loop or a branch is `given` the places of its outputs too."""
        self.log_length, self.undo_log = ir.Buffer(INT64, 1), list[ir.Kernel]()
        self.bound: set[Symbol] = set(plan.graph.dimensions)
        self.rooms = rooms_of(plan.graph)
        self.plan, self.machine, self.constants, self.repeats = plan, machine, constants, repeats
        chains = [chain for step in plan.steps for chain in step]
        self.rings = {node: rows for chain in chains for node, rows in chain.rings.items()}
        roots = {stage.root for chain in chains for stage in chain.stages}
        self.results = {
            node: list(map(_whole, node.op.results))
            for node in roots
            if isinstance(node.op, ops.Control)
        }
        self.placements = dict(given)
        for node in reversed(plan.graph.nodes):  # containers before their parts
            is_held = isinstance(node.op, ops.Input | ops.Constant | ops.Result)
            if node not in given and (is_held or node in roots):
                self.placements[node] = self._place(node)
            if isinstance(node.op, ops.Constant):
                constants[self.placements[node].buffer] = node.op.data

    def _place(self, node: Node) -> Placement:
        inherited = self._place_of_successor(node)
        if isinstance(node.op, ops.Result):
            results = self.results[node.operands[0]]
            results[node.op.position] = inherited or results[node.op.position]
            return results[node.op.position]
        if inherited:
            return inherited
        if nesting := self.plan.nestings.get(node):
            outer = self.placements[nesting.container]
            corner = tuple(a + b for a, b in zip(outer.corner, nesting.corner, strict=True))
            return replace(outer, corner=corner)
        layout = self.plan.layouts[node]
        if node not in self.rings:
            return _whole(node.type, layout)
        shape = replaced(replaced(node.shape, 0, 1), ROW_AXIS, self.rings[node])
        buffer = ir.Buffer(node.dtype, product(layout.room(shape)), ir.Space.SHARED)
        strides = replaced(layout.strides(shape), 0, 0)
        return Placement(buffer, layout.order, strides, (0,) * node.rank, self.rings[node])

    def _place_of_successor(self, node: Node) -> Placement | None:
        successor, layouts = self.plan.successors.get(node), self.plan.layouts
        if successor is None or isinstance(node.op, ops.Source):
            return None
        place = (
            self.placements.get(successor)
            if layouts[successor].order == layouts[node].order
            else None
        )
        is_launched = isinstance(node.op, ops.Result) and isinstance(
            node.operands[0].op, ops.Launch
        )
        return place if place and (not is_launched or place.is_plain(node.shape)) else None

    def _is_in_place(self, node: Node) -> bool:
        """Whether its first operand already lies where the node does."""
        return self.placements.get(node.operands[0]) == self.placements[node]

    def launches(self, chains: Sequence[Chain]) -> tuple[ir.Launch, ...]:
        parts = (
            self.repeats.lower(x, self.plan, self.placements, self._lower_chain) for x in chains
        )
        return _useful(launch for part in parts for launch in part)

    def _lower_chain(self, chain: Chain) -> Iterator[ir.Launch]:
        stage, root = chain.stages[-1], chain.stages[-1].root
        if isinstance(root.op, ops.Control):
            is_launch = isinstance(root.op, ops.Launch)
            yield from self._lower_launch(root) if is_launch else self._lower_control(root)
            return
        if isinstance(root.op, ops.WriteRows | ops.BindSize):
            yield from self._lower_effect(root)
            return
        if isinstance(chain, RowGroup):
            k = KernelBuilder(chain.name, self.machine)
            emit_row_group([FusedStage(k, member, self.placements) for member in chain.stages])
            yield k.finish()
            return
        if root.type.size == 0 or (root.op == ops.Elementwise("copy") and self._is_in_place(root)):
            return
        if len(chain.stages) == 1:
            # Each part is shared out in its own way.
            for part, corner in self._copied_parts(root):
                fused = FusedStage(KernelBuilder(chain.name, self.machine), stage, self.placements)
                emit_box(fused, part, corner, part.shape, None, parallel=True)
                yield fused.k.finish()
        k = KernelBuilder(chain.name, self.machine)
        if len(chain.stages) == 1:
            self._emit(FusedStage(k, stage, self.placements), None)
        else:
            self._emit_rows(k, chain)
        yield k.finish()

    def _lower_effect(self, node: Node) -> Iterator[ir.Launch]:
        first, *others = (self.placements[operand].buffer for operand in node.operands)
        if isinstance(node.op, ops.BindSize):
            size = node.op.size
            self.bound.add(size)
            conditions = (x for x in self.plan.graph.conditions if size in symbols(x.slack))
            checks = [fits_in(room, size) for room in self.rooms if room.expr == size.limit]
            checks += (x for x in conditions if symbols(x.slack) <= self.bound)
            yield ir.Bind(size, first, tuple(checks))
            return
        assert isinstance(node.op, ops.WriteRows)
        rows, offsets = others
        write = RowWrite(
            self.machine, node.origins[0], first, rows, offsets, node.operands[1].shape[1]
        )
        if node.op.is_logged:
            kernels, undo = write.log(self.log_length, len(self.undo_log))
            self.undo_log.append(undo)
            yield from kernels
        yield write.kernel(node.op.function)

    def _lower_launch(self, node: Node) -> Iterator[ir.Kernel]:
        op, places = node.op, [self.placements[operand] for operand in node.operands]
        assert isinstance(op, ops.Launch)
        results, arrays = dict(zip(op.program.written, self.results[node], strict=True)), []
        for number, (place, kind) in enumerate(zip(places, op.types, strict=True)):
            own = results.get(number) or (place if place.is_plain(kind.shape) else _whole(kind))
            yield copy_kernel(self.machine, place, own, kind.shape)
            arrays.append(own.buffer)
        yield lower_tiles(op.program, self.machine, arrays, op.grid, op.numbers, op.program.written)

    def _lower_control(self, node: Node) -> Iterator[ir.Launch]:
        op, results, flag = node.op, self.results[node], self.placements[node]
        operands = [self.placements[operand] for operand in node.operands]
        yield copy_kernel(self.machine, operands[0], flag, ())
        if isinstance(op, ops.Branch):
            then, otherwise = (self._inline(graph, operands[1:], results) for graph in op.graphs)
            yield ir.If(flag.buffer, then, otherwise)
            return
        assert isinstance(op, ops.Loop)
        (graph,), count, carried = op.graphs, _whole(ops.COUNT), results[: op.carried]
        for source, target, kind in zip(operands[1:], carried, op.results, strict=False):
            yield copy_kernel(self.machine, source, target, kind.shape)
        fresh = [_whole(output.type) for output in graph.outputs[1:]]
        for number, updated in enumerate(updated_inputs(graph)[1 : 1 + op.carried]):
            fresh[number] = carried[number] if updated == 1 + number else fresh[number]
        inputs = [count, *carried, *operands[1 + op.carried :]]
        body = list(self._inline(graph, inputs, [flag, *fresh]))
        for number, output in enumerate(graph.outputs[1:]):
            row = None if number < op.carried or op.limit is None else (count.buffer, op.limit)
            body.append(
                copy_kernel(self.machine, fresh[number], results[number], output.shape, row)
            )
        yield ir.While(flag.buffer, count.buffer, op.limit, _useful(body))

    def _inline(
        self, graph: Graph, inputs: Sequence[Placement], outputs: Sequence[Placement]
    ) -> tuple[ir.Launch, ...]:
        plan = schedule(graph, self.machine)
        given = dict(
            zip((*plan.graph.inputs, *plan.graph.outputs), (*inputs, *outputs), strict=True)
        )
        inner = _Lowering(plan, self.machine, given, self.constants, self.repeats)
        return inner.launches([chain for step in plan.steps for chain in step])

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
                self._emit(FusedStage(k, stage, self.placements), Row(image, row))

    def _emit(self, fused: FusedStage, row: Row | None) -> None:
        stage = fused.stage
        node = stage.anchor or stage.root
        fused.k.origin = node.origins[0]
        match node.op:
            case ops.PackedMatMul():
                emit_matmul(fused)
            case ops.MatMul():
                emit_live_matmul(fused)
            case ops.GroupedMatMul():
                emit_grouped_matmul(fused)
            case ops.QuantizeGroups():
                emit_quantize_groups(fused)
            case ops.PagedAttention():
                emit_paged_attention(fused)
            case ops.WinogradConv():
                emit_winograd(fused)
            case ops.IntegerWinogradConv():
                emit_integer_winograd(fused)
            case ops.PackedConv():
                emit_convolution(fused, row)
            case ops.DepthwiseConv():
                emit_depthwise(fused, row)
            case ops.Attention():
                emit_attention(fused)
            case ops.Scan():
                emit_scan(fused)
            case ops.Shuffle():
                emit_shuffle(fused)
            case ops.Scatter():
                emit_scatter(fused)
            case ops.Order():
                emit_sort(fused)
            case ops.ShortFourier():
                emit_fourier(fused)
            case ops.Interleave():
                emit_interleave(fused)
            case ops.MatrixOp() | ops.Permutation():
                emit_matrix_op(fused)
            case ops.Suppress():
                emit_suppression(fused)
            case ops.RoiAlign():
                emit_roi_align(fused)
            case ops.Pad():
                emit_border(fused, row)
                for part, corner in self._copied_parts(node) if row else ():
                    emit_box(fused, part, corner, part.shape, row, parallel=False)
            case ops.Concat():
                pass  # it is nothing but its parts
            case _ if stage.frame:
                first = stage.per_row[0]
                data = first.operands[0] if isinstance(first.op, ops.Reduce) else stage.root
                emit_reduction(fused, self.plan.layouts[data].order)
            case _:
                emit_map(fused, row)

    def _copied_parts(self, node: Node) -> list[tuple[Node, Index]]:
        """The operands that lie within a node but were not written in place, with their corners."""
        return [
            (part, corner)
            for part, corner in zip(node.operands, corners(node), strict=False)
            if self.plan.nestings.get(part) != Nesting(node, corner)
            and not (isinstance(node.op, ops.Scatter) and self._is_in_place(node))
        ]


def _useful(launches: Iterable[ir.Launch]) -> tuple[ir.Launch, ...]:
    return tuple(launch for launch in launches if not isinstance(launch, ir.Kernel) or launch.body)
