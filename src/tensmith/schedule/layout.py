"""Chooses the order of each tensor's axes in memory, and which views must be made real.

The graph keeps PyTorch's axes throughout. A layout changes only the strides that kernels use, so
no transposes are inserted, and a producer writes directly what its consumer wants.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

from tensmith.core.machine import Machine
from tensmith.core.shapes import Shape, dense_strides, dot, replaced
from tensmith.core.symbolic import Size, Symbol, product, stride, typical
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite

Order: TypeAlias = tuple[int, ...]  # the axes, outermost first

# They fuse with no operand.
READ_FROM_MEMORY = (ops.Control, ops.WriteRows, ops.BindSize, *ops.ON_BOXES)
CONVOLUTIONS = (ops.PackedConv, ops.DepthwiseConv)  # which write channels last
_WINDOWED = (*CONVOLUTIONS, ops.Pool)
# With fewer channels, as in an image, copying into channels-last costs more than it saves.
_FEW_CHANNELS = 8
# Rows this many bytes apart share two sets of the first cache, too few for a tile's rows.
_COLLIDING_PITCH = 2048
_CACHE_LINE = 64
_WIDE_PRODUCT = 256  # columns
_MANY_PIXELS = 4096
_COPY = ops.Elementwise("copy")


@dataclass(frozen=True)
class Layout:
    order: Order
    gap: int = 0  # unused elements after each run of the innermost axis

    def room(self, shape: Shape) -> Shape:
        """The shape of the memory that a tensor takes."""
        if not self.gap:
            return shape
        return replaced(shape, self.order[-1], shape[self.order[-1]] + self.gap)

    def strides(self, shape: Shape) -> tuple[Size, ...]:
        return dense_strides(self.room(shape), self.order)


@dataclass
class Layouts:
    of: dict[Node, Layout] = field(default_factory=dict)  # every node, should it be stored
    stored: set[Node] = field(default_factory=set)  # the nodes that must be

    def strides(self, node: Node) -> list[Size | None]:
        """The distance between neighbours along each axis, where that is constant."""
        axes = [Symbol("axis", 0, extent - 1) for extent in node.shape]
        index = tuple(0 if n == 1 else axis.expr for axis, n in zip(axes, node.shape, strict=True))
        while isinstance(node.op, ops.View) and node not in self.stored:
            index, node = node.op.locate(index, node.operands[0].shape), node.operands[0]
        offset = dot(index, self.of[node].strides(node.shape))
        return [stride(offset, axis) for axis in axes]


def choose_layouts(graph: Graph) -> Layouts:
    users = graph.users()
    outputs = set(graph.outputs)
    plain = row_major_nodes(graph)
    layouts = Layouts(stored=set(plain))
    for node in graph.nodes:
        for operand, order in _awkward_views(node, layouts):
            layouts.stored.add(operand)
            layouts.of[operand] = Layout(order)
        if node in plain or isinstance(node.op, ops.Source | ops.Control | ops.Result):
            layouts.of[node] = Layout(_row_major(node))
        else:
            natural = _natural_order(node, layouts)
            order = _wanted_order(node, users[node], natural) or natural
            layouts.of[node] = Layout(order, _gap(node, order))
        if isinstance(node.op, READ_FROM_MEMORY):
            layouts.stored.update(node.operands)
        if node in outputs and isinstance(node.op, ops.Dequantize) and _ends_integers(node):
            layouts.stored.add(node.operands[0])
        if node in outputs and node.op == _COPY and is_written_by_pixel(node.operands[0]):
            layouts.stored.add(node.operands[0])
    return layouts


def is_written_by_pixel(node: Node) -> bool:
    """Whether it ends a convolution that, in PyTorch's layout, would store lane by lane.

    As an output, it is better written channels last and then transposed.
    """
    is_large = node.rank > 2 and typical(product(node.shape[2:])) >= _MANY_PIXELS
    if not is_large or typical(node.shape[1]) < _FEW_CHANNELS or node.dtype.itemsize != 4:
        return False
    seen, waiting = {node}, [node]
    while waiting:
        if isinstance((last := waiting.pop()).op, CONVOLUTIONS):
            return True
        if isinstance(last.op, ops.POINTWISE):
            waiting += (x for x in last.operands if x.shape == node.shape and x not in seen)
            seen.update(last.operands)
    return False


def spread_inputs(graph: Graph, machine: Machine) -> Graph:
    """Copies an input whose rows collide in the cache, if a wide product reads it over and over.

    The copy is a `Pad` with no margins. Like any tensor of ours, it gets a gap after each row.
    """
    copies: dict[Node, Node] = {}

    def spread(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        if not isinstance(node.op, ops.PackedMatMul) or typical(node.shape[-1]) < _WIDE_PRODUCT:
            return None
        x, weights = operands
        source = x.operands[0] if isinstance(x.op, ops.Reshape) else x
        is_tall = typical(x.type.size) >= ops.PANEL * typical(x.shape[-1])
        if not (isinstance(source.op, ops.Input) and is_tall and _gap(x, _row_major(x))):
            return None
        if x not in copies:
            copies[x] = builder.add(ops.Pad(((0, 0),) * x.rank), x, builder.literal(0, x.dtype))
        return builder.add(node.op, copies[x], weights)

    return graph if machine.is_scalar else rewrite(graph, spread)


def row_major_nodes(graph: Graph) -> set[Node]:
    """Those that are read by the caller, by a user's kernel or by a write in place."""
    flat = [node for node in graph.nodes if isinstance(node.op, ops.Launch | ops.WriteRows)]
    writes = (node for node in flat if isinstance(node.op, ops.WriteRows))
    return {*graph.outputs, *writes, *(x for node in flat for x in node.operands)}


