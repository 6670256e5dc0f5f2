"""Element types."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.builder.checks import public
from tensmith.core import dtypes as core
from tensmith.graph.ir import IllTyped


@dataclass(frozen=True, repr=False)
class dtype:
    name: str
    dtype: core.DType  # NumPy looks for this, and so takes the object for a type of its own

    def as_numpy(self) -> Any:
        return self.dtype.type

    def as_pytorch(self) -> Any:
        return getattr(importlib.import_module("torch"), self.dtype.name)

    @staticmethod
    @public
    def as_dtype(value: Any) -> "_Type":
        """The type that one of NumPy or PyTorch, or an array, stands for."""
        return wrap(unwrap(value))

    def __repr__(self) -> str:
        return self.name


_Type = dtype

bool = dtype("bool", core.BOOL)
uint8 = dtype("uint8", core.UINT8)
uint16 = dtype("uint16", core.UINT16)
uint32 = dtype("uint32", core.UINT32)
int8 = dtype("int8", core.INT8)
int16 = dtype("int16", core.INT16)
int32 = dtype("int32", core.INT32)
int64 = dtype("int64", core.INT64)
float8_143 = dtype("float8_143", core.FLOAT8_E4M3FNUZ)
float8_152 = dtype("float8_152", core.FLOAT8_E5M2FNUZ)
float16 = dtype("float16", core.FLOAT16)
bfloat16 = dtype("bfloat16", core.BFLOAT16)
float32 = dtype("float32", core.FLOAT32)
float64 = dtype("float64", core.FLOAT64)

half, double = float16, float64

np_dtype_float8_143 = float8_143.dtype
np_dtype_float8_152 = float8_152.dtype

_OFFERED = {kind.dtype: kind for kind in list(globals().values()) if isinstance(kind, dtype)}


def wrap(kind: core.DType) -> dtype:
    return _OFFERED[kind]


def unwrap(value: Any) -> core.DType:
    held = value if isinstance(value, type) else getattr(value, "dtype", value)
    if type(held).__module__ == "torch":
        held = str(held).removeprefix("torch.")
    try:
        kind = None if held is None else np.dtype(held)
    except (TypeError, ValueError):
        kind = None
    if kind is None or kind.newbyteorder("=") not in _OFFERED:
        names = ", ".join(map(repr, _OFFERED.values()))
        raise IllTyped(f"{held if kind is None else kind} is not one of the types {names}")
    return _OFFERED[kind.newbyteorder("=")].dtype
