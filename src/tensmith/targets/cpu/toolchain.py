"""Builds shared libraries and objects with a C compiler."""

import errno
import importlib.resources
import importlib.util
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tensmith.errors import TensmithError
from tensmith.runtime import host
from tensmith.runtime.artifact import Code
from tensmith.runtime.threads import default_threads
from tensmith.targets.cpu.cache import default_cache
from tensmith.targets.cpu.compilers import (
    INSTALL_ADVICE,
    Compiler,
    baseline_flags,
    compiler_for,
    find_compiler,
    identity,
)
from tensmith.targets.cpu.isa import Isa
from tensmith.targets.cpu.platform import Platform
from tensmith.targets.cpu.processes import run_together, scratch_folder
from tensmith.targets.cpu.source import CSource, c_string

Pieces = Sequence[bytes | memoryview]

# -fno-fast-math overrules $CC. It comes early because it also resets the flags of a model.
_COMMON_FLAGS = ("-O2", "-g0", "-std=gnu11", "-fPIC", "-fvisibility=hidden", "-fno-fast-math")
_EXACT_FLAGS = ("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing")
_MODEL_FLAGS = (*_COMMON_FLAGS, *_EXACT_FLAGS, "-ffreestanding", "-fno-stack-protector")
# Some distributions harden by default, with functions that only glibc has.
_ANY_LIBC_FLAGS = ("-DTSM_ANY_LIBC", "-U_FORTIFY_SOURCE", "-fno-stack-protector")
# -S drops the debugging data in zig's own part of libc, which names a folder of the builder's.
_POOL_FLAGS = (*_COMMON_FLAGS, *_ANY_LIBC_FLAGS, "-pthread", "-Wl,-S")

_OLDEST_GLIBC = {"x86_64": "2.2.5", "aarch64": "2.17"}
_MOVED_INTO_LIBC = (
    "pthread_create",
    "pthread_join",
    "pthread_attr_setstacksize",
    "pthread_sigmask",
)

_UNIT_CHARACTERS = 8_000  # Less source than this does not repay a process and a link.
_OUTPUT_LINES = 20  # of a compiler's complaints, in an error

_DISK_FULL = re.compile("No space left|NoSpaceLeft|quota exceeded|File too large|File size limit")
_CHILD_KILLED = re.compile("signal terminated program|command failed due to signal|: Killed")


def build_code(source: CSource, isa: Isa, target: Platform) -> Code:
    compiler = compiler_for(target)
    library, pool = build_library(source, isa.flags, compiler=compiler), build_pool(compiler)
    return Code(isa.name, target.system, target.architecture, isa.features, library, pool)


def build_library(
    source: CSource, flags: Sequence[str] = (), *, compiler: Compiler | None = None
) -> bytes:
    """A shared library of generated, freestanding C."""
    compiler = compiler or find_compiler()
    # A tile fills AVX2's registers. Where gcc coalesces its sums badly, one spills: 45% on a Zen 3.
    if "-mavx2" in flags and "-mavx512f" not in flags and compiler.is_gcc:
        flags = (*flags, "-fno-tree-coalesce-vars")
    return _build_cached(source, (*_MODEL_FLAGS, *flags), compiler)


def build_pool(compiler: Compiler | None = None) -> bytes:
    """The thread pool and its tracer, for every CPU of the compiler's architecture."""
    compiler = compiler or find_compiler()
    text = "".join(map(runtime_source, ("abi.h", "pool.c", "tracer.c")))
    return _build_cached(CSource(text, ()), _POOL_FLAGS, compiler, _old_threads(compiler))


def build_standalone(text: str, name: str, weights: Pieces, target: Platform) -> bytes:
    """A shared library for C programs. The text may `.incbin` the macro WEIGHTS_FILE."""
    compiler = compiler_for(target)
    naming = (
        ("-install_name", f"@rpath/{name}") if target.system == "darwin" else (f"-soname={name}",)
    )
    flags = (*_POOL_FLAGS, *_EXACT_FLAGS, *(x for word in naming for x in ("-Xlinker", word)))
    return _build_explained([CSource(text, ())], flags, compiler, _old_threads(compiler), weights)


def build_object(text: str, compiler: Compiler) -> bytes:
    """An ELF object for a microcontroller, which lists the stack that each function takes."""
    flags = ("-O2", "-g0", "-ffreestanding", "-fno-stack-protector", "-fstack-size-section", "-c")
    return _build_cached(CSource(text, ()), (*flags, "-fno-unwind-tables"), compiler)


def runtime_source(name: str) -> str:
    """A file of `runtime/`, to be pasted in after `abi.h`."""
    text = importlib.resources.files("tensmith.runtime").joinpath(name).read_text("utf-8")
    return text.replace('#include "abi.h"\n', "")


