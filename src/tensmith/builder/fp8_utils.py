"""Conversions to and from FP8 on the host. Both directions multiply by `2**log2_scale`."""

from typing import Any

import numpy as np

from tensmith.builder import dtypes
from tensmith.builder.arrays import as_array
from tensmith.builder.checks import integer, public
from tensmith.core.dtypes import (
    FLOAT8_E4M3FNUZ,
    FLOAT8_E5M2FNUZ,
    FLOAT8S,
    FLOAT64,
    FLOATS,
    NARROW_FLOATS,
    Array,
    DType,
    finfo,
)
from tensmith.graph.ir import require

__all__ = ["host_pow2scale_cast_from_fp8", "host_pow2scale_cast_to_fp8"]

LOWEST_SCALE, HIGHEST_SCALE = -32, 31


@public
def host_pow2scale_cast_to_fp8(
    src: Any, dtype: Any, log2_scale: int = 0, nan_on_overflow: bool = True
) -> Array:
    """Rounds once, to the nearest. Without `nan_on_overflow`, finite numbers are clamped."""
    return to_fp8(as_array(src), dtypes.unwrap(dtype), log2_scale, nan_on_overflow)


@public
def host_pow2scale_cast_from_fp8(src: Any, dtype: Any, log2_scale: int = 0) -> Array:
    array, kind = as_array(src), dtypes.unwrap(dtype)
    require_fp8(array.dtype, "the source")
    require_wider(kind, "the result")
    with np.errstate(all="ignore"):
        return _scaled(array, log2_scale).astype(kind)


def to_fp8(array: Array, kind: DType, log2_scale: int, nan_on_overflow: bool) -> Array:
    require_wider(array.dtype, "the source")
    require_fp8(kind, "the result")
    with np.errstate(all="ignore"):
        scaled = _scaled(array, log2_scale)
        if not nan_on_overflow:
            scaled = np.where(
                np.isfinite(array), scaled.clip(-largest(kind), largest(kind)), scaled
            )
        return scaled.astype(kind)


def require_fp8(kind: DType, what: str) -> None:
    is_fp8 = kind in (FLOAT8_E4M3FNUZ, FLOAT8_E5M2FNUZ)
    require(is_fp8, f"{what} must be float8_143 or float8_152, got {kind}")


def require_wider(kind: DType, what: str) -> None:
    is_wider = kind in FLOATS + NARROW_FLOATS and kind not in FLOAT8S
    require(is_wider, f"{what} must be a float of 16 bits or more, got {kind}")


def largest(kind: DType) -> float:
    return float(finfo(kind).max)


def checked_scale(log2_scale: Any) -> int:
    return integer(log2_scale, "log2_scale", LOWEST_SCALE, HIGHEST_SCALE)


def _scaled(array: Array, log2_scale: int) -> Array:
    return np.asarray(array.astype(FLOAT64) * 2.0 ** checked_scale(log2_scale))
