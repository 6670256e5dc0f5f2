"""Checks how a call's arrays lie in memory, where its code has assumed something of that."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensmith.errors import TensmithError
from tensmith.runtime.manifest import Signature

_FEW = 8  # arrays, of which every pair is tried
_OVERLAP_EFFORT = 100_000  # candidates that NumPy may try, before overlap is assumed


def check_assumptions(signature: Signature, arrays: Sequence[Any]) -> None:
    assumptions, first = signature.assumptions, dict[int, str]()
    for spec, array in zip(signature.inputs, arrays, strict=False):
        view, name = _as_view(array), spec.name
        is_strided = isinstance(view, np.ndarray) and not view.flags.c_contiguous
        if is_strided and "contiguous" in assumptions:
            raise TensmithError(
                f"the model depends on the strides of its inputs, and was saved for contiguous "
                f"ones: pass a contiguous copy of {name!r}"
            )
        if (earlier := first.setdefault(id(array), name)) != name and "distinct" in assumptions:
            raise TensmithError(
                f"the model tests whether two inputs are the same object, and was saved for "
                f"distinct ones, but {name!r} is {earlier!r}: pass a copy"
            )


def written_arrays(signature: Signature, arrays: Sequence[Any]) -> dict[int, np.ndarray]:
    """The caller's own memory of each input or state that a call updates, by position."""
    names, views = [spec.name for spec in signature.inputs], list(map(_as_view, arrays))
    changed = [number for number in signature.updates if number < len(names)]
    for number in changed:
        if not (isinstance(views[number], np.ndarray) and views[number].flags.writeable):
            raise TensmithError(
                f"the model changes input {names[number]!r} in place, "
                "so it must be an array that can be written to"
            )
    refuse_overlap(names, views[: len(names)], changed)
    return {number: views[number] for number in signature.updates}


def refuse_overlap(
    names: Sequence[str], arrays: Sequence[np.ndarray], changed: Iterable[int]
) -> None:
    """The model was compiled as if a write to one element changed no other."""
    suspects = _in_shared_ranges(arrays) if len(arrays) > _FEW else range(len(arrays))
    for number in changed:
        array, subject = arrays[number], f"the model changes {names[number]!r} in place"
        if not array.flags.c_contiguous and _overlaps_itself(array):
            raise TensmithError(f"{subject}, but its elements share memory: pass a copy")
        for name, other in [(names[n], arrays[n]) for n in suspects] if number in suspects else ():
            if (
                name is not names[number]
                and isinstance(other, np.ndarray)
                and overlap(array, other)
            ):
                raise TensmithError(f"{subject}, but it overlaps {name!r}: pass a copy of one")


def _in_shared_ranges(arrays: Sequence[np.ndarray]) -> set[int]:
    """Those whose bytes lie between another's first and last. Sorting spares trying each pair."""
    ranges = sorted((*byte_bounds(x), n) for n, x in enumerate(arrays) if isinstance(x, np.ndarray))
    found, (end, owner) = set[int](), (0, 0)
    for start, stop, number in ranges:
        if start < end:
            found |= {number, owner}
        end, owner = max((end, owner), (stop, number))
    return found


def overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: np.ndarray) -> bool:
    reach = array.itemsize
    for step, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and step < reach:
            return array.size > 0
        reach += step * (extent - 1)
    return False


def _as_view(value: np.ndarray) -> np.ndarray:
    """The caller's own memory. What is no array at all is left for the executable to refuse."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return value
