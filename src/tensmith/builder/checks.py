"""Checks arguments, and reports a mistake at the user's own line."""

import functools
import inspect
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from tensmith.core.origin import Origin
from tensmith.errors import TensmithError
from tensmith.graph.ir import IllTyped, require

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_ELEMENTS = 1 << 40
MAX_RANK = 32


def caller(op: str, module: str = "") -> Origin:
    """The nearest line outside Tensmith."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("tensmith.", "contextlib")):
        frame = frame.f_back
    return Origin(op, module, *((frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)))


class Mistake(TensmithError, ValueError, TypeError):
    """A program for PopXL catches the last two."""


def error_at(origin: Origin, reason: object) -> TensmithError:
    return Mistake(f"{origin.position}: {origin.op}: {reason}")


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a public function, to report `IllTyped` with its name and the caller's line."""
    name = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def reporting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except IllTyped as rule:
            raise error_at(caller(name), rule) from None

    return reporting


def expect(value: Any, kind: type[Result], what: str) -> Result:
    if not isinstance(value, kind):
        raise IllTyped(f"{what} must be a {kind.__name__}, got {type(value).__name__}")
    return value


def integer(value: Any, what: str, low: int = -(2**63), high: int = 2**63 - 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise IllTyped(f"{what} must be an integer, got {reprlib.repr(value)}")
    require(low <= int(value) <= high, f"{what} must be from {low} to {high}, got {value}")
    return int(value)


def integers(values: Any, what: str, low: int = -(2**63), high: int = 2**63 - 1) -> tuple[int, ...]:
    """A tuple of integers, from an iterable or a single integer."""
    listed = values if isinstance(values, Iterable) else [values]
    return tuple(integer(value, what, low, high) for value in listed)


def real(value: Any, what: str) -> float:
    if not isinstance(value, numbers.Real):
        raise IllTyped(f"{what} must be a number, got {reprlib.repr(value)}")
    return float(value)


def shape_of(values: Any) -> tuple[int, ...]:
    shape = integers(values, "an extent", 0, MAX_ELEMENTS)
    fits = len(shape) <= MAX_RANK and math.prod(filter(None, shape)) <= MAX_ELEMENTS
    require(fits, f"a tensor may have {MAX_RANK} axes and {MAX_ELEMENTS:,} elements at the most")
    return shape


def axes_of(values: Any, rank: int) -> tuple[int, ...]:
    """Checked axes from 0 up. A negative axis counts from the end."""
    axes = integers(values, "an axis")
    for axis in axes:
        require(-rank <= axis < rank, f"there is no axis {axis} among {rank}")
    require(len({axis % rank for axis in axes}) == len(axes), "an axis is given twice")
    return tuple(axis % rank for axis in axes)


def axis_of(value: Any, rank: int) -> int:
    return axes_of(integer(value, "the axis"), rank)[0]
