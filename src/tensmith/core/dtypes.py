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
UINT16: DType = np.dtype("uint16")
UINT32: DType = np.dtype("uint32")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT8_E4M3FN: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
FLOAT8_E4M3FNUZ: DType = np.dtype(ml_dtypes.float8_e4m3fnuz)
FLOAT8_E5M2FNUZ: DType = np.dtype(ml_dtypes.float8_e5m2fnuz)
FLOAT16: DType = np.dtype("float16")
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")

BYTES = (UINT8, INT8)
INTEGERS = (UINT8, INT8, INT16, INT32, INT64)
FLOATS = (FLOAT32, FLOAT64)
NUMBERS = (*INTEGERS, *FLOATS)
FLOAT8S = (FLOAT8_E4M3FN, FLOAT8_E5M2, FLOAT8_E4M3FNUZ, FLOAT8_E5M2FNUZ)
# These two kinds are only stored and cast. Arithmetic on them is done in a wider type.
NARROW_FLOATS = (*FLOAT8S, FLOAT16, BFLOAT16)
WIDE_UNSIGNED = (UINT16, UINT32)
DTYPES = (BOOL, *NUMBERS, *NARROW_FLOATS, *WIDE_UNSIGNED)
# A complex type is only at the edges of a graph, and no kernel sees one. These name its parts.
COMPLEX = {FLOAT32: COMPLEX64, FLOAT64: COMPLEX128}
PART = {whole: part for part, whole in COMPLEX.items()}

# The types that NumPy lacks. PyTorch's bridge to it, and `.npy` files, carry them as their bits.
EXOTIC = {dtype.name: dtype for dtype in (BFLOAT16, *FLOAT8S)}


def working(dtype: DType) -> DType:
    """The type that arithmetic on this one is done in."""
    return FLOAT32 if dtype in NARROW_FLOATS else INT64 if dtype in WIDE_UNSIGNED else dtype


def unsigned(dtype: DType) -> DType:
    """The unsigned integer of the same width."""
    return np.dtype(f"u{dtype.itemsize}")


def convert(value: Number, dtype: DType) -> Number:
    """`value` as `dtype` holds it: rounded, or wrapped around."""
    with np.errstate(all="ignore"):
        converted: Number = np.asarray(value).astype(dtype).item()
    return converted


def finfo(dtype: DType) -> Any:
    """As NumPy's, which lacks bfloat16 and FP8."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def extremes(dtype: DType) -> tuple[Number, Number]:
    """The lowest and the highest value."""
    if dtype == BOOL:
        return False, True
    if dtype in FLOATS:
        return -np.inf, np.inf
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
