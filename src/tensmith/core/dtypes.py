"""Element types. They are NumPy's own, so constants and interpreters need no translation."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Number: TypeAlias = bool | int | float

BOOL: DType = np.dtype("bool")
UINT8: DType = np.dtype("uint8")
INT8: DType = np.dtype("int8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT16: DType = np.dtype("float16")
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

INTEGERS = (UINT8, INT8, INT16, INT32, INT64)
FLOATS = (FLOAT32, FLOAT64)
NUMBERS = (*INTEGERS, *FLOATS)
HALVES = (FLOAT16, BFLOAT16)  # only stored and cast; arithmetic on them is done in float32
DTYPES = (BOOL, *NUMBERS, *HALVES)


def convert(value: Number, dtype: DType) -> Number:
    """`value` as `dtype` holds it: rounded, or wrapped around."""
    with np.errstate(all="ignore"):
        converted: Number = np.asarray(value).astype(dtype).item()
    return converted


def extremes(dtype: DType) -> tuple[Number, Number]:
    """The lowest and the highest value."""
    if dtype == BOOL:
        return False, True
    if dtype in FLOATS:
        return -np.inf, np.inf
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
