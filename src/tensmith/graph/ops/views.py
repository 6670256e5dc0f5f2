"""Operators that only renumber elements. They cost nothing: their readers' addresses change."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import UINT8, Array
from tensmith.core.shapes import (
    Index,
    Shape,
    broadcast_index,
    broadcast_shapes,
    dot,
    reindex,
    replaced,
    unflatten,
)
from tensmith.core.symbolic import Size, at_most, product
from tensmith.graph.ir import Op, Resolve, TensorType, require


class View(Op):
    @abstractmethod
    def locate(self, index: Index, operand: Shape) -> Index:
        """The index in the operand of the result's element at `index`."""


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        old, new = x.size, product(self.shape)
        # Symbolic counts can be equal in ways that only the front end has proved.
        differ = at_most(old + 1, new) or at_most(new + 1, old)
        require(not differ, "a reshape keeps the number of elements")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return operands[0].reshape([resolve(extent) for extent in self.shape])

    def locate(self, index: Index, operand: Shape) -> Index:
        return reindex(index, self.shape, operand)


@dataclass(frozen=True)
class Permute(View):
    axes: tuple[int, ...]  # the operand's axis for each axis of the result

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(sorted(self.axes) == list(range(len(x.shape))), "each axis must appear once")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.axes))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return operands[0].transpose(self.axes)

    def locate(self, index: Index, operand: Shape) -> Index:
        return tuple(index[self.axes.index(axis)] for axis in range(len(operand)))


@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(broadcast_shapes(x.shape, self.shape) == self.shape, "only an extent of 1 can grow")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return np.broadcast_to(operands[0], [resolve(extent) for extent in self.shape])

    def locate(self, index: Index, operand: Shape) -> Index:
        return broadcast_index(index, operand)


@dataclass(frozen=True)
class Slice(View):
    """`length` elements along one axis, `step` apart. The step may be negative."""

    axis: int
    start: Size
    length: Size
    step: int = 1

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        ends = self.start, self.start + (self.length - 1) * self.step
        outside = any(at_most(end, -1) or at_most(x.shape[self.axis], end) for end in ends)
        require(self.length == 0 or not outside, "a slice stays inside its operand")
        return TensorType(x.dtype, replaced(x.shape, self.axis, self.length))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        moved = np.moveaxis(operands[0], self.axis, 0)
        taken = moved[resolve(self.start) :: self.step][: resolve(self.length)]
        return np.moveaxis(taken, 0, self.axis)

    def locate(self, index: Index, operand: Shape) -> Index:
        return replaced(index, self.axis, self.start + index[self.axis] * self.step)


@dataclass(frozen=True)
class Strided(View):
    """Steps through the operand's elements, taken in row-major order. Windows may overlap."""

    shape: Shape
    strides: tuple[Size, ...]
    start: Size = 0

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, self.shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        flat = np.ascontiguousarray(operands[0]).reshape(-1)[resolve(self.start) :]
        strides = [resolve(step) * flat.itemsize for step in self.strides]
        return np.ndarray(
            [resolve(n) for n in self.shape], flat.dtype, flat.view(UINT8), 0, strides
        )

    def locate(self, index: Index, operand: Shape) -> Index:
        """Where no step carries into another axis, as in a window, no division is needed."""
        steps = (self.start, *self.strides)
        if all(at_most(0, x) for x in steps) and 0 not in operand:
            axes = list(zip(*(unflatten(x, operand) for x in steps), strict=True))
            last = (1, *(extent - 1 for extent in self.shape))
            pairs = zip(axes, operand, strict=True)
            if all(at_most(dot(last, digits), extent - 1) for digits, extent in pairs):
                return tuple(dot((1, *index), digits) for digits in axes)
        return unflatten(self.start + dot(index, self.strides), operand)
