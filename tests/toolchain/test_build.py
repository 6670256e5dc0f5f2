import contextlib
import ctypes
import os
import random
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from runtime.handmade import on_small_disk, python_command, run_python

from tensmith import TensmithError
from tensmith.runtime import host
from tensmith.targets.cpu import toolchain
from tensmith.targets.cpu.compilers import Compiler, find_compiler
from tensmith.targets.cpu.source import CSource
from tensmith.targets.cpu.toolchain import build_library, build_pool, split

EXPORT = '__attribute__((visibility("default")))'
PADDING = f"/* {'.' * 9000} */"
SMALL = CSource("", (f"{EXPORT} int answer(void) {{ return 42; }}",))
LARGE = CSource(
    "int helper(int x);",
    (
        f"{PADDING} int helper(int x) {{ return x + 1 > x; }}",
        f"{PADDING} {EXPORT} int answer(int x) {{ return 41 + helper(x); }}",
        f"{EXPORT} float residue(float x, float y) {{ return x * x - y; }}",
        f"{EXPORT} int is_nan(float x) {{ return x != x; }}",
    ),
)
# Without zig's own runtime, which it would take ten seconds to build for each target.
ZIG = (sys.executable, "-m", "ziglang", "cc", "-rtlib=none")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(toolchain, "default_threads", lambda: 2)


@pytest.fixture
def zig(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "zig"))


def opened(library, folder):
    path = folder / f"{os.urandom(8).hex()}.so"
    path.write_bytes(library)
    return ctypes.CDLL(str(path))


def script_compiler(folder, body):
    path = folder / "fake-cc"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return Compiler((str(path),))


@pytest.fixture
def logged(tmp_path):
    """A compiler, and a function that gives the commands that it has run."""
    log = tmp_path / "log"
    compiler = script_compiler(tmp_path, f'echo "$@" >> "{log}"; exec cc "$@"')
    return compiler, lambda: log.read_text().splitlines()


@pytest.mark.parametrize(
    "setting", ["gcc -ffast-math", "clang -Ofast", shlex.join(ZIG)], ids=["gcc", "clang", "zig"]
)
def test_each_compiler_keeps_exact_arithmetic(setting, zig, monkeypatch, tmp_path, temporary):
    if not shutil.which(program := shlex.split(setting)[0]):
        pytest.skip(f"needs {program}")
    monkeypatch.setenv("CC", setting)
    flags = ["-mavx2", "-mfma"] if {"avx2", "fma"} <= host.features() else []
    library = opened(build_library(LARGE, flags), tmp_path)
    library.residue.restype = ctypes.c_float
    assert (library.answer(0), library.answer(2**31 - 1)) == (42, 41)
    assert library.residue(ctypes.c_float(1 + 2**-12), ctypes.c_float(1 + 2**-11)) == 0
    assert library.is_nan(ctypes.c_float(float("nan")))
    assert not hasattr(library, "helper")
    assert sys.float_info.min / 2 > 0  # Loading it did not turn on flush-to-zero.
    assert opened(build_pool(), tmp_path).tensmith_parallel_for
    assert list(temporary.iterdir()) == []


@pytest.mark.long
def test_zig_stands_in_for_cc_and_builds_for_the_baseline(zig, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    assert Path(find_compiler().command[0]).name == "zig"
    guard = "#if defined __AVX__ || defined __ARM_FEATURE_DOTPROD\n#error not the baseline\n#endif"
    assert opened(build_library(CSource(guard, SMALL.parts)), tmp_path).answer() == 42


@pytest.mark.parametrize("body", ["echo 'no developer tools were found' >&2; exit 1", "exit 0"])
def test_zig_stands_in_for_a_stub_of_cc(body, monkeypatch, tmp_path):
    assert Path(find_compiler().command[0]).name == "cc"
    Path(script_compiler(tmp_path, body).command[0]).rename(tmp_path / "cc")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Path(find_compiler().command[0]).name == "zig"
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(TensmithError, match=r"does not work.*pip install ziglang"):
        build_library(SMALL)


def test_cross_compiling(zig):
    compiler = Compiler((*ZIG, "-target", "aarch64-linux-gnu"))
    for library in (build_library(LARGE, compiler=compiler), build_pool(compiler)):
        assert struct.unpack_from("<HH", library, 16) == (3, 183)  # ELF's: shared, AArch64


def test_split_is_complete_and_balanced():
    numbers = random.Random(0)
    for _ in range(100):
        sizes = [numbers.randrange(1, 20_000) for _ in range(numbers.randrange(1, 30))]
        parts = tuple(str(index).ljust(size) for index, size in enumerate(sizes))
        cores = numbers.randrange(1, 9)
        units = split(CSource("prelude", parts), cores)
        loads = [sum(map(len, unit.parts)) for unit in units]
        assert sorted(part for unit in units for part in unit.parts) == sorted(parts)
        assert {unit.prelude for unit in units} == {"prelude"}
        assert len(units) <= cores
        assert min(loads) > 0
        assert max(loads) - min(loads) <= max(sizes)


def test_only_a_large_source_is_split(logged):
    compiler, commands = logged
    build_library(SMALL, compiler=compiler)
    assert len(commands()) == 1
    build_library(LARGE, compiler=compiler)
    assert [" -c " in command for command in commands()[1:]] == [True, True, False]


def test_cache_is_keyed_by_source_flags_and_compiler(logged, cache_folder):
    compiler, commands = logged
    first = build_library(SMALL, compiler=compiler)
    assert (build_library(SMALL, compiler=compiler), len(commands())) == (first, 1)
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (build_library(SMALL, compiler=compiler), len(commands())) == (first, 2)
    build_library(CSource("/* */", SMALL.parts), compiler=compiler)
    build_library(SMALL, ["-O1"], compiler=compiler)
    build_library(SMALL, compiler=Compiler((*compiler.command, "-pipe")))
    os.utime(compiler.command[0], (1, 1))
    build_library(SMALL, compiler=compiler)
    assert len(commands()) == 6


def test_no_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(TensmithError, match=r"install gcc or clang.*pip install ziglang"):
        build_library(SMALL)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("no-such-cc -O2", "there is no program 'no-such-cc'"),
        ("cc 'open", "not a command"),
        ("false", "does not work: it exits with status 1.*unset CC"),
        ("true", "does not work: it reported success but wrote no library"),
        ("cc --nonsense", r"(?s)does not work.*\n.*nonsense"),
    ],
)
def test_broken_cc(monkeypatch, setting, message):
    monkeypatch.setenv("CC", setting)
    with pytest.raises(TensmithError, match=message):
        build_library(SMALL)


