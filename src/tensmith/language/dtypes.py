"""The language's element types, and Triton's rules for mixing them."""

from dataclasses import dataclass

import numpy as np

from tensmith.core import dtypes
from tensmith.core.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    Number,
)
from tensmith.errors import TensmithError


class KernelError(Exception):
    """A kernel breaks a rule of the language. The translator adds the source position."""


class FailedAssertion(KernelError):
    """A static assertion is false."""


class StaticAssertionError(TensmithError):
    """A `FailedAssertion` with its source position. Autotuning passes over such a configuration."""


@dataclass(frozen=True)
class ElementType:
    name: str
    dtype: DType

    @property
    def primitive_bitwidth(self) -> int:
        return 1 if self.dtype == BOOL else 8 * self.dtype.itemsize

    def is_floating(self) -> bool:
        return is_float(self.dtype)

    def is_int(self) -> bool:
        return not is_float(self.dtype)

    def __repr__(self) -> str:
        return f"tl.{self.name}"


@dataclass(frozen=True)
class PointerType:
    element_ty: ElementType


ELEMENT_TYPES = {
    dtype: ElementType("int1" if dtype == BOOL else dtype.name, dtype)
    for dtype in dtypes.DTYPES
    if dtype not in dtypes.FLOAT8S
}


class constexpr:
    """Marks a parameter or a name whose value is fixed when the kernel is built, or wraps one."""

    def __init__(self, value: object) -> None:
        self.value = unwrapped(value)


def unwrapped(value: object) -> object:
    """The plain Python value inside a `constexpr` or a NumPy scalar."""
    if isinstance(value, np.number | np.bool_):
        return value.item()
    return value.value if isinstance(value, constexpr) else value


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biu"


def type_of_number(number: Number) -> DType:
    if isinstance(number, bool):
        return BOOL
    if isinstance(number, float):
        limits = np.finfo(FLOAT32)
        is_normal = float(limits.smallest_normal) <= abs(number) <= float(limits.max)
        return FLOAT32 if is_normal or not 0 < abs(number) < np.inf else FLOAT64
    for dtype in (INT32, dtypes.UINT32, INT64):
        if fits(number, dtype):
            return dtype
    raise KernelError(f"{number} does not fit in an int64")


def fits(number: int, dtype: DType) -> bool:
    low, high = dtypes.extremes(dtype)
    return low <= number <= high


def common_type(*operands: DType | Number) -> DType:
    """The promoted type. A Python number counts only if of a higher kind: bool, int, float."""
    typed = [x for x in operands if isinstance(x, np.dtype)]
    highest = max(map(_kind, typed), default=-1)
    numbers = (type_of_number(x) for x in operands if not isinstance(x, np.dtype))
    found = {*typed, *(dtype for dtype in numbers if _kind(dtype) > highest)}
    if len(found) == 1:
        return found.pop()
    for dtype in (FLOAT64, FLOAT32, FLOAT16):
        if dtype in found:
            return dtype
    if BFLOAT16 in found:
        return FLOAT32
    return max(found, key=lambda dtype: (dtype != BOOL, dtype.itemsize, dtype.kind == "u"))


def _kind(dtype: DType) -> int:
    return 2 if is_float(dtype) else int(dtype != BOOL)
