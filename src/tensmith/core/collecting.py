"""Keeps Python's garbage collector from slowing a build."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Each would walk all of PyTorch's objects, a tenth of a build. Young garbage still goes."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # Else an outer build, or another thread's, puts it back.
            gc.set_threshold(young, middle, old)
