"""Memory that native code can use."""

import contextlib
import ctypes
import mmap
import weakref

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
    return _aligned_part(np.frombuffer(_pages(count), np.uint8), count, _HUGE_PAGE)


class Block:
    """Hands out aligned arrays one after another. The pages of each go back when it is dropped."""

    def __init__(self, capacity: int) -> None:
        self._pages = _pages(capacity)
        self._end = -address_of(np.frombuffer(self._pages, np.uint8)) % _HUGE_PAGE

    def peek(self, count: int) -> np.ndarray:
        """The memory that `take` would give."""
        return np.frombuffer(self._pages, np.uint8, count, self._end)

    def take(self, count: int) -> np.ndarray:
        array, start = self.peek(count), self._end
        self._end += count + -count % ALIGNMENT
        weakref.finalize(array, self._release, start, start + count).atexit = False
        return array

    def trim(self) -> None:
        """Gives back what was written and not taken."""
        self._release(self._end, len(self._pages))

    def _release(self, start: int, stop: int) -> None:
        start += -start % mmap.PAGESIZE
        if (length := (stop - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            with contextlib.suppress(OSError):  # as for memory that is locked
                self._pages.madvise(mmap.MADV_DONTNEED, start, length)


def _pages(count: int) -> mmap.mmap:
    # Only whole, aligned huge pages are used. Private, so that a forked child has its own.
    try:
        pages = mmap.mmap(-1, (-(-count // _HUGE_PAGE) + 1) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {count:,} bytes") from None
    if hasattr(mmap, "MADV_HUGEPAGE") and count >= _HUGE_PAGE // 2:
        with contextlib.suppress(OSError):  # The kernel may be built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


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
