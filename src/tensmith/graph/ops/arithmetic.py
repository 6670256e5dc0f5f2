"""Scalar functions applied to every element, or along axes."""

from dataclasses import dataclass

import numpy as np

from tensmith.core import functions
from tensmith.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    NARROW_FLOATS,
    NUMBERS,
    Array,
    DType,
)
from tensmith.core.shapes import broadcast_shapes
from tensmith.core.symbolic import Size
from tensmith.errors import TensmithError
from tensmith.graph.ir import IllTyped, Op, Resolve, TensorType, require


@dataclass(frozen=True)
class Elementwise(Op):
    """A function of `core.functions`. Operands broadcast as in NumPy, but are never promoted."""

    function: str

    def infer(self, *operands: TensorType) -> TensorType:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        if shape is None:
            raise IllTyped("the shapes do not broadcast")
        return TensorType(_result_dtype(self.function, *(x.dtype for x in operands)), shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return functions.apply(self.function, operands)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return result.size if result.dtype in FLOATS and self.function != "copy" else 0


@dataclass(frozen=True)
class Cast(Op):
    """To an integer, a float is truncated; to a bool, all but zero is true.

    A narrow float is reached through float32, and overflows to infinity if it has one, else to NaN.
    """

    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, operands[0].shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        (x,) = operands
        if x.dtype in NARROW_FLOATS or self.dtype in NARROW_FLOATS:
            x = x.astype(FLOAT32)
        if x.dtype in FLOATS and self.dtype.kind in "iu" and self.dtype.itemsize < 4:
            x = x.astype(INT32)  # so that it wraps
        return x.astype(self.dtype)


@dataclass(frozen=True)
class Bitcast(Op):
    """The same bits, as another type."""

    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        fits = x.dtype.itemsize == self.dtype.itemsize and BOOL not in (x.dtype, self.dtype)
        require(fits, "both types must be numbers of one width")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return operands[0].view(self.dtype)


@dataclass(frozen=True)
class Checked(Op):
    """The first operand. Where the second, a bool, is false, the call fails with this message."""

    message: str

    def infer(self, *operands: TensorType) -> TensorType:
        x, holds = operands
        require(holds == TensorType(BOOL, x.shape), "each element needs a bool")
        return x

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        if not operands[1].all():
            raise TensmithError(self.message)
        return operands[0]


@dataclass(frozen=True)
class Reduce(Op):
    """Combines the elements along `axes`, in any order, and leaves those axes with extent 1."""

    function: str  # add, multiply, maximum or minimum
    axes: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        known = sorted(set(self.axes) & set(range(len(x.shape))))
        require(list(self.axes) == known, "the axes must exist, and be in rising order")
        shape = tuple(1 if axis in self.axes else extent for axis, extent in enumerate(x.shape))
        return TensorType(_result_dtype(self.function, x.dtype, x.dtype), shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        (x,) = operands
        initial = functions.identity(self.function, x.dtype)
        result = _ufunc(self.function).reduce(_widen(x), self.axes, keepdims=True, initial=initial)
        return np.asarray(result).astype(x.dtype)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return operands[0].size


@dataclass(frozen=True)
class Scan(Op):
    """The running reduction along one axis."""

    function: str
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(0 <= self.axis < len(x.shape), "the axis must exist")
        return TensorType(_result_dtype(self.function, x.dtype, x.dtype), x.shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        (x,) = operands
        return _ufunc(self.function).accumulate(_widen(x), self.axis).astype(x.dtype)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return result.size


@dataclass(frozen=True)
class Order(Op):
    """The positions along the last axis of the first `count` elements in a stable sort.

    NaN is greater than every number. A second operand, of the result's type, has a rank for each
    row: then `count` is 1, and the position is that of the element with this rank.
    """

    descending: bool
    count: Size

    def infer(self, *operands: TensorType) -> TensorType:
        x, *ranks = operands
        require(x.dtype in NUMBERS and bool(x.shape), "only rows of numbers can be sorted")
        result = TensorType(INT64, (*x.shape[:-1], self.count))
        require(not ranks or (ranks == [result] and self.count == 1), "each row has one rank")
        return result

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x, *ranks = operands
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        if ranks:
            return np.take_along_axis(order, ranks[0], -1)
        return np.asarray(order[..., : resolve(self.count)])


def _result_dtype(function: str, *dtypes: DType) -> DType:
    dtype = functions.result_dtype(function, dtypes)
    if dtype is None:
        raise IllTyped(f"{function} does not take {', '.join(dict.fromkeys(map(str, dtypes)))}")
    return dtype


def _ufunc(function: str) -> np.ufunc:
    meaning = functions.FUNCTIONS[function].meaning
    assert isinstance(meaning, np.ufunc)
    return meaning


def _widen(x: Array) -> Array:
    return x.astype(FLOAT64) if x.dtype in FLOATS else x
