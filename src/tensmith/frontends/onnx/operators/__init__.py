"""The rules for ONNX's operators. Importing a module fills the table."""

from tensmith.frontends.onnx.operators import (  # noqa: F401
    branches,
    detection,
    indexing,
    layers,
    loops,
    microsoft,
    pointwise,
    quantised,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    signals,
    windows,
)
from tensmith.frontends.onnx.operators.table import RULES, Subgraph, Value, tensors_in

__all__ = ["RULES", "Subgraph", "Value", "tensors_in"]
