"""Thread counts, CPU features and memory."""

import ctypes
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
from runtime.handmade import run_python

from tensmith import TensmithError
from tensmith.runtime import host, threads
from tensmith.runtime.memory import address_of, aligned_bytes
from tensmith.runtime.threads import cpu_quotas, default_threads, resolve_threads
from tensmith.targets.c.header import handwritten

only_x86 = pytest.mark.skipif(host.architecture() != "x86_64", reason="names x86 features")


def test_thread_settings_take_precedence_in_order(monkeypatch):
    assert resolve_threads(None) == default_threads()
    assert resolve_threads(None, 7) == 7
    monkeypatch.setenv("TENSMITH_THREADS", " 5 ")
    assert resolve_threads(None, 7) == 5
    assert resolve_threads(np.int64(3), 7) == 3


@pytest.mark.parametrize("value", [0, -1, 513, 2.0, "2", True, np.ones(2)])
def test_bad_thread_count(value):
    with pytest.raises(TensmithError, match="threads must be a whole number from 1 to 512"):
        resolve_threads(value)


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5", "513", "9" * 5000])
def test_bad_thread_variable(monkeypatch, text):
    monkeypatch.setenv("TENSMITH_THREADS", text)
    with pytest.raises(TensmithError, match="TENSMITH_THREADS must be a whole number"):
        resolve_threads(None)


def test_default_follows_affinity():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert default_threads() == 1
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.parametrize(("quotas", "expected"), [([], 16), ([32, 3], 3), ([0], 1)])
def test_default_follows_the_tightest_quota(monkeypatch, quotas, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)))
    monkeypatch.setattr(threads, "cpu_quotas", lambda process: quotas)
    assert default_threads() == expected


@pytest.fixture(scope="module")
def quotas_of(tmp_path_factory):
    """Those that Python finds. The C interface must find the least of them."""
    library = tmp_path_factory.mktemp("quota") / "quota.so"
    text = handwritten("quota.c") + "int least(char *process) { return cpu_quota(process); }"
    command = ["cc", "-Wall", "-Werror", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=text, text=True, check=True)

    def find(folder, *layout):
        if layout:
            lay_out(folder, *layout)
        quotas = list(cpu_quotas(folder))
        assert ctypes.CDLL(library).least(bytes(folder)) == min(quotas, default=1 << 30)
        return quotas

    return find


def lay_out(folder, membership, root, kind, files):
    mount = folder / "control groups"
    escaped = str(mount).replace(" ", r"\040")
    files = {mount / name: text for name, text in files.items()}
    files[folder / "cgroup"] = f"4:memory:/other\n3:cpuset:/other\n{membership}\n"
    files[folder / "mountinfo"] = f"37 36 0:33 {root} {escaped} rw shared:9 - {kind}\n"
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_nested_quotas_of_version_2(quotas_of, tmp_path):
    files = {
        "a/b/c/cpu.max": "800000 100000\n",
        "a/b/cpu.max": "max 100000\n",
        "a/cpu.max": "250000 100000\n",
        "other/cpu.max": "100000 100000\n",
    }
    assert quotas_of(tmp_path, "0::/a/b/c", "/", "cgroup2 cgroup2 rw", files) == [8, 2]


def test_quota_of_version_1_in_a_container(quotas_of, tmp_path):
    files = {
        "job/cpu.cfs_quota_us": "-1\n",
        "job/cpu.cfs_period_us": "100000\n",
        "cpu.cfs_quota_us": "150000\n",
        "cpu.cfs_period_us": "50000\n",
    }
    kind = "cgroup cgroup rw,cpu,cpuacct"
    assert quotas_of(tmp_path, "1:cpu,cpuacct:/box/job", "/box", kind, files) == [3]


def test_random_hierarchies_of_quotas(quotas_of, tmp_path):
    choose, found = random.Random(0).choice, set()
    groups = ["", "a", "a/b", "ab", "a/b/c d"]
    for number in range(100):
        limits = {x: choose(["max", "-1", "", "50000", "200000", "750000"]) for x in groups}
        files = {Path(x, "cpu.max"): f"{limit} 100000\n" for x, limit in limits.items()}
        layout = f"0::/{choose(groups)}", f"/{choose(groups[:4])}", "cgroup2 none rw", files
        found.add(min(quotas_of(tmp_path / str(number), *layout), default=None))
    assert found == {None, 0, 2, 7}


def test_windows_is_refused_by_name():
    script = """
        import sys
        sys.platform = "win32"
        try:
            import tensmith
        except ImportError as error:
            print(error)
    """
    assert "does not support Windows. It is for Linux" in run_python(script)


def test_missing_or_garbled_quotas_are_no_limit(quotas_of, tmp_path):
    assert quotas_of(tmp_path) == []
    assert quotas_of(tmp_path, "0::/", "/", "cgroup2 none rw", {"cpu.max": "5 0"}) == []


@only_x86
def test_features_agree_with_the_c_compiler(tmp_path):
    names = ["sse2", "avx", "avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"]
    tests = "".join(f'if (__builtin_cpu_supports("{name}")) puts("{name}");' for name in names)
    (tmp_path / "ask.c").write_text(f"#include <stdio.h>\nint main(void) {{ {tests} }}")
    subprocess.run(["cc", "ask.c", "-o", "ask"], cwd=tmp_path, check=True)
    supported = subprocess.check_output([tmp_path / "ask"], text=True).split()
    assert host.features() & set(names) == set(supported)


@only_x86
@pytest.mark.needs("qemu-x86_64")
def test_features_are_those_of_an_emulated_cpu():
    script = "from tensmith.runtime import host; print(*host.features())"
    features = run_python(script, launcher=["qemu-x86_64", "-cpu", "Nehalem"]).split()
    assert "sse4_2" in features
    assert not {"avx", "avx2", "fma", "avx512f"} & set(features)


@pytest.mark.parametrize("count", [0, 1, 63, 4097, (1 << 20) - 1, 1 << 20, (4 << 20) + 1])
def test_aligned_bytes(count):
    block = aligned_bytes(count)
    assert (block.shape, block.dtype, block.ctypes.data % 64) == ((count,), np.uint8, 0)
    assert block.flags.writeable
    assert not block.any()


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="none here")
def test_large_memory_is_private_and_asks_for_huge_pages():
    block = aligned_bytes(4 << 20)
    inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        label, *words = line.split()
        if not label.endswith(":"):
            low, high = (int(bound, 16) for bound in label.split("-"))
            inside = low <= block.ctypes.data < high
        elif inside and label == "VmFlags:":
            flags = words
    assert "hg" in flags
    assert "sh" not in flags


def test_too_much_memory():
    with pytest.raises(MemoryError):
        aligned_bytes(1 << 60)


def test_address_of_is_numpys():
    base = np.arange(24.0)
    for array in (base, base[3:], base[::-2], np.array(1), np.empty(0), np.frombuffer(bytes(8))):
        assert address_of(array) == array.ctypes.data
