"""Loads a shared library from bytes, with no file system if the kernel allows it."""

import ctypes
import os
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

from tensmith.errors import TensmithError
from tensmith.runtime.memory import aligned_bytes

_SLACK_BYTES = 4 << 20  # that the linker may need beyond the size of a library


def from_libc(name: str, *types: Any) -> Any:
    """A function that keeps the GIL, so that no other thread forks while it is halfway."""
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


# Not `ctypes.CDLL`, each of which leaves a class that only the garbage collector frees.
_dlopen = from_libc("dlopen", c_void_p, c_char_p, c_int)
_dlerror = from_libc("dlerror", c_char_p)
_dlsym = from_libc("dlsym", c_void_p, c_void_p, c_char_p)
_dlclose = from_libc("dlclose", c_int, c_void_p)


def open_library(code: bytes) -> int:
    """The handle of a new copy of a library."""
    # dlopen answers a name that it has seen with the earlier library, so none is used twice.
    token = os.urandom(16).hex()
    problems = []
    if hasattr(os, "memfd_create"):
        try:
            return _open_from_memory(code, token)
        except OSError as error:  # A sandbox may forbid it, or have no /proc.
            problems.append(f"from memory: {error}")
    # The linker does not say when it is memory that it lacks. This raises if so.
    aligned_bytes(len(code) + _SLACK_BYTES)
    try:
        return _open_from_disk(code, token)
    except OSError as error:
        problems.append(f"from the temporary folder: {error}")
    reason = "; nor ".join(problems)
    advice = ". It is for glibc only: compile it again" * ("__register_atfork" in reason)
    raise TensmithError(f"cannot load the model's native code {reason}{advice}")


def close_library(handle: int) -> None:
    _dlclose(handle)


def find_symbol(handle: int, name: str) -> int | None:
    address: int | None = _dlsym(handle, name.encode())
    return address


def _open_from_memory(code: bytes, token: str) -> int:
    with os.fdopen(os.memfd_create(f"tensmith-{token}"), "wb") as file:
        file.write(code)
        file.flush()
        # Descriptors are reused, so the token goes into the path, in steps that lead nowhere.
        detour = "".join("./" if bit == "1" else "/" for bit in f"{int(token, 16):b}")
        return _open(f"/proc/self/fd/{detour}{file.fileno()}")


def _open_from_disk(code: bytes, token: str) -> int:
    import tempfile  # Slow to import, and rarely needed.

    with tempfile.TemporaryDirectory(prefix="tensmith-") as folder:
        path = Path(folder, f"tensmith-{token}.so")
        path.write_bytes(code)
        return _open(str(path))


def _open(path: str) -> int:
    handle: int | None = _dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL)
    if handle is None:
        raise OSError(os.fsdecode(_dlerror() or b"dlopen failed").replace(f"{path}: ", ""))
    return handle
