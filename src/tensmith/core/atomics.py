"""The atomic updates of both IRs, and their meaning in NumPy."""

import numpy as np

from tensmith.core.dtypes import Array, DType

_ARITHMETIC = {"add": np.add, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def word_type(dtype: DType) -> DType:
    """The signed integer that holds an element's bits."""
    return np.dtype(f"i{dtype.itemsize}")


def updated(function: str, old: Array, value: Array, expected: Array | None = None) -> Array:
    """What an element holds after the update. "cas" compares bits, and not numbers."""
    match function:
        case "xchg":
            return value
        case "cas":
            assert expected is not None
            return value if old.tobytes() == expected.tobytes() else old
        case "max":
            return value if _rank(value) > _rank(old) else old
        case "min":
            return value if _rank(value) < _rank(old) else old
    return np.asarray(_ARITHMETIC[function](old, value))


def _rank(x: Array) -> int:
    """Floats are in the total order of IEEE 754: -NaN < -inf < -0.0 < 0.0 < inf < NaN."""
    if x.dtype.kind != "f":
        return int(x)
    bits = int(x.view(word_type(x.dtype)))
    return bits if bits >= 0 else bits ^ np.iinfo(word_type(x.dtype)).max
