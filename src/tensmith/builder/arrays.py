"""Converts the user's data to NumPy arrays of a given dtype."""

from typing import Any

import numpy as np

from tensmith.builder import dtypes
from tensmith.core.dtypes import (
    FLOAT8S,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    UINT32,
    Array,
    DType,
)
from tensmith.graph.ir import IllTyped, require

_DOWNCASTS = {FLOAT64: FLOAT32, INT64: INT32, np.dtype("uint64"): UINT32}


def as_array(data: Any) -> Array:
    require(not np.ma.isMaskedArray(data), "a masked array would lose its mask")
    try:
        array = _from_pytorch(data) if hasattr(data, "is_floating_point") else np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise IllTyped(f"the data is not an array: {error}") from None
    require(array.dtype.kind not in "OSUMm", f"expected numbers, got {type(data).__name__}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _from_pytorch(tensor: Any) -> Array:
    """It cannot give bfloat16 or FP8 to NumPy itself."""
    if tensor.is_floating_point() and tensor.itemsize < 4:
        return np.asarray(tensor.detach().float()).astype(dtypes.unwrap(tensor))
    return np.asarray(tensor.detach())


def downcast(kind: DType) -> DType:
    return _DOWNCASTS.get(kind, kind)


def converted(array: Array, kind: DType) -> Array:
    """A copy with another dtype. Floats may be rounded, but integers must fit."""
    if kind in FLOAT8S and array.dtype == UINT8:
        return array.view(kind).copy()
    require(array.dtype.kind != "c", "complex numbers are not supported")
    with np.errstate(all="ignore"):
        result = array.astype(kind, order="C")
    if kind.kind in "biu" and not (same := result == array).all():
        raise IllTyped(f"{array[~same][0]} does not fit in {dtypes.wrap(kind)}")
    return result


def matching(
    data: Any, kind: DType, shape: tuple[int, ...], what: object, may_downcast: bool
) -> Array:
    """`data` as an array of exactly this dtype and shape. FP8 may come as its bytes."""
    if type(data) is np.ndarray and data.dtype == kind and data.shape == shape:
        return data
    try:
        array = as_array(data)
        if kind in FLOAT8S and array.dtype == UINT8:
            array = array.view(kind)
        elif array.dtype != kind == downcast(array.dtype) and may_downcast:
            array = converted(array, kind)
        require(array.dtype == kind, f"expected dtype {dtypes.wrap(kind)}, got {array.dtype}")
        require(array.shape == shape, f"expected shape {shape}, got {array.shape}")
    except IllTyped as rule:
        raise IllTyped(f"{what}: {rule}") from None
    return array
