"""Operators without operands."""

from dataclasses import dataclass, field

import numpy as np

from tensmith.core.constants import Data
from tensmith.core.dtypes import INT64, Array, DType, Number
from tensmith.core.symbolic import Expr, Size
from tensmith.errors import CompilerBug
from tensmith.graph.ir import Op, Resolve, TensorType


class Source(Op):
    """A value that is there from the start of a call."""


@dataclass(frozen=True, eq=False)
class Input(Source):
    name: str
    type: TensorType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        raise CompilerBug(f"input {self.name} has no value until there is a call")


@dataclass(frozen=True, eq=False)
class Key(Input):
    """The last input of a graph that draws random numbers. See `graph/random.py`."""

    name: str = "key"
    type: TensorType = field(default=TensorType(INT64, ()), repr=False)


@dataclass(frozen=True, eq=False)
class Constant(Source):
    """Data that is stored beside the code, so the code does not depend on it."""

    data: Data = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.data.dtype, self.data.shape)

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return self.data.read()


@dataclass(frozen=True)
class Literal(Source):
    """A scalar that is written into the code."""

    value: Number | Expr = field(compare=False)
    dtype: DType = field(repr=False)
    # Compared instead of the value, for which 0.0 == -0.0 and nan != nan.
    _identity: object = field(init=False, repr=False)

    def __post_init__(self) -> None:
        identity = self.value if isinstance(self.value, Expr) else repr(self.value)
        object.__setattr__(self, "_identity", identity)

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, ())

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        value = resolve(self.value) if isinstance(self.value, Expr) else self.value
        return np.asarray(value).astype(self.dtype)


@dataclass(frozen=True)
class Iota(Source):
    """0, 1, 2 and so on."""

    length: Size

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(INT64, (self.length,))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        return np.arange(resolve(self.length), dtype=INT64)
