"""A mapped `.tsm` file that notices when it is overwritten in place, as `cp` does.

The mapping is shared, so such a write changes the weights, and reading past the new end of the
file raises SIGBUS. Renaming over the file, or deleting it, leaves the mapping as it was.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import signal
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Sequence
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import TypeVar

import numpy as np

from tensmith.errors import TensmithError
from tensmith.runtime.linking import from_libc
from tensmith.runtime.memory import address_of

Given = TypeVar("Given")
Result = TypeVar("Result")

_TAIL_BYTES = 256  # A zip ends with its table, and that with the checksum of the weights.
_FRESH_SECONDS = 200e-6  # Past this, a second system call adds under 1% to a caller's time.
_TICK_SECONDS = 0.01  # of the clock that Linux stamps files by
_MAP_FIXED = 0x10  # on Linux and macOS
_SIGACTION_BYTES = 512  # more than any system's `struct sigaction`

_mmap = from_libc("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_sigaction = from_libc("sigaction", c_int, c_int, c_void_p, c_void_p)
_signal = from_libc("signal", c_void_p, c_int, c_void_p)
_raise = from_libc("raise", c_int, c_int)


class WatchedFile(mmap.mmap):
    def __init__(self, descriptor: int, length: int, access: int) -> None:
        self.name = "the file"
        self.checksums: Sequence[tuple[slice, int]] = ()  # the CRC-32 of each part that is in use
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._size, self._stamp = len(self), self._status()[1]
        self._is_lost, self._fresh_until = False, 0.0
        self._faults: set[tuple[int, int, int]] = set()  # by thread, size and stamp
        self._tail = os.pread(descriptor, _TAIL_BYTES, max(0, self._size - _TAIL_BYTES))
        _files[id(self)] = self
        if not next(_opened):
            _catch_bus_errors()

    def check(self) -> int:
        """Raises if the contents have changed. Else it gives the time of the file's last change."""
        size, stamp = self._status()
        # The tail shows a file that was replaced whole, however coarse its timestamps are.
        if size != self._size or self[-_TAIL_BYTES:] != self._tail or self._is_lost:
            raise self._lose()
        if stamp != self._stamp:  # which `chmod`, `touch`, a link or a rename also change
            time.sleep(_TICK_SECONDS)  # so that any later write gets another stamp
            data = memoryview(self)
            if any(zlib.crc32(data[part]) != checksum for part, checksum in self.checksums):
                raise self._lose()
            self._stamp = stamp
        self._fresh_until = time.monotonic() + _FRESH_SECONDS
        return stamp

    def reading(self, read: Callable[[Given], Result], given: Given) -> Result:
        """What a function without effects gives, once it is known to have seen the true bytes.

        The check after it proves that. The one before only keeps it from working on wrong bytes,
        so calls in quick succession do without that system call.
        """
        if time.monotonic() > self._fresh_until or self[-_TAIL_BYTES:] != self._tail:
            self.check()
        stamp = self._stamp
        try:
            result = read(given)
        except TensmithError:
            self.check()  # The wrong bytes may be the cause.
            raise
        return result if self.check() == stamp else self.reading(read, given)

    def rescue(self) -> bool:
        """Whether this thread's bus error may have come from here, and is worth another try."""
        size, stamp = self._status()
        fault = threading.get_native_id(), size, stamp
        if fault in self._faults or (
            (size, stamp) == (self._size, self._stamp) and not self._is_lost
        ):
            return False
        self._faults.add(fault)
        if size < self._size:  # Zeros take its place.
            self._is_lost = True
            start = address_of(np.frombuffer(self, np.uint8))
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            _mmap(start, self._size, mmap.PROT_READ, flags, -1, 0)
        return True

    def _status(self) -> tuple[int, int]:
        """The size, and the time of the last change, which unlike `mtime` cannot be set back."""
        try:
            status = os.fstat(self._descriptor)
        except OSError:  # Over NFS, another machine has removed it.
            return 0, 0
        return status.st_size, status.st_ctime_ns

    def _lose(self) -> TensmithError:
        self._is_lost, self._fresh_until = True, 0.0
        return TensmithError(
            f"{self.name} was overwritten while it was loaded, so the model's weights are gone: "
            "load it again. To replace a file that is in use, rename the new one over it (mv)"
        )


_files: weakref.WeakValueDictionary[int, WatchedFile] = weakref.WeakValueDictionary()
_opened = itertools.count()
_handlers: list[object] = []  # keeps the one alive
_earlier_action = ctypes.create_string_buffer(_SIGACTION_BYTES)


def _on_bus_error(number: int) -> None:
    """Lets a read of a truncated file go on to its check, and passes other errors on.

    It may be Python because it interrupts only a read of mapped bytes, which holds no lock.
    """
    if not any(file.rescue() for ref in _files.valuerefs() if (file := ref()) is not None):
        _sigaction(number, _earlier_action, None)
        _raise(number)


def _catch_bus_errors() -> None:
    """Not with the `signal` module, whose handlers run only after native code has returned."""
    with contextlib.suppress(MemoryError):  # A security policy may forbid callbacks.
        _handlers.append(handler := ctypes.CFUNCTYPE(None, c_int)(_on_bus_error))
        _sigaction(signal.SIGBUS, None, _earlier_action)
        _signal(signal.SIGBUS, handler)