def split(source: CSource, cores: int) -> list[CSource]:
    """At most `cores` translation units of about equal size, which have each part once."""
    sizes = [len(part) for part in source.parts]
    count = max(1, min(cores, len(sizes), sum(sizes) // _UNIT_CHARACTERS))
    units: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for part in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        units[lightest].append(part)
        loads[lightest] += sizes[part]
    return [CSource(source.prelude, tuple(source.parts[i] for i in sorted(unit))) for unit in units]


def _old_threads(compiler: Compiler) -> tuple[bytes, ...]:
    """A stand-in for libpthread to link against, as it was before glibc moved it into libc.

    What binds to that loads on old systems and new. zig does the same, given a target.
    """
    version = _OLDEST_GLIBC.get(host.architecture())
    if compiler.is_zig or not version or platform.libc_ver()[0] != "glibc":
        return ()
    source = CSource("".join(f"void {name}(void) {{}}\n" for name in _MOVED_INTO_LIBC), ())
    script = f"VERSION {{ GLIBC_{version} {{ global: pthread_*; local: *; }}; }}".encode()
    flags = ("-fPIC", "-nostdlib", "-Wl,-soname,libpthread.so.0")
    return (_build_cached(source, flags, compiler, (script,)),)


def _build_cached(
    source: CSource, flags: tuple[str, ...], compiler: Compiler, linked: Sequence[bytes] = ()
) -> bytes:
    recipe = (host.system(), host.architecture(), compiler.command, identity(compiler), flags)
    key = f"{recipe!r}\n{linked!r}\n{source.text}"
    cache = default_cache()
    library = cache.get(key)
    if library is None:
        library = _build_explained(split(source, default_threads()), flags, compiler, linked)
        cache.put(key, library)
    return library


def _build_explained(
    units: Sequence[CSource],
    flags: Sequence[str],
    compiler: Compiler,
    linked: Sequence[bytes],
    weights: Pieces | None = None,
) -> bytes:
    try:
        return _build(units, flags, compiler, linked, weights)
    except subprocess.CalledProcessError as failure:
        raise _explain(failure, flags, compiler) from None


def _build(
    units: Sequence[CSource],
    flags: Sequence[str],
    compiler: Compiler,
    linked: Sequence[bytes] = (),
    weights: Pieces | None = None,
) -> bytes:
    driver = (*compiler.command, *baseline_flags(compiler), *flags)
    try:
        with scratch_folder() as folder:
            # The compiler's own temporary files go here too, in case it is killed.
            environment = os.environ | {
                "TMPDIR": folder,
                "ZIG_LOCAL_CACHE_DIR": folder,
                "LC_ALL": "C",
            }
            if weights is not None:
                with Path(folder, "weights").open("wb") as file:
                    file.writelines(weights)
                path = c_string(c_string(os.fsencode(f"{folder}/weights")).encode())
                driver += (f"-DWEIGHTS_FILE={path}",)  # quoted for C, and for the assembler
            inputs = [f"{folder}/unit{index}.c" for index in range(len(units))]
            for name, unit in zip(inputs, units, strict=True):
                Path(name).write_text(unit.text + "\n", "utf-8", errors="backslashreplace")
            if len(inputs) > 1:
                compiles = [(*driver, "-c", name, "-o", f"{name}.o") for name in inputs]
                run_together(compiles, environment)
                inputs = [f"{name}.o" for name in inputs]
            for index, data in enumerate(linked):
                inputs.append(f"{folder}/linked{index}")
                Path(inputs[-1]).write_bytes(data)
            output = Path(folder, "library.so")
            shared = [] if "-c" in flags else ["-shared"]
            run_together([(*driver, *shared, *inputs, "-o", str(output))], environment)
            if not output.exists() or not output.stat().st_size:
                raise _broken(compiler, "it reported success but wrote no library")
            return output.read_bytes()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise _disk_full() from None
        if error.filename == compiler.command[0]:
            raise _broken(compiler, str(error.strerror)) from None
        raise TensmithError(f"cannot build in a temporary folder (see TMPDIR): {error}") from None


def _explain(
    failure: subprocess.CalledProcessError, flags: Sequence[str], compiler: Compiler
) -> TensmithError:
    if _DISK_FULL.search(failure.output):
        return _disk_full()
    if failure.returncode < 0 or _CHILD_KILLED.search(failure.output):
        signal = f" by signal {-failure.returncode}" if failure.returncode < 0 else ""
        return TensmithError(
            f"the C compiler ({compiler}) was killed{signal}, perhaps for lack of memory"
            + _excerpt(failure.output)
        )
    try:  # Does it reject this source, or any?
        _build([CSource("int tensmith_probe;", ())], flags, compiler)
    except subprocess.CalledProcessError as probe:
        reason = f"it exits with status {probe.returncode} on a trivial file"
        return _broken(compiler, reason, probe.output)
    return TensmithError(
        f"the C compiler ({compiler}) rejected the generated code. Set CC to a recent gcc or "
        f"clang; if that fails too, it is a bug in Tensmith{_excerpt(failure.output)}"
    )


def _broken(compiler: Compiler, reason: str, output: str = "") -> TensmithError:
    advice = (
        "Correct or unset CC" if os.environ.get("CC") else f"To get one that does, {INSTALL_ADVICE}"
    )
    return TensmithError(
        f"the C compiler ({compiler}) does not work: {reason}. {advice}{_excerpt(output)}"
    )


def _disk_full() -> TensmithError:
    return TensmithError(
        f"no space left to build in {tempfile.gettempdir()!r}: free some, or set TMPDIR"
    )


def _excerpt(output: str) -> str:
    lines = output.strip().splitlines()
    # Warnings may come first, in any number.
    first = next((index for index, line in enumerate(lines) if "error" in line), 0)
    return "".join(f"\n  {line[:300]}" for line in lines[max(0, first - 1) :][:_OUTPUT_LINES])
