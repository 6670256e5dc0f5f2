"""`driver.active`, which a program written for Triton asks about its device.

It is Triton's own driver where PyTorch has a GPU, and else describes the CPU in the same terms.
"""

import os
import sys
from typing import Any, NamedTuple

from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.runtime.threads import resolve_threads

_UNLIMITED = 2**31 - 1


class Target(NamedTuple):
    backend: str
    arch: str
    warp_size: int


class CpuDriver:
    @property
    def utils(self) -> "CpuDriver":
        return self

    def get_active_torch_device(self) -> Any:
        if "torch" not in sys.modules:
            raise TensmithError("get_active_torch_device gives a torch.device: import torch first")
        return sys.modules["torch"].device("cpu")

    def get_current_device(self) -> int:
        return 0

    def get_current_target(self) -> Target:
        return Target("cpu", os.uname().machine, 1)

    def get_device_properties(self, device: int | None = None) -> dict[str, int]:
        """Programs take turns on a thread, so neither registers nor scratch limit their number."""
        return {
            "multiprocessor_count": resolve_threads(None),
            "warpSize": 1,
            "max_num_regs": _UNLIMITED,
            "max_shared_mem": _UNLIMITED,
        }


def __getattr__(name: str) -> Any:
    if name != "active":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_available()):
        return CpuDriver()
    require("triton", "gpu", "a kernel for a GPU")
    import triton

    return triton.runtime.driver.active