def test_compiler_that_cannot_start(tmp_path):
    with pytest.raises(TensmithError, match="does not work: No such file"):
        build_library(SMALL, compiler=Compiler((str(tmp_path / "gone"),)))


def test_rejected_source_shows_the_complaint(temporary, cache_folder):
    with pytest.raises(TensmithError, match=r"(?s)rejected the generated code.*undeclared"):
        build_library(CSource(LARGE.prelude, (*LARGE.parts, "int x = y;")))
    assert list(temporary.iterdir()) == []
    assert not cache_folder.exists()


BUILD = """
    import os, sys
    from tensmith import TensmithError
    from tensmith.targets.cpu import toolchain
    from tensmith.targets.cpu.source import CSource
    toolchain.default_threads = lambda: 2
    try:
        toolchain.build_library(CSource("", (sys.argv[1],) * int(sys.argv[2])))
    except (TensmithError, KeyboardInterrupt) as error:
        print(repr(error))
    assert os.listdir(os.environ["TMPDIR"]) == []
"""


@pytest.mark.parametrize(
    "part", ["char big[1 << 20] = {1};", PADDING * 10], ids=["in the compiler", "in the source"]
)
def test_full_temporary_disk(part, temporary, cache_folder):
    output = run_python(BUILD, part, 1, launcher=on_small_disk(temporary, "size=64k"))
    assert f"no space left to build in '{temporary}'" in output
    assert not cache_folder.exists()


def test_a_build_removes_what_a_killed_one_left_a_day_ago(temporary):
    killed = """
        import os, signal
        from tensmith.targets.cpu import toolchain
        toolchain.run_together = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        toolchain.build_library(toolchain.CSource("int x;", ()))
    """
    subprocess.run(python_command(killed), env=os.environ | {"CC": "cc"})
    (left,) = temporary.iterdir()
    (foreign := temporary / "tensmith-my_notes").mkdir()
    build_library(SMALL)
    assert set(temporary.iterdir()) == {left, foreign}
    os.utime(left, (0, 0)), os.utime(foreign, (0, 0))
    build_library(LARGE)
    assert list(temporary.iterdir()) == [foreign]


def compilers_in(folder):
    """The live processes that are building in `folder`, and their parents."""
    parents = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"{folder}/tensmith-".encode() in (process / "cmdline").read_bytes():
                status = (process / "stat").read_text().rpartition(")")[2].split()
                parents[int(process.name)] = int(status[1])
    return parents


@pytest.mark.parametrize("victim", ["python", "driver", "driver's child"])
def test_a_signal_leaves_nothing_behind(victim, tmp_path, temporary, cache_folder):
    os.mkfifo(tmp_path / "never")  # The compiler proper waits for ever to open this.
    part = f'{PADDING}\n#include "{tmp_path}/never"'
    with subprocess.Popen(
        python_command(BUILD, part, 2),
        env=os.environ | {"CC": "gcc"},
        stdout=subprocess.PIPE,
        text=True,
    ) as python:
        while len(parents := compilers_in(temporary)) < 4:
            assert python.poll() is None
            time.sleep(0.01)
        child = next(process for process in parents if parents[process] in parents)
        if victim == "python":
            python.send_signal(signal.SIGINT)
        else:
            os.kill(parents[child] if victim == "driver" else child, signal.SIGKILL)
        output = python.communicate(timeout=30)[0]
    assert ("KeyboardInterrupt" if victim == "python" else "(gcc) was killed") in output
    assert python.returncode == 0
    assert compilers_in(temporary) == {}
    assert not cache_folder.exists()
