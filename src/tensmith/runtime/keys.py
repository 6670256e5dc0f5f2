"""The keys that the calls of a loaded model draw their random numbers from."""

import itertools
import os
from numbers import Integral

import numpy as np

from tensmith.errors import TensmithError

_COUNT = 1 << 64
_SPREAD = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: it puts close seeds far apart


class Keys:
    """Consecutive numbers, from a start that the seed decides. targets/c/keys.c gives the same."""

    def __init__(self, seed: int | None = None) -> None:
        if seed is not None and not (
            isinstance(seed, Integral) and not isinstance(seed, bool) and 0 <= seed < _COUNT
        ):
            raise TensmithError(f"seed must be an integer from 0 to 2**64 - 1, got {seed!r}")
        self._start(seed)

    def take(self) -> np.ndarray:
        """A count gives each number once, with no lock."""
        self._notice_fork()
        return np.array(next(self._keys) % _COUNT, np.uint64).view(np.int64)

    def spawn(self) -> "Keys":
        """Others, which the seed decides too."""
        import hashlib  # Loading OpenSSL would slow the start of every model.

        self._notice_fork()
        name = f"{self._first} {next(self._children)}".encode()
        return Keys(int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()))

    def _start(self, seed: int | None) -> None:
        self._first = (int.from_bytes(os.urandom(8)) if seed is None else int(seed)) * _SPREAD
        self._keys, self._children = itertools.count(self._first), itertools.count()
        self._process = os.getpid()

    def _notice_fork(self) -> None:
        """By the process's number, for a server written in C forks without Python's hooks."""
        if self._process != os.getpid():
            self._start(None)
