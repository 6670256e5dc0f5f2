"""How a kernel reads and writes tensors. Fusion happens here.

`read` gives any node's element at an index. A stored node is loaded, a view passes a changed index
on, and a fused node is computed on the spot from its operands. So a kernel is written once, and
serves any prologue, epilogue, layout or ring buffer.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensmith.core import functions
from tensmith.core.dtypes import FLOAT32, FLOATS, INT32, INT64, DType, unsigned
from tensmith.core.shapes import (
    Index,
    Shape,
    broadcast_index,
    dense_strides,
    dot,
    reindex,
    replaced,
)
from tensmith.core.symbolic import Expr, Size, at_most, minimum, product
from tensmith.errors import CompilerBug
from tensmith.graph import ops
from tensmith.graph.ir import Node, Op
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder
from tensmith.library import maths
from tensmith.library.maths.quantising import dequantize, quantize
from tensmith.schedule.chains import ROW_AXIS
from tensmith.schedule.fusion import Stage
from tensmith.schedule.layout import Order

_LITTLE_WORK = 20  # instructions, of which the check of a gather's index takes half


@dataclass(frozen=True)
class Placement:
    """The buffer and layout of a stored tensor."""

    buffer: ir.Buffer
    order: Order
    strides: tuple[Size, ...]
    corner: Index  # where it starts, in a larger tensor that it is part of
    ring: int | None = None  # the number of rows that are kept, if not all

    def is_plain(self, shape: Shape) -> bool:
        """Whether a tensor of this shape fills the buffer, in row-major order."""
        is_dense = self.strides == dense_strides(shape, range(len(shape)))
        return is_dense and self.buffer.size == product(shape)

    def offset(self, index: Index) -> Size:
        index = tuple(i + start for i, start in zip(index, self.corner, strict=True))
        if self.ring:
            index = replaced(index, ROW_AXIS, index[ROW_AXIS] % self.ring)
        return dot(index, self.strides)


@dataclass(frozen=True)
class Row:
    """The one row of one image that a kernel in a chain is to compute."""

    image: Size
    y: Size


class FusedStage:
    """Reads and writes the tensors of one stage, in the kernel that is being built for it."""

    def __init__(
        self, k: KernelBuilder, stage: Stage, placements: Mapping[Node, Placement]
    ) -> None:
        self.k, self.stage, self.placements = k, stage, placements
        # Values that the kernel holds for the place it is at: an accumulator, a row's reduction.
        self.given: dict[Node, ir.Register] = {}
        # Fused nodes that the kernel has put in scratch, so as not to compute them again.
        self.kept: dict[Node, Placement] = {}
        self._biased = _biased(stage)

    @property
    def cost(self) -> int:
        """Roughly the instructions that the fused functions take for each element."""
        return 1 + sum(_cost_of(node.op) for node in self.stage.nodes)

    def read(self, node: Node, index: Index) -> ir.Register:
        if node in self.given:
            return self.given[node]
        return self.k.once((self, node, index), lambda: self._fetch(node, index))

    def read_as(self, dtype: DType, node: Node, index: Index) -> ir.Register:
        key = self, dtype, node, index
        return self.k.once(key, lambda: maths.cast(self.k, self.read(node, index), dtype))

    def read_left(self, x: Node, index: Index, axis: int, part: int) -> ir.Register:
        """The GEMM's left operand, at an index that counts steps of its reduction."""
        anchor = self.stage.anchor
        assert anchor is not None and isinstance(anchor.op, ops.PackedMatMul | ops.PackedConv)
        if anchor.op.narrow is None or x.dtype == INT32:
            return self.read(x, index)
        index = replaced(index, axis, index[axis] * anchor.op.narrow.steps + part)
        if x.dtype == FLOAT32:
            return self.read(x, index)
        count = anchor.op.narrow.steps
        places = [self.address(x, replaced(index, axis, index[axis] + n)) for n in range(count)]
        if (first := places[0]) and places == [(first[0], first[1] + n) for n in range(count)]:
            return self.k.load(*first, word=True)
        return self._word(x, index, axis)

    def write(self, index: Index, value: ir.Register | None = None) -> None:
        """Stores one element of the root: `value`, or else what the root computes there."""
        root = self.stage.root
        value = value or self.read(root, index)
        placement = self.placements[root]
        reader, self.k.origin = self.k.origin, root.origins[-1]
        self.k.store(placement.buffer, placement.offset(index), value)
        self.k.origin = reader

    def start(self, index: Index) -> ir.Register:
        """An accumulator's initial value. Integer sums start from their bias, at no cost."""
        anchor = self.stage.anchor
        assert anchor is not None
        if self._biased is None:
            return self.k.immediate(0, anchor.dtype)
        bias = self._biased.operands[1]
        return self.read(bias, broadcast_index(index, bias.shape))

    def finish(self, index: Index, value: ir.Register) -> None:
        """Takes an accumulator of the anchor through the epilogue, and stores the result."""
        anchor = self.stage.anchor
        assert anchor is not None
        index = reindex(index, anchor.shape, self.stage.root.shape)
        # Along an axis of extent 1, the one lane in use may be simplified out of the index.
        is_scalar = value.vector and ir.lane_of(*index) is None
        self.given[self._biased or anchor] = self.k.first(value) if is_scalar else value
        self.write(index)

    def epilogue_io(self, index: Index) -> list[tuple[ir.Buffer, Size]]:
        """The elements of whole tensors that `finish` reads and writes for a sum at this index."""
        root, anchor = self.stage.root, self.stage.anchor
        assert anchor is not None
        if root.shape != anchor.shape:
            return []
        nodes = (x for x in self.stage.nodes if isinstance(x.op, ops.POINTWISE))
        operands = (x for node in nodes for x in node.operands if x.shape == root.shape)
        places = filter(None, map(self.placements.get, dict.fromkeys([*operands, root])))
        return [(x.buffer, x.offset(index)) for x in places if x.buffer.space is ir.Space.GLOBAL]

    def locate(self, node: Node, indices: Sequence[Node], shape: Shape, place: Index) -> Index:
        """The indices of a gather or scatter at `place`. One out of range fails, and gives 0."""
        assert isinstance(node.op, ops.Gather | ops.Scatter)
        k, lane = self.k, ir.lane_of(*place)
        position = []
        for chooser, extent in zip(indices, shape, strict=False):
            at = broadcast_index(place, chooser.shape)
            if counted := counted_position(chooser, at, extent):
                position.append(counted[0])
                continue
            if _is_within(chooser, extent):
                position.append(k.to_index(self.read(chooser, at), extent, ir.lane_of(*at)))
                continue
            value, limit = (
                maths.term(k, x) for x in (self.read(chooser, at), k.from_index(extent))
            )
            if node.op.wraps:
                value = value + ((value >> 63) & limit)
            fault = (value | (limit - 1 - value)) < 0
            message = f"{node.origins[0]}: an index is out of range for a size of {extent}"
            self._check(fault.value, place, message)
            position.append(k.to_index(fault.pick(0, value).value, extent, lane))
        return tuple(position)

    def address(self, node: Node, index: Index) -> tuple[ir.Buffer, Size] | None:
        """Where an element is, if `node` is stored or is a view of something stored."""
        while node not in self.placements and isinstance(node.op, ops.View):
            index, node = node.op.locate(index, node.operands[0].shape), node.operands[0]
        placement = self.placements.get(node)
        return (placement.buffer, placement.offset(index)) if placement else None

    def probe(self, nodes: Iterable[Node], index: Index) -> list[Size]:
        """The offsets and other index expressions that reading these nodes involves."""
        statements = self._trial(nodes, index)
        offsets = [s.offset for s in statements if isinstance(s, ir.Load)]
        return offsets + [s.index for s in statements if isinstance(s, ir.FromIndex)]

    def is_better_as_scalars(self, node: Node, index: Index) -> bool:
        """Whether reading at an index with a lane would do little but take vectors apart."""
        if not any(x.dtype == INT64 for own in self.stage.nodes for x in (own, *own.operands)):
            return False
        statements = self._trial([node], index)
        work = sum(isinstance(x, ir.Compute) and x.result.vector for x in statements)
        return work <= _LITTLE_WORK and any(map(_goes_lane_by_lane, statements))

    def _trial(self, nodes: Iterable[Node], index: Index) -> list[ir.Statement]:
        trial = FusedStage(KernelBuilder("probe", self.k.machine), self.stage, self.placements)
        for node in self.stage.per_row:
            if isinstance(node.op, ops.Reduce):
                trial.given[node] = trial.k.immediate(0, node.dtype)
        for node in nodes:
            trial.read(node, broadcast_index(index, node.shape))
        return list(ir.walk(trial.k.finish().body))

    def _fetch(self, node: Node, index: Index) -> ir.Register:
        k = self.k
        stored = None if node is self.stage.root else self.placements.get(node)
        if placement := self.kept.get(node, stored):
            return k.load(placement.buffer, placement.offset(index))
        reader, is_view = k.origin, isinstance(node.op, ops.View)
        k.origin = node.origins[-1] if node.origins and not is_view else reader
        result = self._compute(node, index)
        k.origin = reader
        return result

    def _compute(self, node: Node, index: Index) -> ir.Register:
        k = self.k
        match node.op:
            case ops.Literal(Expr() as size):
                return k.cast(k.from_index(size), node.dtype)
            case ops.Iota():
                return k.from_index(index[0])
            case ops.Checked(message):
                value, holds = (self.read(operand, index) for operand in node.operands)
                self._check(k.apply("not", holds), index, message)
                return value
            case ops.Quantize() | ops.Dequantize() as op:
                terms = [
                    maths.term(k, self.read(x, broadcast_index(index, x.shape)))
                    for x in node.operands
                ]
                result: ir.Register = (
                    dequantize(*terms)
                    if isinstance(op, ops.Dequantize)
                    else quantize(k, node, *terms)
                ).value
                return result
            case ops.Words(axis):
                (x,) = node.operands
                return self._word(
                    x, replaced(index, axis, index[axis] * (4 // x.dtype.itemsize)), axis
                )
            case ops.Gather():
                return self._gather(node, index)
            case ops.Pool():
                return self._pool(node, index)
        return compute_element(k, node, index, self.read)

    def _word(self, x: Node, index: Index, axis: int) -> ir.Register:
        """The elements from `index` on that fill an int32, read one by one."""
        k, last, values = self.k, x.shape[axis] - 1, []
        for position in (index[axis] + number for number in range(4 // x.dtype.itemsize)):
            if not at_most(last + 1, position):
                value = self.read(x, replaced(index, axis, minimum(position, last)))
                value = k.bitcast(value, unsigned(x.dtype))
                if not at_most(position, last):
                    is_past = k.apply("less", k.from_index(last - position), 0)
                    value = k.apply("select", is_past, 0, value)
                values.append(value)
        return maths.to_word(k, values)

    def _gather(self, node: Node, index: Index) -> ir.Register:
        table, *indices = node.operands
        split = node.rank - (table.rank - len(indices))
        position = self.locate(node, indices, table.shape, index[:split])
        return self.read(table, (*position, *index[split:]))

    def _check(self, fault: ir.Register, index: Index, message: str) -> None:
        lane = ir.lane_of(*index)
        if fault.vector:
            k = self.k
            fault = maths.across(k, "or", k.in_use(lane, fault, False)) if lane else k.first(fault)
        self.k.check(fault, message)

    def _pool(self, node: Node, index: Index) -> ir.Register:
        assert isinstance(node.op, ops.Pool)
        k, window, function = self.k, node.op.window, node.op.function
        start = k.immediate(functions.identity(function, node.dtype), node.dtype)
        result = k.variable(start, vector=ir.lane_of(*index) is not None)
        for tap in k.nest(window.size):
            place = (*index[:2], *window.locate(index[2:], tap))
            value = self.read_as(node.dtype, node.operands[0], place)
            k.assign(result, maths.apply(k, function, result, value))
        return result


def compute_element(
    k: KernelBuilder, node: Node, index: Index, read: Callable[[Node, Index], ir.Register]
) -> ir.Register:
    """An element of a number, a view, a cast or a function, for models and users' kernels alike."""
    match node.op:
        case ops.Literal(number) if not isinstance(number, Expr):
            return k.immediate(number, node.dtype)
        case ops.View() as view:
            return read(node.operands[0], view.locate(index, node.operands[0].shape))
        case ops.Cast(dtype):
            return maths.cast(k, read(node.operands[0], index), dtype)
        case ops.Bitcast(dtype):
            return k.bitcast(read(node.operands[0], index), dtype)
        case ops.Elementwise(function):
            operands = (read(x, broadcast_index(index, x.shape)) for x in node.operands)
            return maths.apply(k, function, *operands)
    raise CompilerBug(f"{node} is neither stored nor can it be computed in place")


def _biased(stage: Stage) -> Node | None:
    """The addition of a per-channel bias, if it is the only reader of integer accumulators."""
    anchor = stage.anchor
    if not anchor or anchor.dtype != INT32 or isinstance(anchor.op, ops.Pool):
        return None
    add, *others = [node for node in stage.nodes if anchor in node.operands] or [anchor]
    if others or add.op != ops.Elementwise("add"):
        return None
    is_matrix, bias = isinstance(anchor.op, ops.PackedMatMul), add.operands[1]
    channels = anchor.shape[-1:] if is_matrix else (anchor.shape[1], *(1,) * (anchor.rank - 2))
    return add if isinstance(bias.op, ops.Constant) and bias.shape == channels else None


def _goes_lane_by_lane(statement: ir.Statement) -> bool:
    """A gather, and the arithmetic on int64 that most vector units lack."""
    match statement:
        case ir.ToIndex(ir.Varying()):
            return True
        case ir.Compute(result, function, operands) if result.vector and result.dtype == INT64:
            return function == "quotient" or (function == "cast" and operands[0].dtype in FLOATS)
    return False


def _cost_of(op: Op) -> int:
    if isinstance(op, ops.Elementwise):
        return functions.FUNCTIONS[op.function].cost
    return {ops.Quantize: 6, ops.Dequantize: 2}.get(type(op), 0)


def _is_within(indices: Node, extent: Size) -> bool:
    """Whether they are constants that need no check."""
    if not isinstance(indices.op, ops.Constant) or indices.op.data.weights:
        return False
    values = indices.op.data.read()
    return values.min(initial=0) >= 0 and at_most(int(values.max(initial=0)) + 1, extent)


def counted_position(node: Node, index: Index, extent: Size) -> Index | None:
    """The value of an index tensor that only counts along an axis, and stays below `extent`."""
    while isinstance(node.op, ops.View):
        index, node = node.op.locate(index, node.operands[0].shape), node.operands[0]
    return index if isinstance(node.op, ops.Iota) and at_most(node.op.length, extent) else None
