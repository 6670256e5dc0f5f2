"""From the options `target` and `delegate` to what is built for."""

from tensmith.errors import TensmithError
from tensmith.targets.cpu.target import ARCHITECTURES, MICROCONTROLLERS, Target, target_named
from tensmith.targets.npu.devices import NPUS, Npu

CPUS = ("native", *ARCHITECTURES, *MICROCONTROLLERS)


def choose_target(name: object, delegate: bool) -> tuple[Target, Npu | None]:
    """A model for an NPU runs on this machine too."""
    if not isinstance(name, str) or name not in (*CPUS, *NPUS):
        names = ", ".join(dict.fromkeys((*CPUS, *NPUS)))
        raise TensmithError(f"target must be one of {names}, got {name!r}")
    if delegate and name not in NPUS:
        raise TensmithError(f"delegating needs a target with an NPU, not {name}: {', '.join(NPUS)}")
    if not delegate and name not in CPUS:
        raise TensmithError(
            f"{name} is an NPU: add --delegate (in Python, delegate=True), or build for the CPU "
            "beside it, such as cortex-m55"
        )
    return (target_named("native"), NPUS[name]) if delegate else (target_named(name), None)


def check_for_npu(precision: str, has_data: bool, falls_back: bool = False) -> None:
    if precision != "int8":
        raise TensmithError(
            f"an NPU computes in int8, not in {precision}: set the precision to int8"
        )
    if not has_data:
        raise TensmithError("an NPU needs a fixed scale for each tensor: pass calibration data")
    if falls_back:
        raise TensmithError("a board has no PyTorch to fall back on: leave out fallback")
