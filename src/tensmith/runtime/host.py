"""What the machine that runs this process can execute."""

import functools
import importlib
import platform
from pathlib import Path

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}

# Linux's names for the features that NumPy probes. The others differ only in case.
_SPELLINGS = {
    "SSE3": "pni",
    "SSE41": "sse4_1",
    "SSE42": "sse4_2",
    "FMA3": "fma",
    "AVX512VNNI": "avx512_vnni",
    "AVX512BF16": "avx512_bf16",
    "AVX512FP16": "avx512_fp16",
}
_SAME_SPELLING = (
    *("SSE", "SSE2", "SSSE3", "POPCNT", "AVX", "F16C", "AVX2"),
    *("AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VBMI"),
    *("ASIMD", "FPHP", "ASIMDHP", "ASIMDDP", "ASIMDFHM", "SVE"),
)


def architecture() -> str:
    """`x86_64`, `aarch64`, or else the machine's own name for it."""
    machine = platform.machine().lower()
    return _ARCHITECTURES.get(machine, machine)


def system() -> str:
    """The operating system, such as `linux` or `darwin`."""
    return platform.system().lower()


@functools.cache
def features() -> frozenset[str]:
    """The instructions that both the CPU and the operating system support, as Linux names them."""
    # /proc/cpuinfo names the most features, but may be missing, and under an emulator describes
    # the real CPU. So what NumPy learnt from the CPU itself overrules it.
    probed = _probed()
    return frozenset(name for name in _listed() | probed.keys() if probed.get(name, True))


def _listed() -> set[str]:
    return set(_described("flags", "Features").split())


def _probed() -> dict[str, bool]:
    try:  # NumPy prints this table in `show_runtime`, but gives it no public name.
        table = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    except (ImportError, AttributeError):
        return {}
    spellings = {name: name.lower() for name in _SAME_SPELLING} | _SPELLINGS
    return {ours: table[theirs] for theirs, ours in spellings.items() if theirs in table}


def processor() -> str:
    """The CPU's name for people."""
    return _described("model name") or platform.processor() or architecture()


def _described(*labels: str) -> str:
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as lines:
            for line in lines:
                label, _, value = line.partition(":")
                if label.strip() in labels:
                    return value.strip()
    except OSError:
        pass
    return ""
