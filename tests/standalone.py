"""Runs generated code as a program of its own: on another CPU, or under sanitizers."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle import FLOATS, optimised

from tensmith.core.symbolic import bounds
from tensmith.library.lowering import lower
from tensmith.runtime import host
from tensmith.schedule.steps import schedule
from tensmith.targets.cpu.emit import emit
from tensmith.targets.cpu.storage import allocate

FLAGS = ("-O2", "-w", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno")

ZIG = (sys.executable, "-m", "ziglang", "cc")
SANITIZING = ("cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
# Older sanitizers clash with newer kernels' random addresses.
UNRANDOMISED = ("env", "ASAN_OPTIONS=detect_leaks=0", "setarch", "-R")

_IS_ARM = host.architecture() == "aarch64"
_ROOT = "/usr/aarch64-linux-gnu"  # For musl, zig would first spend a minute building it.
_EMULATOR = () if _IS_ARM else ("qemu-aarch64", "-L", _ROOT)
FOR_ARM = (*ZIG, "-target", "aarch64-linux-gnu.2.17"), _EMULATOR
needs_arm = pytest.mark.needs(*() if _IS_ARM else (_EMULATOR[0], f"{_ROOT}/lib/libc.so.6"))

_MAIN = """
#include <stdio.h>
#include <stdlib.h>
static const long sizes[] = {%(sizes)s};
static void serial(tsm_context *context, tsm_kernel *kernel, void *const *buffers, tsm_int count) {
  for (tsm_int task = 0; task < count; task++) kernel(context, buffers, task, 0, task %% 3 != 0);
}
int main(void) {
  static void *tensors[sizeof sizes / sizeof *sizes];
  for (int n = 0; n < sizeof sizes / sizeof *sizes; n++) tensors[n] = malloc(sizes[n]);
  for (int n = 0; n < %(read)d; n++) fread(tensors[n], 1, sizes[n], stdin);
  static tsm_context context = {TSM_ABI_VERSION, 1, tensors, .parallel_for = serial};
  context.scratch = aligned_alloc(64, %(scratch)d);
  if (tensmith_run(&context)) return 1;
  for (int n = %(read)d; n < %(read)d + %(written)d; n++) fwrite(tensors[n], 1, sizes[n], stdout);
  return 0;
}
"""


def run_standalone(graph, isa, arrays, folder, compiler, runner=(), recipe=FLOATS):
    """Every tensor, constants and intermediates too, gets an allocation of exactly its size."""
    machine = isa.machine(2)
    program = lower(schedule(optimised(graph, isa, recipe), machine), machine)
    storage = allocate(program)
    given = dict(zip(program.inputs, arrays, strict=True))
    given |= {buffer: data.read() for buffer, data in program.constants.items()}
    buffers = (*given, *program.outputs, *storage.arena.offsets)
    separate = dataclasses.replace(program, inputs=buffers, outputs=())
    source = emit(separate, storage, isa, [()] * len(program.steps), ()).source.text
    source += _MAIN % {
        "sizes": ", ".join(str(buffer.bytes) for buffer in buffers),
        "read": len(given),
        "written": len(program.outputs),
        "scratch": max([64, *(bounds(size)[1] for size in storage.scratch_bytes)]),
    }
    path = Path(folder, isa.name)
    path.with_suffix(".c").write_text(source)
    subprocess.run([*compiler, *FLAGS, *isa.flags, path.with_suffix(".c"), "-o", path], check=True)
    data = b"".join(array.tobytes() for array in given.values())
    output = subprocess.run([*runner, path], input=data, stdout=subprocess.PIPE, check=True).stdout
    ends = np.cumsum([buffer.bytes for buffer in program.outputs])
    parts = np.split(np.frombuffer(output, np.uint8), ends[:-1])
    return [p.view(y.dtype).reshape(y.shape) for p, y in zip(parts, graph.outputs, strict=True)]
