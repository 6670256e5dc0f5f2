"""Takes lists, and arrays of another type, where that changes no value."""

from typing import Any

import numpy as np

from tensmith.errors import TensmithError
from tensmith.runtime.manifest import TensorSpec
from tensmith.runtime.signature import dtype_of


def converted(value: Any, spec: TensorSpec) -> Any:
    """What is not made of numbers stays as it is, for the call to refuse."""
    if hasattr(value, "hardmask"):  # A masked array would lose its mask.
        return value
    dtype = dtype_of(spec)
    is_plain = isinstance(value, list | tuple) or type(value) in (bool, int, float, complex)
    try:
        is_own = is_plain or isinstance(value, np.ndarray | np.generic)
        array = np.asarray(value) if is_own else np.from_dlpack(value)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        if is_plain:
            raise TensmithError(
                f"input {spec.name!r}: its rows differ in length, so pad them"
            ) from None
        return value
    # An unsigned integer may be the bits of a type that NumPy lacks.
    is_bits = dtype.kind == "V" and array.dtype.kind == "u"
    is_numbers = array.dtype.kind in "biufc" or array.dtype.name.startswith(("bfloat", "float8"))
    if not is_numbers or is_bits or (array.dtype == dtype and not is_plain):
        return value
    with np.errstate(all="ignore"):
        result = _cast(array, dtype)
        back = _cast(result, array.dtype)
        if is_plain and dtype.kind not in "biu" and array.dtype.kind in "biuf" + dtype.kind:
            is_kept = np.isfinite(back) == np.isfinite(array)  # A literal has no precision to keep.
        else:
            is_same = (back == array) & ((result < 0) == (array < 0))
            is_kept = is_same | ((back != back) & (array != array))  # A NaN stays one.
    if not is_kept.all():
        got, example = "a list" if is_plain else array.dtype, array[~is_kept].flat[0]
        raise TensmithError(
            f"input {spec.name!r}: expected dtype {spec.dtype}, got {got}, of which {example} "
            "would change. If that is what you want, convert it with astype"
        )
    if is_plain and dtype.kind in "iu" and array.dtype.kind == "f":
        return np.array(value, dtype)  # NumPy made floats of a mixed list, and may have rounded.
    return result


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (array if dtype.kind == "c" else array.real).astype(dtype)
