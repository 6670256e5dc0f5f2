"""Builds C programs for either architecture of Linux, and runs them on emulated CPUs."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from standalone import ZIG
from torch import nn

import tensmith
from tensmith.runtime import host

STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")

# For each of QEMU's CPUs: its architecture, and the features that tell our variants apart.
CPUS = {
    "max": ("aarch64", {"asimddp", "i8mm", "bf16"}),
    "neoverse-n1": ("aarch64", {"asimddp"}),
    "cortex-a53": ("aarch64", set()),
    "Haswell": ("x86_64", {"avx2", "fma"}),
    "Nehalem": ("x86_64", set()),
}


LEDGER = Path(__file__).with_name("ledger.h")


class Ledger(nn.Module):
    """Three entries over one state. The first two write a row in place, and then may fail."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Buffer(torch.arange(5.0) * 10)
        self.rows, self.position = nn.Buffer(torch.zeros(32, 4)), nn.Buffer(torch.tensor([1]))

    def append(self, x, last):
        self.rows[self.position] = x
        self.position += 1
        return self.rows[last]

    def bump(self, gain):
        self.rows[1] += 1
        return self.rows[1] + self.gains[gain]

    def above(self, limit):
        return self.rows[self.rows > limit]


def compile_ledger(target):
    index = torch.tensor([0])
    entries = {"append": (torch.ones(1, 4), index), "bump": (index,), "above": (torch.ones(()),)}
    return tensmith.compile(Ledger(), entries=entries, target=target)


def _root(architecture):
    return f"/usr/{architecture}-linux-gnu"


def needs_emulator(architecture):
    libc = [] if architecture == host.architecture() else [f"{_root(architecture)}/lib/libc.so.6"]
    return pytest.mark.needs(f"qemu-{architecture}", *libc)


EACH_CPU = [pytest.param(cpu, marks=needs_emulator(CPUS[cpu][0])) for cpu in CPUS]


def emulator(cpu):
    architecture = CPUS[cpu][0]
    root = [] if architecture == host.architecture() else ["-L", _root(architecture)]
    return f"qemu-{architecture}", *root, "-cpu", cpu


def compiler_of(architecture):
    return *ZIG, "-target", f"{architecture}-linux-gnu.2.17", "-mcpu=baseline", "-O2", "-g0"


def run_c(folder, text, *inputs, compiler=("cc", *STRICT), runner=()):
    """Builds `text` with other files of the folder, and gives what the program prints."""
    (folder / "main.c").write_text(text)
    command = [
        *compiler,
        folder / "main.c",
        *inputs,
        "-pthread",
        "-Wl,-rpath,$ORIGIN",
        "-o",
        "main",
    ]
    subprocess.run(command, cwd=folder, check=True)
    done = subprocess.run([*runner, folder / "main"], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def run_vector(path, dtype=np.float32, **how):
    """What a model of one output makes of its test vector's inputs, and the vector's output."""
    name, vector = path.stem, path.with_name(f"{path.stem}_test.h")
    inputs = ", ".join(re.findall(rf"{name}_test_in_\w+", vector.read_text()))
    text = f"""
        #include <stdio.h>
        #include "{name}.h"
        #include "{vector.name}"
        static __typeof__(*{name}_test_out_output + 0.0) room[sizeof {name}_test_out_output];
        int main(void) {{
          if ({name}_run({inputs}, (void *)room, 0)) return 1;
          fwrite(room, sizeof {name}_test_out_output, 1, stdout);
          return !fwrite({name}_test_out_output, sizeof {name}_test_out_output, 1, stdout);
        }}
    """
    return np.frombuffer(run_c(path.parent, text, path, **how), dtype).reshape(2, -1)


def dynamic_section(library):
    """The libraries that it needs, the symbols that it defines, and those that it imports."""
    text = subprocess.check_output(["readelf", "-W", "-d", "--dyn-syms", Path(library)], text=True)
    symbols = re.findall(r"(?m)(GLOBAL|WEAK) +\w+ +(\w+) +(\S+)", text)
    return (
        set(re.findall(r"\(NEEDED\).*\[(.*)\]", text)),
        {name for _, section, name in symbols if section != "UND"},
        {name for binding, section, name in symbols if (binding, section) == ("GLOBAL", "UND")},
    )


def assert_portable(library):
    """It needs only libc and threads, as glibc 2.17 has them."""
    needed, _, imported = dynamic_section(library)
    assert needed <= {"libc.so.6", "libpthread.so.0"}
    assert ("libpthread.so.0" in needed) == any(x.startswith("pthread_create") for x in imported)
    for symbol in imported:
        version = symbol.partition("@GLIBC_")[2]
        assert version and tuple(map(int, version.split("."))) <= (2, 17), symbol
