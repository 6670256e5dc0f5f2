"""Turns the functional update of a part of a tensor into writes in place.

    new = concat(old[:3], x, old[4:])         ->   new = write_rows(old, x, offsets)
    new = permute(scatter(permute(old), ...))  ->   new = write_rows(old, ..., offsets)

Each write makes a new version of the tensor. A node that is a view of some version is rebuilt as
that view, and each write waits for the readers of the version before it. This must be the last
pass, for no other knows of that rule. An update that it leaves alone is copied in after the call.

The tensor is an input, state, or the first result in a chain of updates, as `y[i] = h` in an
unrolled loop gives. Such a chain would otherwise copy all of `y` at each step.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensmith.core.dtypes import FLOAT32, NARROW_FLOATS
from tensmith.core.shapes import Index, Shape, flatten
from tensmith.core.symbolic import Size, Symbol, product, stride, typical
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import remove_dead_code, rewrite

_RENAMINGS = (ops.Reshape, ops.Permute, ops.Cast)
_ROW_COST = 8  # in elements: that of its offset, and of scalar code if it is short


@dataclass(frozen=True)
class _Views:
    """Some views of a tensor that is written in place."""

    input: Node
    views: tuple[tuple[ops.View, Shape], ...] = ()  # each with the shape that it gives

    @property
    def shape(self) -> Shape:
        return self.views[-1][1] if self.views else self.input.shape

    @property
    def is_writable(self) -> bool:
        return not any(isinstance(view, ops.Broadcast | ops.Strided) for view, _ in self.views)

    def then(self, view: ops.View, shape: Shape) -> "_Views":
        """Views must not pile up along a chain of writes: too deep a one would be stored."""
        views = self.views
        if views and all(isinstance(x, ops.Reshape) for x in (views[-1][0], view)):
            views = views[:-1]
        whole, longer = _Views(self.input), _Views(self.input, (*views, (view, shape)))
        return whole if longer.equals(whole) else longer

    def offset(self, index: Index) -> Size:
        shapes = [self.input.shape, *(shape for _, shape in self.views)]
        for (view, _), operand in reversed(list(zip(self.views, shapes, strict=False))):
            index = view.locate(index, operand)
        return flatten(index, self.input.shape)

    def equals(self, other: "_Views") -> bool:
        if (self.input, self.shape) != (other.input, other.shape):
            return False
        index = _any_index(self.shape)[1]
        return self.offset(index) == other.offset(index)

    def dense_axes(self, most: int) -> int:
        """How many of the last axes, up to `most`, lie in one run of memory."""
        symbols, index = _any_index(self.shape)
        offset = self.offset(index)
        for count in range(most):
            axis = len(self.shape) - 1 - count
            step = product(self.shape[axis + 1 :])
            if self.shape[axis] != 1 and stride(offset, symbols[axis]) != step:
                return count
        return most

    def of(self, g: GraphBuilder, x: Node) -> Node:
        for view, _ in self.views:
            x = g.add(view, x)
        return x


@dataclass(frozen=True, eq=False)
class _Update:
    node: Node  # the scatter or the concatenation that it is part of
    window: _Views
    values: Node
    indices: tuple[Node, ...] = ()

    @property
    def row_axes(self) -> int:
        return self.window.dense_axes(len(self.window.shape) - len(self.indices))

    @property
    def matrix(self) -> tuple[Size, Size]:
        """How many rows it writes, and their width."""
        split = self.values.rank - self.row_axes
        return product(self.values.shape[:split]), product(self.values.shape[split:])

    @property
    def cost(self) -> int:
        rows, width = self.matrix
        return typical(rows * (width + _ROW_COST))


@dataclass(frozen=True)
class _Version:
    """What a node is: a window on an input, after some writes."""

    window: _Views
    writes: tuple[_Update, ...] = ()
    outside: int = 0  # how many of the first writes may reach beyond the window
    is_exact: bool = True  # Not so for a narrow float, between a write and its rounding.


_Versions = dict[Node, _Version]
_Writes = dict[Node, tuple[_Update, ...]]  # into each tensor, in order


def update_in_place(graph: Graph, updates: Sequence[int]) -> Graph:
    """`updates` has the number of the input that each of the last outputs is the new value of."""
    targets = [graph.inputs[number] for number in updates]
    versions, writes = _find_versions(graph, targets), _Writes()
    first_update = len(graph.outputs) - len(updates)
    for target, output in zip(targets, graph.outputs[first_update:], strict=True):
        last = versions.get(output)
        if last and last.window == _Views(target) and last.is_exact and _pays(last.writes, target):
            writes[target] = last.writes
    real = _along(versions, writes)
    in_place = {first_update + n for n, target in enumerate(targets) if target in writes}
    for chain_versions, chains in _find_chains(graph, set(real)):
        real, writes = real | chain_versions, writes | chains
    if not writes:
        return graph
    exact = {node: x for node, x in real.items() if x.is_exact}
    rebuilder = _Rebuilder(graph, exact, [x for own in writes.values() for x in own])
    return _after_readers(rebuilder.finish(in_place))


def _along(versions: _Versions, writes: _Writes) -> _Versions:
    """The versions that these writes pass through."""
    return {
        node: x
        for node, x in versions.items()
        if x.window.input in writes and x.writes == writes[x.window.input][: len(x.writes)]
    }


def _find_chains(graph: Graph, taken: set[Node]) -> Iterator[tuple[_Versions, _Writes]]:
    """The longest chain from each first update, if it pays; then those that fork from them."""
    users = graph.users()

    def result(node: Node) -> Node:
        """An update as it is stored: a narrow float is rounded after it."""
        last = node
        while len(users[last]) == 1 and isinstance(users[last][0].op, ops.Permute | ops.Cast):
            (last,) = users[last]
            if isinstance(last.op, ops.Cast):
                return last if last.dtype in NARROW_FLOATS else node
        return node

    def copies(node: Node) -> bool:
        table = node.operands[0]
        is_shared = len(users[table]) > 1 or isinstance(table.op, ops.View | ops.Cast)
        return is_shared or isinstance(node.op, ops.Concat)

    def is_written_back(node: Node) -> bool:
        """As `y[i, j] = h` updates a row of `y`, and then `y`."""
        while len(users[node]) == 1 and isinstance(users[node][0].op, _RENAMINGS):
            (node,) = users[node]
        return any(isinstance(x.op, ops.Concat) and _is_update(x) for x in users[node])

    starts = {result(x): x for x in graph.nodes if _is_update(x) and not is_written_back(x)}
    while len(starts := {x: y for x, y in starts.items() if taken.isdisjoint((x, y))}) > 1:
        versions, longest = _find_versions(graph, starts, taken), _Writes()
        for x in versions.values():
            if x.is_exact and len(x.writes) >= len(longest.get(x.window.input, ())):
                longest[x.window.input] = x.writes
        real, copied = _along(versions, longest), Counter[Node]()
        taken |= {*real, *(starts[root] for root in longest)}
        for node, x in real.items():
            if node is not x.window.input and _is_update(node) and copies(node):
                copied[x.window.input] += typical(node.type.size)
        chains = {  # In place, the values are stored first.
            root: own
            for root, own in longest.items()
            if 0 < 2 * sum(x.cost for x in own) < copied[root]
        }
        yield _along(versions, chains), chains


def _is_update(node: Node) -> bool:
    if not isinstance(node.op, ops.Concat):
        return isinstance(node.op, ops.Scatter)
    return any(x.op == cut and x.operands[0].shape == node.shape for x, cut in _parts(node))


def _any_index(shape: Shape) -> tuple[list[Symbol], Index]:
    symbols = [Symbol("axis", 0, extent - 1) for extent in shape]
    return symbols, tuple(0 if n == 1 else x.expr for x, n in zip(symbols, shape, strict=True))


def _pays(writes: Sequence[_Update], target: Node) -> bool:
    """Each element is saved before it is written, so writing all of them would gain nothing."""
    return bool(writes) and sum(x.cost for x in writes) <= typical(target.type.size)


def _find_versions(
    graph: Graph, roots: Collection[Node], taken: Collection[Node] = ()
) -> _Versions:
    """Of each of `roots` that is not itself a version of an earlier one."""
    versions = _Versions()
    for node in (x for x in graph.nodes if x not in taken):
        if isinstance(node.op, ops.Concat):
            version = _concatenated(node, versions)
        else:
            source = versions.get(node.operands[0]) if node.operands else None
            version = source and _following(node, source)
        if version or node in roots:
            versions[node] = version or _Version(_Views(node))
    return versions


def _following(node: Node, x: _Version) -> _Version | None:
    stored = x.window.input.dtype
    match node.op:
        case ops.Elementwise("copy"):
            return x
        case ops.Reshape() | ops.Permute() as view:
            return replace(x, window=x.window.then(view, node.shape))
        case ops.View() as view:
            return replace(x, window=x.window.then(view, node.shape), outside=len(x.writes))
        case ops.Cast(dtype) if stored in NARROW_FLOATS and dtype in (stored, FLOAT32):
            return replace(x, is_exact=x.is_exact or dtype == stored)
        case ops.Scatter(function) if x.window.is_writable and (
            node.dtype == stored or not function
        ):
            write = _Update(node, x.window, node.operands[1], node.operands[2:])
            return replace(x, writes=(*x.writes, write), is_exact=node.dtype == stored)
    return None


def _concatenated(node: Node, versions: Mapping[Node, _Version]) -> _Version | None:
    """The parts that are the same slices of one tensor stay, and the others are written."""
    parts = list(_parts(node))
    kept = {part: part.operands[0] for part, cut in parts if part.op == cut}
    base = next((x for x in kept.values() if x in versions and x.shape == node.shape), None)
    if base is None or not (x := versions[base]).window.is_writable:
        return None
    for part, cut in parts:
        window, inner = x.window.then(cut, part.shape), versions.get(part)
        if part.op == cut and kept[part] is base:
            continue
        is_written = (
            inner
            and inner.window.equals(window)
            and inner.outside <= len(x.writes)
            and inner.writes[: len(x.writes)] == x.writes
        )
        writes = inner.writes if inner and is_written else (*x.writes, _Update(node, window, part))
        x = replace(x, writes=writes, is_exact=node.dtype == x.window.input.dtype)
    return x


def _parts(node: Node) -> Iterator[tuple[Node, ops.Slice]]:
    assert isinstance(node.op, ops.Concat)
    start: Size = 0
    for part in node.operands:
        yield part, ops.Slice(node.op.axis, start, part.shape[node.op.axis])
        start = start + part.shape[node.op.axis]


class _Rebuilder:
    def __init__(
        self, graph: Graph, versions: Mapping[Node, _Version], writes: Sequence[_Update]
    ) -> None:
        self.graph, self.versions, self.g = graph, versions, GraphBuilder()
        self.new: dict[Node, Node] = {}
        self.tables: dict[Node, list[Node]] = {}  # each tensor's versions so far
        self.edges: dict[Node, list[Node]] = {}  # that a node which is not rebuilt hands on
        self.writes_at = defaultdict(list)
        for write in writes:
            self.writes_at[write.node].append(write)
        self.by_version = defaultdict(list)
        for node, version in versions.items():
            self.by_version[version.window.input, len(version.writes)].append(node)

    def finish(self, in_place: set[int]) -> Graph:
        g, graph = self.g, self.graph
        for node in graph.nodes:
            if isinstance(node.op, ops.Input):
                self.new[node] = g.add(node.op)
                self.tables[node] = [self.new[node]]
                continue
            earlier = [y for x in (*node.operands, *node.after) for y in self.edges.get(x, ())]
            g.origins, g.after = node.origins, ()
            g.follow([*earlier, *map(self._value, node.after)])
            for write in self.writes_at[node]:
                self._write(write)
            if node in self.versions and self.versions[node].window.input is node:
                self.tables[node] = [
                    g.apply("copy", g.add(node.op, *map(self._value, node.operands)))
                ]
            elif node in self.versions:
                self.edges[node] = list(g.after)
            else:
                self.new[node] = g.add(node.op, *map(self._value, node.operands))
        outputs = []
        for number, node in enumerate(graph.outputs):
            g.origins, g.after = node.origins or g.origins, tuple(self.edges.get(node, ()))
            value = self._value(node)
            is_borrowed = node in self.versions and self.versions[node].window.input in graph.inputs
            if is_borrowed and number not in in_place:  # It needs memory of its own.
                value = g.apply("copy", g.add(ops.Reshape(value.shape), value))
            outputs.append(g.in_order(value))
        return remove_dead_code(g.finish(outputs, graph.dimensions, graph.conditions))

    def _value(self, node: Node) -> Node:
        if node in self.new:
            return self.new[node]
        version, after = self.versions[node], self.g.after
        self.g.after = ()
        table = self.tables[version.window.input][len(version.writes)]
        value = self.g.cast(version.window.of(self.g, table), node.dtype)
        self.g.after = after
        return value

    def _write(self, write: _Update) -> None:
        g, window, (count, width) = self.g, write.window, write.matrix
        tables = self.tables[window.input]
        # What is read after this write is copied before it. Most of these copies are dead code.
        for node in self.by_version[window.input, len(tables) - 1]:
            self.new[node] = g.apply("copy", self._value(node))
        places = window.of(g, g.reshape(g.iota(window.input.type.size), window.input.shape))
        for axis in range(places.rank - write.row_axes, places.rank):
            places = g.slice(places, axis, 0, 1)
        op = write.node.op
        if isinstance(op, ops.Scatter):
            places = g.take(places, list(map(self._value, write.indices)), op.wraps)
        rows = g.reshape(g.cast(self._value(write.values), window.input.dtype), (count, width))
        function = op.function if isinstance(op, ops.Scatter) else None
        op = ops.WriteRows(function, is_logged=isinstance(window.input.op, ops.Input))
        tables.append(g.add(op, tables[-1], rows, g.reshape(places, [count])))


def _after_readers(graph: Graph) -> Graph:
    shown: dict[Node, Node] = {}  # the node that each is, or is a view of
    readers: defaultdict[Node, list[Node]] = defaultdict(list)

    def rule(g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node:
        if isinstance(node.op, ops.WriteRows):
            g.follow(readers[operands[0]])
        result = g.add(node.op, *operands)
        shown[result] = shown[operands[0]] if isinstance(node.op, ops.View) else result
        for operand in () if isinstance(node.op, ops.View) else operands:
            readers[shown[operand]].append(result)
        return result

    return rewrite(graph, rule)
