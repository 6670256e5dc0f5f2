"""Finds the C compiler for a target."""

import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.runtime import host
from tensmith.targets.cpu.platform import Platform
from tensmith.targets.cpu.processes import run_together, scratch_folder

_BASELINES = {"x86_64": "-march=x86-64", "aarch64": "-march=armv8-a"}
_ZIG_SYSTEMS = {"linux": "linux-gnu.2.17", "freestanding": "freestanding-eabihf"}
INSTALL_ADVICE = "install gcc or clang, or run: pip install ziglang"


@dataclass(frozen=True)
class Compiler:
    """A program that takes gcc's options, with any arguments that come before them."""

    command: tuple[str, ...]

    @property
    def is_zig(self) -> bool:
        return any(Path(word).name in ("zig", "ziglang", "python-zig") for word in self.command)

    @property
    def is_gcc(self) -> bool:
        """On macOS, the program of that name is clang."""
        names = (Path(path).name for path, *_ in identity(self))
        return host.system() == "linux" and not self.is_zig and any("gcc" in name for name in names)

    def __str__(self) -> str:
        return shlex.join(self.command)


def find_compiler() -> Compiler:
    """`$CC`, else `cc` if it works, else the ziglang package."""
    if setting := os.environ.get("CC", "").strip():
        try:
            command = shlex.split(setting)
        except ValueError as error:
            raise TensmithError(f"CC is {setting!r}, which is not a command: {error}") from None
        if shutil.which(command[0]) is None:
            raise TensmithError(
                f"CC is {setting!r}, but there is no program {command[0]!r}: correct or unset CC"
            )
        return Compiler(tuple(command))
    own, zig = shutil.which("cc"), _packaged_zig()
    if own and (not zig or _works(own)):  # With no other, a build says what is wrong with it.
        return Compiler((own,))
    if zig:
        return Compiler((zig, "cc"))
    raise TensmithError(
        f"compiling a model needs a C compiler, and none was found: {INSTALL_ADVICE}"
    )


def compiler_for(target: Platform) -> Compiler:
    """This machine's own if that can serve, and else zig."""
    if target.name == "native":
        return find_compiler()
    if target.is_here:  # Distributions raise their compilers' baselines.
        own = find_compiler()
        flag = "-mcpu=baseline" if own.is_zig else _BASELINES[target.architecture]
        return Compiler((*own.command, flag))
    require("ziglang", "toolchain", f"compiling for {target.name}")
    triple = f"{target.architecture}-{_ZIG_SYSTEMS[target.system]}"
    cpu = target.part.cpu if target.part else "baseline"
    return Compiler((_packaged_zig() or "zig", "cc", "-target", triple, f"-mcpu={cpu}"))


def identity(compiler: Compiler) -> list[tuple[str, int, int]]:
    """Every program that the command names, so that `ccache gcc` follows both."""
    programs = [_packaged_zig() if word == "ziglang" else word for word in compiler.command]
    paths = [Path(path).resolve() for word in programs if word and (path := shutil.which(word))]
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def baseline_flags(compiler: Compiler) -> tuple[str, ...]:
    """Unlike gcc and clang, zig takes this CPU's newest instructions, and its newest glibc."""

    def lacks(*options: str) -> bool:
        return compiler.is_zig and not any(word.startswith(options) for word in compiler.command)

    flags = ["-mcpu=baseline"] * lacks("-mcpu", "-march")
    if lacks("-target", "--target") and platform.libc_ver()[0] == "glibc":
        flags += ["-target", f"{host.architecture()}-{_ZIG_SYSTEMS['linux']}"]
    return tuple(flags)


@functools.cache
def _works(program: str) -> bool:
    """That of macOS may only offer to install one, and a slim image may lack libc's headers."""
    try:
        with scratch_folder() as folder:
            Path(folder, "probe.c").write_text("#include <pthread.h>\nint probe;\n")
            command = program, "-shared", "-fPIC", "-pthread", f"{folder}/probe.c", "-o"
            run_together([(*command, f"{folder}/probe.so")], os.environ | {"TMPDIR": folder})
            return Path(folder, "probe.so").exists()
    except (OSError, subprocess.CalledProcessError):
        return False


def _packaged_zig() -> str | None:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    return shutil.which("zig", path=Path(package.origin).parent)
