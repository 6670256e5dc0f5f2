"""Saves the memory of a kernel's arrays, so that autotuning can undo its trial launches."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided


class Snapshot:
    """It covers all that a kernel can reach, which includes the gaps of a view."""

    def __init__(self, arrays: Iterable[Any]) -> None:
        spans = [_span(x) for x in arrays if 0 not in x.shape]
        self._saved = [(x, x.copy() if isinstance(x, np.ndarray) else x.clone()) for x in spans]

    def restore(self) -> None:
        for span, contents in self._saved:
            span[...] = contents


def _span(array: Any) -> Any:
    """The memory from the first element to the last. Autograd does not see a write to it."""
    is_numpy = isinstance(array, np.ndarray)
    strides = [step // array.itemsize for step in array.strides] if is_numpy else array.stride()
    length = 1 + sum((n - 1) * step for n, step in zip(array.shape, strides, strict=True))
    if is_numpy:
        return as_strided(array, (length,), (array.itemsize,))
    span = sys.modules["torch"].empty(0, dtype=array.dtype, device=array.device)
    return span.set_(array.untyped_storage(), array.storage_offset(), (length,), (1,))
