"""The graph builder that ONNX's rules use. It also settles their questions about sizes.

A file proves nothing about its dynamic sizes. Where a rule has to know, as whether two of them
broadcast by being equal, the builder assumes what is usual, and a call checks that.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensmith.core.dtypes import FLOATS, INT64, NARROW_FLOATS, Array, DType, Number, working
from tensmith.core.origin import Problem
from tensmith.core.shapes import Shape, replaced
from tensmith.core.symbolic import (
    ComputedSize,
    Condition,
    Expr,
    Room,
    Size,
    at_most,
    bounds,
    is_computed,
    typical,
)
from tensmith.frontends.onnx import known
from tensmith.frontends.onnx.reading import Unsupported, is_modest
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.interpreter import by_definition, constant_value
from tensmith.graph.ir import IllTyped, Node, Op
from tensmith.graph.random import Generator

# In the message of a failed assumption. A build for the very sizes of that call may still serve it.
ASSUMED = "was not compiled for these sizes"

Ints = Node | Sequence[int] | int  # an input in newer opsets, and an attribute in older ones


class NeedsValues(Exception):
    """The graph can be built only for known values of these inputs."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)


@dataclass
class Notes:
    """What is found in a graph and in all the graphs inside it."""

    computes_sizes: bool
    is_fixed: bool  # An input that gives a size is then specialised on.
    conditions: dict[Size, Condition] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    needs: set[str] = field(default_factory=set)  # the inputs whose values some node lacks
    has_size_inputs: bool = False  # whose values give computed sizes


