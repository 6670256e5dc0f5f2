"""Compares results, with the defaults of `triton.testing`."""

from typing import Any

import numpy as np

from tensmith.core.dtypes import FLOAT64, NARROW_FLOATS, Array


def assert_close(x: Any, y: Any, atol: Any = None, rtol: Any = None, err_msg: str = "") -> None:
    """Raises AssertionError unless `|x - y| <= atol + rtol * |y|`. Two NaNs are equal.

    `atol` is 0.01 and `rtol` 0 by default. Either may be a function of the type of `x`.
    """
    x = x if hasattr(x, "dtype") else np.asarray(x)
    tolerances = (0.01 if atol is None else atol, 0.0 if rtol is None else rtol)
    atol, rtol = (value(x.dtype) if callable(value) else value for value in tolerances)
    np.testing.assert_allclose(_as_array(x), _as_array(y), rtol, atol, err_msg=err_msg)


def _as_array(x: Any) -> Array:
    """Floats are widened, as NumPy lacks some of PyTorch's."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        x = (x.double() if x.is_floating_point() else x).numpy()
    array = np.asarray(x)
    return array.astype(FLOAT64) if array.dtype in NARROW_FLOATS else array
