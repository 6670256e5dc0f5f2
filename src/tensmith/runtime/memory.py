"""Memory that native code can use."""

import contextlib
import ctypes
import mmap

import numpy as np

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


def aligned_bytes(count: int) -> np.ndarray:
    """`count` zero bytes that start at a multiple of 64, on huge pages if they are many."""
    if count < _HUGE_PAGE // 2:
        return _aligned_part(np.zeros(count + ALIGNMENT, np.uint8), count, ALIGNMENT)
    # Only whole, aligned huge pages are used. Private, so that a forked child has its own.
    try:
        pages = mmap.mmap(-1, (-(-count // _HUGE_PAGE) + 1) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {count:,} bytes") from None
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel may be built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return _aligned_part(np.frombuffer(pages, np.uint8), count, _HUGE_PAGE)


def address_of(array: np.ndarray) -> int:
    """Where an array's data starts."""
    try:  # Several times faster, but only for an array that is dense, writable and not empty.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


def _aligned_part(block: np.ndarray, count: int, alignment: int) -> np.ndarray:
    # In two steps, because NumPy ignores the start of an empty slice.
    return block[-address_of(block) % alignment :][:count]
