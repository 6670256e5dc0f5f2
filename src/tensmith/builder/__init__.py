"""Builds a program by hand, under the names that PopXL uses. docs/builder.md is its manual."""

from tensmith.builder import dtypes, fp8_utils, ops
from tensmith.builder.data import constant, d2h_stream, h2d_stream, variable
from tensmith.builder.dtypes import (
    bfloat16,
    bool,
    dtype,
    float8_143,
    float8_152,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
)
from tensmith.builder.graphs import (
    Graph,
    Ir,
    Module,
    Tensor,
    TensorByRef,
    gcg,
    gmg,
    graph_input,
    graph_output,
)
from tensmith.builder.operation import in_sequence
from tensmith.builder.records import DeviceToHostStream, HostToDeviceStream, TensorSpec
from tensmith.builder.session import Session

__all__ = [
    "DeviceToHostStream", "Graph", "HostToDeviceStream", "Ir", "Module", "Session", "Tensor",
    "TensorByRef", "TensorSpec", "bfloat16", "bool", "constant", "d2h_stream", "dtype", "dtypes",
    "float8_143", "float8_152", "float16", "float32", "float64", "fp8_utils", "gcg", "gmg",
    "graph_input", "graph_output", "h2d_stream", "in_sequence", "int8", "int16", "int32", "int64",
    "ops", "uint8", "uint16", "uint32", "variable",
]  # fmt: skip
