"""Runs a model that was exported with a test vector on QEMU's Cortex-M boards."""

import re
import subprocess
from pathlib import Path

from standalone import ZIG

FIRMWARE = Path(__file__).with_name("board.c")

# QEMU's name, the CPU, where its vectors are, and where it has 16 MiB or more.
BOARDS = {
    "cortex-m33": ("mps2-an505", "cortex_m33+dsp+fp_armv8d16sp", 0x10000000, 0x80000000),
    "cortex-m55": ("mps3-an547", "cortex_m55+dsp+fp_armv8d16+mve_fp", 0, 0x60000000),
}
BOARDS["imxrt700"] = BOARDS["cortex-m33"]

_SCRIPT = """
ENTRY(start)
MEMORY {{
  boot : ORIGIN = {vectors}, LENGTH = 1K
  flash : ORIGIN = {memory}, LENGTH = 8M
  ram : ORIGIN = {memory} + 8M, LENGTH = {ram}
}}
SECTIONS {{
  .vectors : {{ KEEP(*(.vectors)) }} > boot
  .text : {{ *(.text*) *(.rodata*) }} > flash
  .bss (NOLOAD) : {{ bss_start = .; *(.bss*) bss_end = .; }} > ram
  .data : {{ *(.data*) }} > ram
  ASSERT(SIZEOF(.data) == 0, "nothing here copies initial values from flash")
  stack_top = ORIGIN(ram) + LENGTH(ram);
  /DISCARD/ : {{ *(.ARM.exidx*) }}
}}
"""


def link(folder, target, ram="7680K", compiler=None):
    """With no C library, so that any use of a heap fails here."""
    _, cpu, vectors, memory = BOARDS[target]
    (folder / "board.ld").write_text(_SCRIPT.format(vectors=vectors, memory=memory, ram=ram))
    inputs = re.findall(
        r"MODEL_TEST_N_\w+|model_test_in_\w+", (folder / "model_test.h").read_text()
    )
    compiler = compiler or (*ZIG, "-target", "thumb-freestanding-eabihf", f"-mcpu={cpu}")
    # Paths are absolute, or zig's cache would take another folder's files for these.
    flags = ("-O2", "-g0", "-ffreestanding", f"-I{folder}", f"-DINPUTS={','.join(inputs)}")
    script = f"-Wl,-T,{folder}/board.ld,-e,start"
    command = [*compiler, *flags, script, FIRMWARE, folder / "model.c", "-o", "board.elf"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "board.elf"


def run(elf, target, *options):
    """The model's status, the bytes of its output that are wrong, and the stack that it took."""
    command = ["qemu-system-arm", "-M", BOARDS[target][0], "-nographic", "-nic", "none"]
    done = subprocess.run(
        [*command, "-semihosting", *options, "-kernel", elf],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=True,
    )
    return tuple(map(int, done.stderr.splitlines()[-1].split()))
