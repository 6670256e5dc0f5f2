"""The Python side of abi.h."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from typing import Any, NamedTuple

from tensmith.errors import TensmithError
from tensmith.runtime import host
from tensmith.runtime.artifact import Code
from tensmith.runtime.linking import close_library, find_symbol, open_library

ABI_VERSION = 1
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


class ThreadPool(NamedTuple):
    """The addresses of the thread pool's functions."""

    parallel_for: int
    clock: int


class ModelLibrary:
    """A model's entry points. They can be called for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        library = open_library(code)
        # Not at exit, when a daemon thread may still be running the code.
        weakref.finalize(self, close_library, library).atexit = False
        self.run = ctypes.CFUNCTYPE(c_int64, c_void_p)(_symbol(library, "tensmith_run"))
        self.measure = ctypes.CFUNCTYPE(c_int64, c_void_p, c_void_p)(
            _symbol(library, "tensmith_measure")
        )
        self.costs = _optional(library, "tensmith_costs", None)


_pools: dict[int, ThreadPool] = {}  # by ABI version


def shared_pool(code: bytes) -> ThreadPool:
    """The process's pool, which is `code` if there is none yet. It is never unloaded."""
    if ABI_VERSION not in _pools:
        # Without a lock, which a fork could leave held. The loser of a race is never called.
        library = open_library(code)
        pool = ThreadPool(
            _symbol(library, "tensmith_parallel_for"), _symbol(library, "tensmith_clock")
        )
        _pools.setdefault(ABI_VERSION, pool)
    return _pools[ABI_VERSION]


@functools.cache
def tracer_in(pool: bytes) -> Callable[..., int] | None:
    """From a model's own copy of the pool, as the one in use may be older. It stays loaded."""
    return _optional(open_library(pool), "tensmith_trace", c_int64)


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
        raise TensmithError(f"the model's native code has no function {name}")
    return address


def _optional(library: int, name: str, result: Any) -> Callable[..., int] | None:
    """A function of two pointers that files from before the profiler do not have."""
    address = find_symbol(library, name)
    return None if address is None else ctypes.CFUNCTYPE(result, c_void_p, c_void_p)(address)