class Builder(GraphBuilder):
    """Equal nodes are built once, so that equal computed sizes are one symbol."""

    def __init__(self, notes: Notes, is_inner: bool = False) -> None:
        super().__init__()
        self.notes, self.is_inner = notes, is_inner
        self.random = Generator(self)
        self.known: dict[Node, Array] = {}
        self.opset = 0  # of the node that is being imported
        self.wanted: Sequence[bool] = ()  # whether it names each of its outputs
        self._built: dict[tuple[Op, tuple[Node, ...]], Node] = {}
        self._sizes: dict[known.Element, Size] = {}
        self._unrounded: dict[Node, Node] = {}

    def inner(self) -> "Builder":
        """For the body of a loop or a branch."""
        inner = Builder(self.notes, is_inner=True)
        inner.origins = self.origins
        return inner

    @contextmanager
    def trial(self) -> Iterator[None]:
        """If it fails, it has assumed nothing. Its error then tells of the first problem inside."""
        notes, count = self.notes, len(self.notes.problems)
        conditions = dict(notes.conditions)
        try:
            yield
        except (Unsupported, IllTyped) as error:
            inside, notes.conditions = notes.problems[count:], conditions
            del notes.problems[count:]
            raise Unsupported(
                f"{inside[0].origin}: {inside[0].reason}" if inside else str(error)
            ) from None

    def receive(self, outer: "Builder", x: Node) -> Node:
        """A value of the graph around. A weight is held here too, so that it can be packed."""
        if x in outer.known and self.is_settled(outer.known[x]):
            return self.tensor(outer.known[x], x.dtype)
        if _is_weight(x):
            return self.add(x.op, *(self.receive(outer, y) for y in x.operands))
        return self.input("", x.dtype, x.shape)

    def passed(self, values: Iterable[Node]) -> list[Node]:
        """Those that `receive` makes inputs of."""
        held = (x for x in values if not (x in self.known and self.is_settled(self.known[x])))
        return [x for x in held if not _is_weight(x)]

    def add(self, op: Op, *operands: Node) -> Node:
        if isinstance(op, ops.Elementwise):
            operands = self.broadcasting(operands)
        if (node := self._built.get((op, operands))) is None:
            node = super().add(op, *operands)
            least = tuple(bounds(n)[0] for n in node.shape)
            if any(at_most(n, -1) for n in node.shape) or not is_modest(least):
                raise IllTyped(f"it gives a tensor of the absurd shape {list(node.shape[:9])}")
            value = known.evaluate(node, [self.known.get(x) for x in operands])
            if value is not None:
                self.known[node] = value
                is_number = value.size == 1 and node.dtype == working(node.dtype)
                is_plain = value.dtype != object or (node.dtype == INT64 and self.is_settled(value))
                if is_number and is_plain and not isinstance(op, ops.Literal | ops.Broadcast):
                    node = self.full(node.shape, value.item(), node.dtype)
            self._built[op, operands] = node
        return node

    def tensor(self, values: Array | Sequence[Size], dtype: DType = INT64) -> Node:
        """Of numbers and sizes."""
        array = np.array(values, object) if not isinstance(values, np.ndarray) else values
        if array.dtype == object and any(isinstance(x, Expr) for x in array.flat):
            parts = [self.full([1], x, INT64) for x in array.flat]
            return self.cast(self.reshape(self.concat(parts, 0), array.shape), dtype)
        if array.size == 1 and dtype == working(dtype):
            return self.full(array.shape, array.item(), dtype)
        return self.constant(array.astype(dtype))

    def widened(self, x: Node) -> Node:
        """In the type that arithmetic is done in. As in ONNX Runtime, no step rounds to float16."""
        return self._unrounded.get(x) or self.cast(x, working(x.dtype))

    def narrowed(self, x: Node, dtype: DType) -> Node:
        result = self.cast(x, dtype)
        if dtype in NARROW_FLOATS and x.dtype in FLOATS:
            self._unrounded[result] = x
        return result

    def scalar(self, x: Node) -> Node:
        return self.reshape(x, ())

    def number(self, x: Node | Number, dtype: DType) -> Node:
        return self.cast(self.scalar(x), dtype) if isinstance(x, Node) else self.literal(x, dtype)

    # What is assumed of sizes.

    def assume(self, slack: Size, what: str = "the sizes do not fit") -> None:
        """That it is not negative."""
        if at_most(slack, -1):
            raise IllTyped(what)
        if not at_most(0, slack):
            condition = Condition(slack, f"{self.origins[0]} {ASSUMED}")
            self.notes.conditions.setdefault(slack, condition)

    def is_at_most(self, a: Size, b: Size) -> bool:
        """As it is at typical sizes, and from now on at all."""
        answer = at_most(a, b) or (not at_most(b + 1, a) and typical(b - a) >= 0)
        self.assume(b - a if answer else a - b - 1)
        return answer

    def equated(self, a: Size, b: Size) -> Size:
        """The simpler of two sizes that have to be equal."""
        if a != b:
            for slack in (a - b, b - a):
                self.assume(slack, f"the sizes {a} and {b} must be equal")
        return min(a, b, key=lambda n: (isinstance(n, Expr), is_computed(n), len(str(n))))

    def fitted(self, x: Node, shape: Sequence[Size]) -> Node:
        """`x`, which must have this shape, with its sizes spelled so."""
        if x.rank != len(shape):
            raise IllTyped(f"an operand has {x.rank} axes, and needs {len(shape)}")
        for axis, wanted in enumerate(shape):
            self.equated(x.shape[axis], wanted)
            x = self.slice(x, axis, 0, wanted)
        return x

    def broadcast_shape(self, shapes: Iterable[Sequence[Size]]) -> Shape:
        found: dict[int, Size] = {}
        for shape in shapes:
            for axis, n in enumerate(shape, -len(shape)):
                old = found.get(axis, 1)
                found[axis] = old if n == 1 else n if old == 1 else self.equated(old, n)
        return tuple(found[axis] for axis in sorted(found))

    def broadcasting(self, operands: Sequence[Node]) -> tuple[Node, ...]:
        shape = self.broadcast_shape(x.shape for x in operands)
        return tuple(self.towards(x, shape) for x in operands)

    def towards(self, x: Node, shape: Sequence[Size]) -> Node:
        """`x`, which must broadcast to this shape, with its sizes spelled so."""
        pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=True)
        return self.fitted(x, [1 if own == 1 else wanted for own, wanted in pairs])

    def broadcast(self, x: Node, shape: Sequence[Size]) -> Node:
        return super().broadcast(self.towards(x, shape), shape)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        shape = parts[0].shape
        return super().concat(
            [self.fitted(x, replaced(shape, axis, x.shape[axis])) for x in parts], axis
        )

    def take(self, table: Node, indices: Sequence[Node], wraps: bool = False) -> Node:
        result = super().take(table, self.broadcasting(indices), wraps)
        if table.type.size == 0:
            self.assume(-result.type.size, "an empty tensor has no elements to pick")
            return self.full(result.shape, 0, result.dtype)
        return result

    # The values of inputs that hold sizes and settings.

    @staticmethod
    def is_settled(value: Array) -> bool:
        return value.dtype != object or not any(isinstance(x, known.Element) for x in value.flat)

    def sizes(self, x: Ints, limit: Size | None = None) -> list[Size]:
        """What the data decides becomes a computed size, which is assumed not to be negative."""
        if not isinstance(x, Node):
            return [x] if isinstance(x, int) else list(x)
        if not known.is_small(x):
            return [*self.ints(x)]
        values = self.known.get(x, known.elements(x)).reshape(-1).tolist()
        return [self._given(n, limit) if isinstance(n, known.Element) else n for n in values]

    def size(self, x: Ints, limit: Size | None = None) -> Size:
        (size,) = self.sizes(x, limit)
        return size

    def ints(self, x: Ints) -> list[int]:
        values = self.value(x).reshape(-1).tolist() if isinstance(x, Node) else x
        return [values] if isinstance(values, int) else list(map(operator.index, values))

    def item(self, x: Node | Number) -> Any:
        return self.value(x).item() if isinstance(x, Node) else x

    def value(self, x: Node) -> Array:
        """Of a setting that has to be constant. One that sizes decide is assumed to be typical."""
        if x in self.known and self.known[x].dtype != object:
            return self.known[x]
        if (value := constant_value(x)) is not None:
            return value
        behind = _ancestors(x)
        if not self.is_of_sizes(x):
            if names := _setting_inputs(behind):
                raise NeedsValues(names)
            raise Unsupported("one of its settings depends on the data")
        if not all(map(known.is_small, behind)):
            raise Unsupported("one of its settings depends on dynamic sizes")
        values: dict[Node, Array] = {}
        for y in (y for y in self.nodes if y in behind):
            values[y] = by_definition(y, typical, [values[z] for z in y.operands])
        self.insist(self.apply("equal", x, self.tensor(values[x], x.dtype)), f"it {ASSUMED}")
        return values[x]

    def is_of_sizes(self, x: Node) -> bool:
        """Whether the sizes of the inputs decide it, and none of their data."""
        behind = _ancestors(x)
        has_data = any(isinstance(y.op, ops.Input | ops.Control) for y in behind)
        return not has_data and not any(is_computed(n.expr) for y in behind for n in y.symbols)

    def is_of_floats(self, x: Node) -> bool:
        """Such inputs are data, and differ in every call."""
        return any(isinstance(y.op, ops.Input) and y.dtype.kind not in "biu" for y in _ancestors(x))

    def _given(self, element: known.Element, limit: Size | None) -> Size:
        """A size that an operand holds."""
        behind = _ancestors(element.node)
        inputs = [x for x in behind if isinstance(x.op, ops.Input)]
        if names := _setting_inputs(behind):
            # With a whole shape unknown, few rules could decide anything.
            is_shape = any(x.type.size != 1 and x.dtype not in FLOATS for x in inputs)
            if is_shape or self.notes.is_fixed or not self.notes.computes_sizes:
                raise NeedsValues(names)
            self.notes.has_size_inputs = True
        return self._bound(element, limit)

    def count(self, x: Node, limit: Size) -> Size:
        """A size that the data decides, which is known not to pass `limit`."""
        value = self.known.get(x, known.elements(x)).item() if limit != 0 else 0
        return self._bound(value, limit) if isinstance(value, known.Element) else value

    def _bound(self, element: known.Element, limit: Size | None) -> Size:
        if element not in self._sizes:
            if (value := constant_value(element.node)) is not None:
                return int(value.flat[element.position])
            if self.is_inner or not self.notes.computes_sizes:
                raise Unsupported("the result's shape depends on the data")
            picked = self.slice(self.flat(element.node), 0, element.position, 1)
            count, most = (
                self.term(self.number(picked, INT64)),
                Room.LARGEST if limit is None else limit,
            )
            checked = self.checked(
                count.value, ((count >= 0) & (count <= most)).value, f"it {ASSUMED}"
            )
            name = f"count{len(self._sizes)}"
            size = ComputedSize(name, Room(f"room_for_{name}").expr if limit is None else limit)
            self.add(ops.BindSize(size), checked)
            self._sizes[element] = size.expr
        return self._sizes[element]


def _is_weight(x: Node) -> bool:
    is_derived = isinstance(x.op, ops.View | ops.Cast | ops.Dequantize) and not x.symbols
    return isinstance(x.op, ops.Constant | ops.Literal) or (
        is_derived and all(map(_is_weight, x.operands))
    )


def _ancestors(x: Node) -> set[Node]:
    found, pending = {x}, [x]
    while pending:
        new = set(pending.pop().operands) - found
        found |= new
        pending += new
    return found


def _setting_inputs(nodes: Iterable[Node]) -> list[str]:
    """The model's inputs among them, if all are small enough to specialise on."""
    inputs = [(x, x.op) for x in nodes if isinstance(x.op, ops.Input)]
    are_settings = all(
        type(op) is ops.Input and op.name and x.rank <= 1 and known.is_small(x) for x, op in inputs
    )
    return [op.name for _, op in inputs] if are_settings else []
