"""The kinds of tensor, in the module where PopXL has them."""

from tensmith.builder.graphs import Constant, Tensor, TensorByRef, Variable
from tensmith.builder.records import TensorSpec

__all__ = ["Constant", "Tensor", "TensorByRef", "TensorSpec", "Variable"]
