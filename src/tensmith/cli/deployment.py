"""The options that say where a compiled model is to run, and in what form."""

import argparse
import re
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from tensmith.errors import TensmithError
from tensmith.runtime.files import check_writable

if TYPE_CHECKING:
    from tensmith.targets.npu.devices import Npu
    from tensmith.targets.target import Export

_SETTINGS = ("vela_config", "system_config", "memory_mode", "fetch_constants_to_sram")
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def add_deployment(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("other machines, and C programs").add_argument
    add("--target", default="native", help="by default this CPU; `tensmith targets` lists them")
    add("--io", choices=["int8"], help="use quantised inputs and outputs, not floats")
    for name in ("ram", "flash"):
        add(
            f"--{name}", type=_bytes, metavar="SIZE", help=f"a microcontroller's {name}, as in 512K"
        )
    add("--test-vector", action="store_true", help="write an input and its output as C arrays too")

    add = command.add_argument_group("NPUs").add_argument
    add("--delegate", action="store_true", help="use the target's NPU, through ExecuTorch")
    add("--require-full-delegation", action="store_true", help="fail if anything stays on the CPU")
    add("--deferred", action="store_true", help="leave the vendor's compiler for another machine")
    add("--vela-config", type=Path, metavar="FILE.ini", help="by default, Vela's own Arm/vela.ini")
    add("--system-config", metavar="NAME", help="a section of that file, to match the firmware")
    add("--memory-mode", metavar="NAME", help="another section of that file")
    add(
        "--fetch-constants-to-sram",
        action="store_true",
        help="leave Neutron's weights in flash, and prefetch them piece by piece",
    )


def check_deployment(arguments: argparse.Namespace) -> None:
    from tensmith.targets.gpu.pipeline import GPU, HAS_NO_FILE

    if arguments.target == GPU:
        raise TensmithError(HAS_NO_FILE)
    is_tflite = arguments.output is not None and arguments.output.suffix.lower() == ".tflite"
    arguments.delegate |= is_tflite
    for name in ("require_full_delegation", "deferred", *_SETTINGS):
        if getattr(arguments, name) and not arguments.delegate:
            raise TensmithError(f"--{name.replace('_', '-')} needs --delegate")


def npu_request(arguments: argparse.Namespace, name: str) -> tuple["Npu", "Export"]:
    from tensmith.targets.choice import choose_target
    from tensmith.targets.npu.devices import NPUS
    from tensmith.targets.npu.vendor import Settings
    from tensmith.targets.target import Export

    npu = NPUS[choose_target(arguments.target, delegate=True).name]
    output = arguments.output or f"{name}.pte"
    if arguments.test_vector:
        raise TensmithError("--test-vector is for C programs, not for an NPU")
    settings = Settings(*(getattr(arguments, option) for option in _SETTINGS))
    return npu, Export(output, arguments.ram, arguments.flash, None, arguments.deferred, settings)


def choose_outputs(arguments: argparse.Namespace, name: str) -> list[Path]:
    """The output files for a CPU, the main one first. Checked before torch is imported."""
    from tensmith.targets.c.files import paths_for
    from tensmith.targets.choice import choose_target
    from tensmith.targets.cpu.platform import platform_named

    choose_target(arguments.target).check_tools()
    target = platform_named(arguments.target)
    output: Path = arguments.output or Path(name + (".c" if target.part else ".tsm"))
    if output.suffix.lower() == ".pte":
        raise TensmithError("a .pte file is for an NPU: give its --target, and --delegate")
    check_writable(output, *([".c"] if target.part else [".tsm", ".so", ".c"]))
    if not target.part and (arguments.ram or arguments.flash):
        raise TensmithError("--ram and --flash need a microcontroller, as in --target cortex-m33")
    if output.suffix.lower() != ".tsm":
        return paths_for(output, target, arguments.test_vector)
    if arguments.io or arguments.test_vector:
        raise TensmithError("--io and --test-vector are for C programs: write a .c or a .so file")
    return [output]


def _bytes(text: str) -> int:
    """Parses a size. As in data sheets, K is 1024 however it is spelled."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?) ?(?:([kmg])(?:i?b)?|b?)", text.strip().lower())
    if not match or (count := int(Decimal(match[1]) * _UNITS[match[2] or ""])) < 1:
        raise argparse.ArgumentTypeError(f"give a size such as 65536, 512K or 7.5M, not {text!r}")
    return count