def _ends_integers(node: Node) -> bool:
    """Such a `Dequantize` is a step of its own, so that all before it is integer code."""
    q, scale, _ = node.operands
    return q.dtype.kind in "iu" and isinstance(scale.op, ops.Source)


def _reads_words(node: Node) -> bool:
    if not isinstance(node.op, ops.PackedMatMul | ops.PackedConv):
        return False
    return node.op.narrow is not None and node.operands[0].dtype.itemsize < 4


def _row_major(node: Node) -> Order:
    return tuple(range(node.rank))


def channels_last(node: Node) -> Order:
    return (0, *range(2, node.rank), 1)


def _gap(node: Node, order: Order) -> int:
    if node.rank < 2 or node.type.size == node.shape[order[-1]]:
        return 0
    pitch = node.shape[order[-1]] * node.dtype.itemsize
    return _CACHE_LINE // node.dtype.itemsize if pitch % _COLLIDING_PITCH == 0 else 0


def _wanted_order(node: Node, users: list[Node], natural: Order) -> Order | None:
    if isinstance(node.op, ops.View):
        return None
    for user in users:
        is_window_input = isinstance(user.op, _WINDOWED) and user.operands[0] is node
        if is_window_input and (typical(node.shape[1]) >= _FEW_CHANNELS or _reads_words(user)):
            return channels_last(node)
        if _reads_words(user):
            return _row_major(node)
    # As when attention's heads are merged: written this way, the permutation is free.
    match users:
        case [Node(op=ops.Permute(axes))] if axes[-1] == natural[-1] == node.rank - 1:
            return axes
    return None


