"""The machine's limit in float32, measured by a loop that owes nothing to our compiler."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ITERATIONS = 10_000_000  # some tens of milliseconds


def peak_multiply_adds(threads: int, trials: int = 30, flags: tuple[str, ...] = ()) -> float:
    """Multiply-adds per second on this many threads together, in the best of the trials.

    `flags` for the C compiler name another instruction set than this CPU's best.
    """
    loop = _built_loop(flags)
    with ThreadPoolExecutor(threads) as pool:

        def trial() -> float:
            start = time.perf_counter()
            done = sum(pool.map(loop, [ITERATIONS] * threads))
            return done / (time.perf_counter() - start)

        return max(trial() for _ in range(trials))


@functools.cache
def _built_loop(chosen: tuple[str, ...]) -> Callable[[int], int]:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = ["-O2", *(chosen or [native]), "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peak.so")
        source = Path(__file__).with_suffix(".c")
        subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        loop = ctypes.CDLL(str(library)).multiply_add
    loop.argtypes, loop.restype = [ctypes.c_longlong], ctypes.c_longlong
    return loop
