"""Finds the layers that have weights to narrow, and the activations that need a scale."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

from tensmith.core.constants import Data, is_finite
from tensmith.core.dtypes import FLOAT32
from tensmith.core.symbolic import typical
from tensmith.graph import ops
from tensmith.graph.folding import transposed
from tensmith.graph.ir import Node
from tensmith.graph.program import Entry
from tensmith.passes.fold_scales import channel_axis, is_channel_step
from tensmith.passes.quantised_values import known

_SMALLEST_TABLE = 1 << 12  # elements; a smaller one is not worth any error


@dataclass(frozen=True)
class Activation:
    """An activation, with the axis that its channels lie along: 1, -1, or none that is known."""

    node: Node
    axis: int | None


@dataclass(frozen=True, eq=False)
class Layer:
    """A product with constant weights, or a table whose rows are looked up."""

    node: Node
    weights: Data  # `[outputs, inputs, *window]`, or the table
    source: Activation | None = None  # what a product reads, before any padding
    bias: Node | None = None  # the addition of one that follows it
    # Its input is made of tokens, whose sizes differ too much for one scale, so each gets its own.
    by_token: bool = False

    @property
    def module(self) -> str:
        return self.node.origins[0].module

    @property
    def cost(self) -> int:
        """Roughly in multiply-adds, of which fetching a weight is worth several."""
        return (
            typical(self.node.flops) // 2
            + 8 * math.prod(self.weights.shape) * (self.source is not None)
            + 1
        )


class Layers:
    def __init__(self, entry: Entry, watched: Iterable[Node] = ()) -> None:
        """`watched` are further nodes to calibrate."""
        self.entry, self.graph = entry, (graph := entry.graph)
        self._users = graph.users()
        self.all: list[Layer] = []
        self._axes: dict[Node, int | None] = {}
        tokens: set[Node] = set()
        for node in graph.nodes:
            self._axes[node] = _channel_axis(node, self._axes)
            is_row_sum = isinstance(node.op, ops.Reduce) and node.op.axes == (node.rank - 1,)
            is_mixer = isinstance(node.op, ops.Attention | ops.Control) or _is_lookup(node)
            if is_row_sum or is_mixer or not tokens.isdisjoint(node.operands):
                tokens.add(node)
            if layer := self._layer_at(node, node in tokens):
                self.all.append(layer)
        bodies = (x for y in graph.nodes if isinstance(y.op, ops.Control) for x in y.op.graphs)
        self.inner = {x: Layers(replace(entry, graph=x)) for x in bodies}
        self.readers: defaultdict[Activation, list[Layer]] = defaultdict(list)
        for layer in self.all:
            if layer.source:
                self.readers[layer.source].append(layer)
        fixed = [layer for layer in self.all if layer.source and not layer.by_token]
        read = {activation.node: activation for activation in self.readers}
        self.watched = {x: read.get(x, Activation(x, self._axes[x])) for x in watched}
        activations = {*self.readers, *self.stored_between(fixed).values(), *self.watched.values()}
        # A name for each activation that is the same in a graph for other shapes. Entries share
        # that of a layer's input, so that they quantise its weights alike and store them once.
        self.names: dict[Activation, Hashable] = {}
        position, counts = {node: n for n, node in enumerate(graph.nodes)}, Counter[Hashable]()
        for x in sorted(activations, key=lambda x: (position[x.node], x.axis or 0)):
            reader = next(iter(self.readers.get(x, ())), None)
            place: Hashable = entry.name, (reader or x).node.origins[-1:], bool(reader), x.axis
            if reader and reader.weights.names:
                place = reader.weights.names, reader.weights.shape, x.axis
            counts[place] += 1
            self.names[x] = place, counts[place]

    @property
    def at_any_depth(self) -> list[Layer]:
        """With those inside loops and branches, which calibration does not see."""
        return [*self.all, *(x for inner in self.inner.values() for x in inner.at_any_depth)]

    def stored_between(self, layers: Collection[Layer]) -> dict[Node, Activation]:
        """The tensors that go to memory on the way from one of these products to another."""
        products, outputs = {layer.node for layer in layers}, set(self.graph.outputs)
        after, stored = set(products), set[Node]()
        homes: dict[Node, int] = {}  # the position of the node in whose kernel each is computed
        for position, node in enumerate(self.graph.nodes):
            operands = [x for x in node.operands if x in homes]
            if _passes_on(node) and not after.isdisjoint(operands):
                after.add(node)
            if isinstance(node.op, (*ops.POINTWISE, ops.Reshape)) and operands:
                homes[node] = max(homes[x] for x in operands)
            elif not isinstance(node.op, ops.Constant | ops.Literal):
                homes[node] = position
            if not isinstance(node.op, ops.Concat):  # whose parts are written straight into it
                stored.update(x for x in operands if homes[x] != homes[node])
        before: set[Node] = set()
        for node in reversed(self.graph.nodes):
            users = self._users[node]
            is_exempt = any(
                isinstance(x.op, ops.Conv | ops.MatMul) and x not in products for x in users
            )
            if not is_exempt and any(
                x in products or (x in before and _passes_on(x)) for x in users
            ):
                before.add(node)
        # In the graph's order, for a tensor may be read along two axes, and the last reader wins.
        sources = {x.source.node: x.source for x in self.all if x.source and x.node in products}
        return {
            node: sources.get(node, Activation(node, self._axes[node]))
            for node in (stored & after & before) - outputs
            if node.dtype == FLOAT32 and node.rank and not isinstance(node.op, ops.Pad)
        }

    def _layer_at(self, node: Node, is_tokens: bool) -> Layer | None:
        if node.dtype != FLOAT32 or node.type.size == 0:
            return None
        if _is_lookup(node):
            table = node.operands[0].op
            assert isinstance(table, ops.Constant)
            fits = math.prod(table.data.shape) >= _SMALLEST_TABLE and is_finite(table.data)
            return Layer(node, table.data) if fits else None
        if not isinstance(node.op, ops.Conv | ops.MatMul) or node.op.sums is not None:
            return None
        (x, weights), is_conv = node.operands, isinstance(node.op, ops.Conv)
        if not isinstance(weights.op, ops.Constant) or not (is_conv or weights.rank == 2):
            return None
        if not is_finite(weights.op.data):
            return None
        users = self._users[node]
        is_biased = (
            len(users) == 1
            and node not in self.graph.outputs
            and users[0].op == ops.Elementwise("add")
            and is_channel_step(users[0], node, channel_axis(node))
        )
        by_token = is_tokens and not is_conv
        source = (
            Activation(unpadded(x, 0), 1)
            if is_conv
            else Activation(_unflattened(x) if by_token else x, -1)
        )
        data = weights.op.data if is_conv else transposed(weights.op.data)
        return Layer(node, data, source, users[0] if is_biased else None, by_token)


def unpadded(x: Node, fill: float) -> Node:
    """What lies inside a border of this value."""
    is_border = isinstance(x.op, ops.Pad) and x.op.margins[:2] == ((0, 0),) * 2
    return x.operands[0] if is_border and known(x.operands[1]) == fill else x


def _channel_axis(node: Node, earlier: Mapping[Node, int | None]) -> int | None:
    """Where the outputs of the products before it lie. No other axis may have scales of its own."""
    if isinstance(node.op, ops.Conv | ops.MatMul):
        axis = 1 if isinstance(node.op, ops.Conv) else -1
    else:
        axes = {
            earlier[x]
            for x in node.operands
            if x.rank == node.rank or isinstance(node.op, ops.Reshape)
        }
        found = [axis for axis in axes if axis is not None]
        if len(found) != 1 or not (_passes_on(node) and node.rank > 1):
            return None
        (axis,) = found
        before, after = (
            x.shape[:2] if axis == 1 else x.shape[-1:] for x in (node.operands[0], node)
        )
        if isinstance(node.op, ops.Permute):
            return {1: 1, node.rank - 1: -1}.get(node.op.axes.index(axis % node.rank))
        if isinstance(node.op, ops.Reshape | ops.Strided) and before != after:
            return None
    return axis if isinstance(node.shape[axis], int) else None


def _unflattened(x: Node) -> Node:
    has_same_rows = isinstance(x.op, ops.Reshape) and x.operands[0].shape[-1:] == x.shape[-1:]
    return x.operands[0] if has_same_rows else x


def _is_lookup(node: Node) -> bool:
    if not isinstance(node.op, ops.Gather) or len(node.operands) != 2:
        return False
    return isinstance(node.operands[0].op, ops.Constant) and node.operands[0].rank == 2


def _passes_on(node: Node) -> bool:
    """Whether it is among what an integer network has between its products."""
    if isinstance(node.op, ops.Reduce):
        return node.op.function == "add" and node.op.axes[0] >= 2
    return isinstance(node.op, (*ops.POINTWISE, ops.View, ops.Pad, ops.Concat, ops.Pool))
