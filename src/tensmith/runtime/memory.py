"""Memory that native code can use."""

import contextlib
import ctypes
import mmap

import numpy as np

ALIGNMENT = 64  # as in abi.h, and in targets/c/driver.c
_HUGE_PAGE = 2 << 20

# The data pointer is an array's first field. `PyArray_DATA` builds that into every extension of
# NumPy, so it is part of NumPy's ABI.
_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_void_p.from_address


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


def aligned_copy(data: bytes | memoryview) -> memoryview:
    """A read-only copy that starts at a multiple of 64."""
    source = np.frombuffer(data, np.uint8)
    copy = aligned_bytes(len(source))
    copy[:] = source
    return copy.data.toreadonly()


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, which alone would cost as much as the rest of a small model's call."""
    return _pointer_at(id(array) + _DATA_OFFSET).value or 0


def _aligned_part(block: np.ndarray, count: int, alignment: int) -> np.ndarray:
    # In two steps, because NumPy ignores the start of an empty slice.
    return block[-address_of(block) % alignment :][:count]
