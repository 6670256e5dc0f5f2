"""What a kernel computes with, and the builder that turns that into a program on tiles.

A value is a node (a tile, or a scalar), a `Pointer`, or any Python value, which is a constant.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.core.dtypes import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    NARROW_FLOATS,
    DType,
    Number,
    convert,
    working,
)
from tensmith.core.shapes import Shape, broadcast_shapes
from tensmith.core.symbolic import Expr
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node, Op, TensorType
from tensmith.graph.ops import tiles
from tensmith.language.dtypes import (
    ELEMENT_TYPES,
    KernelError,
    common_type,
    fits,
    is_float,
    type_of_number,
)

MAX_ELEMENTS = 1 << 20  # in a tile, as in Triton
MAX_OPERATIONS = 50_000  # in a kernel, with its static loops unrolled


@dataclass(frozen=True)
class Pointer:
    array: int  # which of the kernel's
    dtype: DType
    offsets: Node  # in elements, as int64


def describe(value: object) -> str:
    """A value's type and shape, for an error message."""
    if isinstance(value, Pointer):
        return f"a pointer to {ELEMENT_TYPES[value.dtype].name}{_spelled(value.offsets.shape)}"
    if isinstance(value, Node):
        return f"{ELEMENT_TYPES[value.dtype].name}{_spelled(value.shape)}"
    return f"{value!r:.60}"


def _spelled(shape: Shape) -> str:
    return str(list(shape)) if shape else ""


def known(value: Any) -> Any:
    """A scalar that was computed from constants as a Python number, and all else as it is."""
    is_literal = isinstance(value, Node) and isinstance(value.op, ops.Literal)
    return value.op.value if is_literal else value


def constant_int(value: object, role: str) -> int:
    if not isinstance(number := known(value), int):
        advice = ": annotate the parameter with tl.constexpr" * isinstance(value, Node)
        raise KernelError(f"{role} must be a constant integer, but is {describe(value)}{advice}")
    return int(number)


def constant_shape(value: object) -> tuple[int, ...]:
    extents = value if isinstance(value, tuple) else (value,)
    shape = tuple(constant_int(extent, "an extent") for extent in extents)
    for extent in shape:
        if extent < 1 or extent & extent - 1:
            raise KernelError(f"a tile's extent must be a power of two, but is {extent}")
    return shape


class TileBuilder(GraphBuilder):
    """`nodes` is the block that is being built, with its loops and branches among them."""

    def __init__(self) -> None:
        super().__init__()
        self._count = 0
        self.place, self.grid = (tuple(self.given(INT32) for _ in range(3)) for _ in range(2))

    def add(self, op: Op, *operands: Node) -> Node:
        self._count += 1
        if self._count > MAX_OPERATIONS:
            raise KernelError(
                f"the kernel has more than {MAX_OPERATIONS:,} operations: unroll less"
            )
        node = super().add(op, *operands)
        if math.prod(map(operator.index, node.shape)) > MAX_ELEMENTS:
            raise KernelError(f"{describe(node)} is over the limit of {MAX_ELEMENTS:,} elements")
        values = [known(x) for x in operands]
        is_foldable = isinstance(op, ops.Elementwise | ops.Cast) and node.dtype not in NARROW_FLOATS
        if not is_foldable or any(isinstance(value, Node) for value in values):
            return node
        self.nodes.pop()
        arrays = (np.asarray(value, x.dtype) for value, x in zip(values, operands, strict=True))
        with np.errstate(all="ignore"):
            return self.literal(op.evaluate(operator.index, *arrays).item(), node.dtype)

    def literal(self, value: Number | Expr, dtype: DType) -> Node:
        assert not isinstance(value, Expr)
        if dtype in NARROW_FLOATS:  # which code has no way to spell
            return self.cast(super().literal(convert(value, dtype), FLOAT32), dtype)
        return super().literal(value, dtype)

    def given(self, dtype: DType, shape: Shape = ()) -> Node:
        kind = TensorType(dtype, shape)
        return Node(tiles.Given(kind), (), kind, self.origins)

    def emit(self, statement: tiles.Statement) -> None:
        self.nodes.append(statement)  # type: ignore[arg-type]

    @contextmanager
    def inside(self, block: list[Any]) -> Iterator[None]:
        outer, self.nodes = self.nodes, block
        try:
            yield
        finally:
            self.nodes = outer

    # Triton's conversions

    def tile(self, value: object, dtype: DType | None = None) -> Node:
        if isinstance(value, Node):
            return value if dtype is None else self.cast(value, dtype)
        if not isinstance(value, bool | int | float):
            raise KernelError(f"expected a tile or a number, got {describe(value)}")
        own = type_of_number(value)
        return self.literal(value, own if dtype is None else dtype)

    def promoted(self, *operands: Any, divides: bool = False) -> list[Node]:
        """The operands, converted to the one type that they are computed in."""
        for x in operands:
            if not isinstance(x, Node | bool | int | float):
                raise KernelError(f"expected a tile or a number, got {describe(x)}")
        dtype = common_type(*(x.dtype if isinstance(x, Node) else x for x in operands))
        for x in operands:
            if isinstance(x, int) and not is_float(dtype) and not fits(x, dtype):
                raise KernelError(f"{x} does not fit in {ELEMENT_TYPES[dtype].name}")
        dtype = FLOAT32 if divides and dtype in NARROW_FLOATS else dtype
        return [self.tile(x, dtype) for x in operands]

    def compute(self, function: str, *operands: Any) -> Node:
        """A function of `core.functions`, with its result rounded to the operands' type."""
        nodes = self.promoted(*operands)
        self.common_shape(nodes)
        dtype = nodes[0].dtype
        result = self.apply(function, *(self.cast(x, working(dtype)) for x in nodes))
        return result if result.dtype == BOOL else self.cast(result, dtype)

    def common_shape(self, nodes: Sequence[Node]) -> Shape:
        if (shape := broadcast_shapes(*(node.shape for node in nodes))) is None:
            shapes = " and ".join(_spelled(node.shape) for node in nodes if node.rank)
            raise KernelError(f"the shapes {shapes} do not broadcast")
        return shape

    def flag(self, value: object) -> Node:
        """The condition of a branch or a loop."""
        node = self.tile(value, BOOL)
        if node.type.size != 1:
            raise KernelError(
                f"a condition must be a scalar, but is {describe(value)}: use tl.where"
            )
        return self.reshape(node, ())

    def moved(self, pointer: Pointer, distance: object, backwards: bool = False) -> Pointer:
        if isinstance(distance, Pointer) or is_float(self.tile(distance).dtype):
            raise KernelError(f"a pointer moves by integers, not by {describe(distance)}")
        steps = self.tile(distance, INT64)
        steps = self.apply("negate", steps) if backwards else steps
        return Pointer(pointer.array, pointer.dtype, self.compute("add", pointer.offsets, steps))
