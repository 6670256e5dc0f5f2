"""Builds a graph node by node, checking types as it goes."""

from collections.abc import Iterable, Sequence

from tensmith.core.constants import Data
from tensmith.core.dtypes import INT64, Array, DType, Number, convert
from tensmith.core.origin import Origin
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Condition, Dimension, Expr, Size
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node, Op, TensorType


class GraphBuilder:
    """A method that would change nothing, such as a cast to the same type, adds no node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Node] = []
        # Stamped on each new node.
        self.origins: tuple[Origin, ...] = ()
        self.after: tuple[Node, ...] = ()
        self._assertions: list[Node] = []

    @staticmethod
    def continuing(graph: Graph) -> "GraphBuilder":
        builder = GraphBuilder()
        builder.nodes, builder.inputs = list(graph.nodes), list(graph.inputs)
        return builder

    def add(self, op: Op, *operands: Node) -> Node:
        result = op.infer(*(operand.type for operand in operands))
        if isinstance(op, ops.Source):
            node = Node(op, (), result)
        else:
            node = Node(op, operands, result, self.origins, self.after)
        self.nodes.append(node)
        if isinstance(op, ops.Input):
            self.inputs.append(node)
        return node

    def finish(
        self,
        outputs: Sequence[Node],
        dimensions: Sequence[Dimension] = (),
        conditions: Sequence[Condition] = (),
    ) -> Graph:
        if self._assertions and outputs:
            self.after = tuple(self._assertions)
            outputs = [self.apply("copy", outputs[0]), *outputs[1:]]
        nodes, inputs = tuple(self.nodes), tuple(self.inputs)
        return Graph(nodes, inputs, tuple(outputs), tuple(dimensions), tuple(conditions))

    def drop_since(self, count: int) -> None:
        """Takes back the checks among all but the first nodes. The rest is dead code."""
        late = set(self.nodes[count:])
        self._assertions = [node for node in self._assertions if node not in late]

    def follow(self, nodes: Iterable[Node]) -> None:
        """Orders new nodes after these too. A source is there from the start."""
        earlier = (node for node in nodes if not isinstance(node.op, ops.Source))
        self.after = tuple(dict.fromkeys((*self.after, *earlier)))

    def in_order(self, x: Node) -> Node:
        """`x`, or a copy if it does not yet follow all that new nodes do."""
        return x if set(self.after) <= set(x.after) else self.apply("copy", x)

    def results(self, op: ops.Control, *operands: Node) -> list[Node]:
        """Adds a loop or a branch."""
        node = self.add(op, *operands)
        return [self.add(ops.Result(n, kind), node) for n, kind in enumerate(op.results)]

    def term(self, x: Node) -> Term:
        return Term(x, self.apply, self.cast)

    def input(self, name: str, dtype: DType, shape: Shape) -> Node:
        return self.add(ops.Input(name, TensorType(dtype, shape)))

    def constant(self, data: Array | Data) -> Node:
        return self.add(ops.Constant(data if isinstance(data, Data) else Data.of(data)))

    def literal(self, value: Number | Expr, dtype: DType) -> Node:
        return self.add(
            ops.Literal(value if isinstance(value, Expr) else convert(value, dtype), dtype)
        )

    def full(self, shape: Sequence[Size], value: Number | Expr, dtype: DType) -> Node:
        return self.broadcast(self.literal(value, dtype), shape)

    def apply(self, function: str, *operands: Node | Number | Expr) -> Node:
        """An elementwise function. A number takes the type of the last operand that is a node."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Node))
        nodes = (x if isinstance(x, Node) else self.literal(x, dtype) for x in operands)
        return self.add(ops.Elementwise(function), *nodes)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.add(ops.Cast(dtype), x)

    def reduce(self, function: str, x: Node, axes: Sequence[int]) -> Node:
        axes = sorted(axis for axis in axes if x.shape[axis] != 1)
        return self.add(ops.Reduce(function, tuple(axes)), x) if axes else x

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        return x if x.shape == tuple(shape) else self.add(ops.Reshape(tuple(shape)), x)

    def flat(self, x: Node) -> Node:
        return self.reshape(x, [x.type.size])

    def broadcast(self, x: Node, shape: Sequence[Size]) -> Node:
        return x if x.shape == tuple(shape) else self.add(ops.Broadcast(tuple(shape)), x)

    def permute(self, x: Node, axes: Sequence[int]) -> Node:
        return x if list(axes) == list(range(x.rank)) else self.add(ops.Permute(tuple(axes)), x)

    def move_axis(self, x: Node, source: int, destination: int) -> Node:
        axes = list(range(x.rank))
        axes.insert(destination % x.rank, axes.pop(source))
        return self.permute(x, axes)

    def slice(self, x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
        if (start, length, step) == (0, x.shape[axis], 1):
            return x
        return self.add(ops.Slice(axis, start, length, step), x)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        return parts[0] if len(parts) == 1 else self.add(ops.Concat(axis), *parts)

    def pad(self, x: Node, margins: Sequence[tuple[Size, Size]], fill: Node | Number = 0) -> Node:
        """Pads the last axes, one for each pair of margins."""
        if all(pair == (0, 0) for pair in margins):
            return x
        untouched = ((0, 0),) * (x.rank - len(margins))
        fill = fill if isinstance(fill, Node) else self.literal(fill, x.dtype)
        return self.add(ops.Pad((*untouched, *margins)), x, fill)

    def take(self, table: Node, indices: Sequence[Node], wraps: bool = False) -> Node:
        return self.add(ops.Gather(wraps), table, *(self.cast(index, INT64) for index in indices))

    def iota(self, extent: Size, trailing: int = 0) -> Node:
        """0, 1, 2 and so on, along an axis that has `trailing` others after it."""
        return self.reshape(self.add(ops.Iota(extent)), (extent, *(1,) * trailing))

    def positions(self, x: Node, axis: int) -> Node:
        """Each element's position along an axis, in a shape that broadcasts to that of `x`."""
        return self.iota(x.shape[axis], x.rank - 1 - axis)

    def indices_along(self, index: Node, axis: int) -> list[Node]:
        """Indices for all axes: `index` for one, and each element's own position for the rest."""
        return [index if a == axis else self.positions(index, a) for a in range(index.rank)]

    def take_along(self, x: Node, axis: int, index: Node, wraps: bool = False) -> Node:
        """`x` with one axis replaced by all the axes of `index`."""
        taken = self.take(self.move_axis(x, axis, 0), [index], wraps)
        new = index.rank
        return self.permute(
            taken, [*range(new, new + axis), *range(new), *range(new + axis, taken.rank)]
        )

    def checked(self, x: Node, holds: Node, reason: str) -> Node:
        """`x`, but the call fails where `holds` is false."""
        return self.add(
            ops.Checked(f"{self.origins[0]}: {reason}"), x, self.broadcast(holds, x.shape)
        )

    def insist(self, holds: Node, reason: str) -> None:
        """The call fails unless this is true, even if no result depends on it."""
        self.keep(self.checked(holds, holds, reason))

    def keep(self, node: Node) -> None:
        """The node is computed even if no result depends on it, for it may fail."""
        self._assertions.append(node)
