"""From the options `target` and `delegate` to what is built for."""

from tensmith.errors import TensmithError
from tensmith.targets.cpu.platform import ARCHITECTURES, MICROCONTROLLERS, Platform, platform_named
from tensmith.targets.npu.devices import NPUS, Npu

CPUS = ("native", *ARCHITECTURES, *MICROCONTROLLERS)
GPU = "cuda"  # PyTorch's builds for ROCm call their GPUs so too.
GPU_HAS_NO_FILE = (
    "a model for a GPU cannot be written to a file: it calls PyTorch and Triton as it runs, and a "
    "file must run without them. Compile it in the process that runs it, with tensmith.compile"
)


def choose_target(name: object, delegate: bool) -> tuple[Platform, Npu | None]:
    """A model for an NPU runs on this machine too."""
    if not isinstance(name, str) or name not in (*CPUS, GPU, *NPUS):
        names = ", ".join(dict.fromkeys((*CPUS, GPU, *NPUS)))
        raise TensmithError(f"target must be one of {names}, got {name!r}")
    if delegate and name not in NPUS:
        raise TensmithError(f"delegating needs a target with an NPU, not {name}: {', '.join(NPUS)}")
    if name == GPU:
        return platform_named("native"), None
    if not delegate and name not in CPUS:
        raise TensmithError(
            f"{name} is an NPU: add --delegate (in Python, delegate=True), or build for the CPU "
            "beside it, such as cortex-m55"
        )
    return (platform_named("native"), NPUS[name]) if delegate else (platform_named(name), None)


def check_for_gpu(precision: str, has_int8_ends: bool) -> None:
    if precision != "fp32" or has_int8_ends:
        asked = 'io="int8"' if precision == "fp32" else f"the precision {precision}"
        raise TensmithError(
            f"{asked} is not supported on a GPU, which computes in the model's own types. For 16 "
            "bits, convert the model and its arguments with .half() or .bfloat16()"
        )


def check_for_npu(precision: str, has_data: bool, falls_back: bool = False) -> None:
    if precision != "int8":
        raise TensmithError(
            f"an NPU computes in int8, not in {precision}: set the precision to int8"
        )
    if not has_data:
        raise TensmithError("an NPU needs a fixed scale for each tensor: pass calibration data")
    if falls_back:
        raise TensmithError("a board has no PyTorch to fall back on: leave out fallback")
