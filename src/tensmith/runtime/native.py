"""The Python side of abi.h."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from typing import NamedTuple

from tensmith.errors import TensmithError
from tensmith.runtime import host
from tensmith.runtime.artifact import Code
from tensmith.runtime.linking import close_library, find_symbol, open_library

WRONG_VERSION = -1
INTERRUPTED = -2


class Context(ctypes.Structure):
    """`tsm_context`."""

    _fields_ = (
        ("version", c_int64),
        ("threads", c_int64),
        ("tensors", c_void_p),
        ("sizes", c_void_p),
        ("arena", c_void_p),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
        ("weights", c_void_p),
        ("parallel_for", c_void_p),
        ("timings", c_void_p),
        ("clock", c_void_p),
        ("failure", c_int64),
    )


class TracedContext(ctypes.Structure):
    """`tracer` in tracer.c."""

    _fields_ = (
        *Context._fields_,
        ("shares", c_void_p),
        ("capacity", c_int64),
        ("used", c_int64),
        ("start", c_int64),
        ("_own", c_void_p * 2),
    )


# As a commit does, so that no thread forks while state is half overwritten.
_KeepingTheGil = ctypes.PYFUNCTYPE(c_int64, c_void_p)


class ThreadPool(NamedTuple):
    """The addresses of the thread pool's functions."""

    parallel_for: int
    clock: int


class ModelLibrary:
    """A model's entry points. They can be called for as long as this object lives."""

    def __init__(self, code: Code, has_updates: bool) -> None:
        library = open_library(code.library)
        # Not at exit, when a daemon thread may still be running the code.
        weakref.finalize(self, close_library, library).atexit = False
        self.run = _function(library, "tensmith_run", 1)
        self.measure = _function(library, "tensmith_measure", 2)
        self.costs = functools.cache(lambda: _function(library, "tensmith_costs", 2))
        self.commit: Callable[[int], object] = id  # Version 1 writes nothing in place.
        self.rollback: Callable[[int], object] = id
        if has_updates and code.abi > 1:
            self.commit = _KeepingTheGil(_symbol(library, "tensmith_commit"))
            self.rollback = _function(library, "tensmith_rollback", 1)


_pools: list[ThreadPool] = []


def shared_pool(code: bytes) -> ThreadPool:
    """The process's pool, which is `code` if there is none yet. It is never unloaded.

    It reads only the fields of a context that all versions of the ABI agree on.
    """
    if not _pools:
        # Without a lock, which a fork could leave held. The loser of a race is never called.
        library = open_library(code)
        addresses = (_symbol(library, f"tensmith_{name}") for name in ThreadPool._fields)
        _pools.append(ThreadPool(*addresses))
    return _pools[0]


@functools.cache
def tracer_in(pool: bytes) -> Callable[..., int]:
    """From a model's own copy of the pool, as the one in use may be older. It stays loaded."""
    return _function(open_library(pool), "tensmith_trace", 2)


def best_code(variants: Sequence[Code]) -> Code:
    """The first variant that this machine can run."""
    here = host.system(), host.architecture()
    native = [code for code in variants if (code.system, code.architecture) == here]
    if not native:
        built = dict.fromkeys(f"{code.architecture} {code.system}" for code in variants)
        problem = f"was built for {' and '.join(built)}, but this is {here[1]} {here[0]}"
    else:
        for code in native:
            if host.features().issuperset(code.features):
                return code
        missing = [name for name in native[-1].features if name not in host.features()]
        problem = f"was built for {native[-1].isa}, but this CPU lacks {', '.join(missing)}"
    raise TensmithError(f"the model {problem}: compile it again for this machine")


def _symbol(library: int, name: str) -> int:
    address = find_symbol(library, name)
    if address is None:
        raise TensmithError(f"the model's native code has no function {name}: compile it again")
    return address


def _function(library: int, name: str, pointers: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(c_int64, *[c_void_p] * pointers)(_symbol(library, name))