def _natural_order(node: Node, layouts: Layouts) -> Order:
    """The order in which the node is cheapest to compute. A view has that of what it shows."""
    match node.op:
        case ops.PackedConv() | ops.DepthwiseConv():
            return channels_last(node)
        case ops.Permute(axes):
            return tuple(axes.index(axis) for axis in layouts.of[node.operands[0]].order)
        case ops.Reshape():
            return _order_with(layouts.strides(node)) or _row_major(node)
        case ops.Gather():
            return _gathered_order(node, layouts.of[node.operands[0]].order)
        case ops.Fourier() | ops.MatrixOp() | ops.QuantizeGroups() | ops.PagedAttention():
            return _row_major(node)
        case ops.Scatter():
            return layouts.of[node.operands[0]].order
        case ops.MatMul() | ops.PackedMatMul() | ops.GroupedMatMul():
            return _row_major(node)
        case ops.Strided() | ops.Attention():
            return _row_major(node)
    broadcasts = isinstance(node.op, ops.Elementwise | ops.Broadcast)
    for operand in node.operands:
        is_full = operand.shape == node.shape if broadcasts else operand.rank == node.rank
        if is_full and layouts.of[operand].order != _row_major(operand):
            return layouts.of[operand].order
    return _row_major(node)


def _gathered_order(node: Node, table: Order) -> Order:
    """The table's order, with the axes of the indices where the innermost indexed axis was."""
    indexed = len(node.operands) - 1
    new = node.rank - (len(table) - indexed)
    innermost = [axis for axis in table if axis < indexed][-1]
    groups = (range(new) if a == innermost else [a - indexed + new] * (a >= indexed) for a in table)
    return tuple(axis for group in groups for axis in group)


def _order_with(strides: list[Size | None]) -> Order | None:
    """The order that has these strides, if one does. An axis that never moves keeps its place."""
    if None in strides:
        return None
    steps = {axis: typical(step) for axis, step in enumerate(strides) if step not in (None, 0)}
    moving = iter(sorted(steps, key=lambda axis: -abs(steps[axis])))
    return tuple(next(moving) if axis in steps else axis for axis in range(len(strides)))


def _reads_rows_often(node: Node) -> bool:
    """Whether it takes overlapping windows of whole rows, which repays transposing its table."""
    if not isinstance(node.op, ops.Gather | ops.RoiAlign):
        return False
    table, *indices = node.operands
    if isinstance(node.op, ops.RoiAlign):
        return True
    width = typical(product(table.shape[len(indices) :]))
    is_windowed = indices[-1].rank > 1 and typical(node.type.size) >= 2 * typical(table.type.size)
    return is_windowed and width >= _FEW_CHANNELS and table.shape[-1] != 1


def _beneath(node: Node, *views: type[ops.View]) -> Node:
    while isinstance(node.op, views):
        node = node.operands[0]
    return node


def _is_patches(node: Node) -> bool:
    """Stored, overlapping windows would be many times their image."""
    return isinstance(_beneath(node, ops.Reshape, ops.Permute, ops.Slice).op, ops.Strided)


def _awkward_views(node: Node, layouts: Layouts) -> list[tuple[Node, Order]]:
    """The operands that an inner loop could not step through, and the order they need."""
    if _reads_rows_often(node):
        table = node.operands[0]
        is_awkward = isinstance(table.op, ops.View) and table not in layouts.stored
        return [(table, _row_major(table))] * (is_awkward and layouts.strides(table)[-1] != 1)
    if isinstance(node.op, ops.MatMul):
        merged = (_beneath(x, ops.Permute) for x in node.operands)
        uneven = (x for x in merged if x not in layouts.stored and None in layouts.strides(x))
        return [(x, _row_major(x)) for x in uneven if not _is_patches(x)]
    if not isinstance(node.op, ops.PACKED):
        return []
    x, weights = node.operands
    x_strides, weight_strides = map(layouts.strides, node.operands)
    awkward = []
    if isinstance(node.op, ops.PackedMatMul):
        if x_strides[-1] is None or (_reads_words(node) and x_strides[-1] != 1):
            awkward.append((x, _row_major(x)))
    elif None in x_strides or (
        (isinstance(node.op, ops.DepthwiseConv) or _reads_words(node)) and x_strides[1] != 1
    ):
        awkward.append((x, channels_last(x)))
    if weight_strides[-1] != 1 or weight_strides[-2] not in (0, ops.PANEL):
        awkward.append((weights, _row_major(weights)))
    return [
        (view, order)
        for view, order in awkward
        if isinstance(view.op, ops.View) and view not in layouts.stored
    ]
