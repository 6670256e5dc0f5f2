"""Operators that slide a window over the axes after batch and channel.

A window never leaves its operand: padding is a `Pad` before it, which the schedule makes free.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith.core import functions
from tensmith.core.dtypes import Array, DType
from tensmith.core.shapes import Index, Shape
from tensmith.core.symbolic import Size, at_most
from tensmith.graph.ir import Op, Resolve, TensorType, require
from tensmith.graph.ops.products import exactly, type_of_sums


def _last_axes(x: Array, picks: Sequence[int | slice]) -> Array:
    return x[(slice(None),) * (x.ndim - len(picks)) + tuple(picks)]


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def reach(self) -> tuple[int, ...]:
        """How many elements lie under the window along each axis, the skipped ones included."""
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.size, self.dilation, strict=True))

    def with_axes(self, count: int) -> "Window":
        """The same window, with an extent of 1 along new first axes."""
        ones = (1,) * (count - len(self.size))
        return Window(ones + self.size, ones + self.stride, ones + self.dilation)

    def positions(self, operand: Shape) -> Shape:
        """How many places the window takes along each axis that it slides over."""
        require(len(operand) == 2 + len(self.size), "the window must cover all but two axes")
        slack = [extent - reach for extent, reach in zip(operand[2:], self.reach, strict=True)]
        require(not any(at_most(spare, -1) for spare in slack), "the window must fit")
        return tuple(spare // step + 1 for spare, step in zip(slack, self.stride, strict=True))

    def locate(self, position: Index, tap: Index) -> Index:
        """The element under one tap of the window, at one of its positions."""
        return tuple(
            p * step + t * gap
            for p, t, step, gap in zip(position, tap, self.stride, self.dilation, strict=True)
        )

    def slide(self, x: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each tap, with what lies under it at every position."""
        for tap in np.ndindex(*self.size):
            cuts = [
                slice(t * gap, extent - reach + t * gap + 1, step)
                for t, extent, reach, step, gap in zip(
                    tap, x.shape[2:], self.reach, self.stride, self.dilation, strict=True
                )
            ]
            yield tap, _last_axes(x, cuts)


@dataclass(frozen=True)
class Conv(Op):
    """`[N, C, ...]` with weights `[O, C / groups, ...]` gives `[N, O, ...]`."""

    window: Window
    groups: int
    sums: DType | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        x, weights = operands
        dtype = type_of_sums(x, weights, self.sums)
        require(isinstance(weights.size, int), "the weights must have a static shape")
        require(weights.shape[2:] == self.window.size, "the weights must fill the window")
        require(x.shape[1] == weights.shape[1] * self.groups, "the channels must agree")
        require(weights.shape[0] % self.groups == 0, "the groups must be equally large")
        return TensorType(dtype, (x.shape[0], weights.shape[0], *self.window.positions(x.shape)))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, weights = operands
        grouped = exactly(weights).reshape(self.groups, -1, *weights.shape[1:])
        positions = [resolve(extent) for extent in self.window.positions(x.shape)]
        matrices = (len(x), self.groups, weights.shape[1], math.prod(positions))
        sums = sum(
            _last_axes(grouped, tap) @ under.reshape(matrices)
            for tap, under in self.window.slide(exactly(x))
        )
        dtype = x.dtype if self.sums is None else self.sums
        return np.asarray(sums).astype(dtype).reshape(len(x), len(weights), *positions)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return 2 * result.size * self.window.taps * (operands[0].shape[1] // self.groups)


@dataclass(frozen=True)
class Pool(Op):
    """Combines what lies under the window, channel by channel."""

    function: str  # add or maximum
    window: Window
    sums: DType | None = None  # a wider type to add in

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(
            x.dtype if self.sums is None else self.sums,
            (*x.shape[:2], *self.window.positions(x.shape)),
        )

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x = operands[0] if self.sums is None else operands[0].astype(self.sums)
        result, *others = (under for _, under in self.window.slide(x))
        for under in others:
            result = functions.apply(self.function, (result, under))
        return result

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return result.size * self.window.taps
