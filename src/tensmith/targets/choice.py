"""From the options `target` and `delegate` to a `Target`."""

from tensmith.errors import TensmithError
from tensmith.targets.cpu.pipeline import CpuTarget
from tensmith.targets.cpu.platform import ARCHITECTURES, MICROCONTROLLERS, platform_named
from tensmith.targets.gpu.pipeline import GPU, GpuTarget
from tensmith.targets.npu.devices import NPUS
from tensmith.targets.npu.pipeline import NpuTarget
from tensmith.targets.target import Target

CPUS = ("native", *ARCHITECTURES, *MICROCONTROLLERS)


def choose_target(
    name: object, threads: int | None = None, delegate: bool = False, whole: bool = False
) -> Target:
    """`whole` asks that an NPU take all of the model."""
    if not isinstance(name, str) or name not in (*CPUS, GPU, *NPUS):
        names = ", ".join(dict.fromkeys((*CPUS, GPU, *NPUS)))
        raise TensmithError(f"target must be one of {names}, got {name!r}")
    if delegate:
        if name not in NPUS:
            raise TensmithError(
                f"delegating needs a target with an NPU, not {name}: {', '.join(NPUS)}"
            )
        return NpuTarget(NPUS[name], CpuTarget(platform_named("native"), threads), whole)
    if name not in (*CPUS, GPU):
        raise TensmithError(
            f"{name} is an NPU: add --delegate (in Python, delegate=True), or build for the CPU "
            "beside it, such as cortex-m55"
        )
    if whole:
        raise TensmithError("require_full_delegation needs delegate=True")
    return GpuTarget() if name == GPU else CpuTarget(platform_named(name), threads)
