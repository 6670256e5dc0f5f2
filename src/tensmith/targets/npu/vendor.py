"""The interface to a vendor's compiler, and helpers to run one."""

import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tensmith.errors import TensmithError
from tensmith.targets.cpu.processes import run_together, scratch_folder

_SHOWN_LINES = 4


@dataclass(frozen=True)
class Settings:
    """A vendor's settings, which must match the firmware's. None takes the default."""

    vela_config: str | os.PathLike[str] | None = None
    system_config: str | None = None
    memory_mode: str | None = None
    fetch_constants_to_sram: bool = False  # Neutron's weight prefetch

    @property
    def has_vela_options(self) -> bool:
        return (self.vela_config, self.system_config, self.memory_mode) != (None, None, None)


@dataclass(frozen=True)
class Payload:
    data: bytes
    scratch: int  # the bytes that the back end takes from the runtime's temporary allocator
    fast_scratch: int = 0  # those that the firmware sets aside for it
    estimates: Mapping[str, float] = field(default_factory=dict)  # which add up over regions
    specs: Mapping[str, str] = field(default_factory=dict)  # recorded beside the vendor's own


class Vendor(Protocol):
    backend: str  # ExecuTorch's id for it
    specs: Mapping[str, str]
    reads_ram: bool  # whether the NPU needs its payloads, weights and all, in SRAM

    def compile(self, network: bytes, scratch: int) -> Payload:
        """Compiles a TFLite file. It may give up speed to stay within `scratch` bytes."""

    def describe(self, payloads: Sequence[Payload]) -> list[str]:
        """Lines for the report."""


def total_estimates(payloads: Sequence[Payload]) -> dict[str, float]:
    totals = Counter[str]()
    for payload in payloads:
        totals.update(payload.estimates)
    return dict(totals)


@contextmanager
def workspace(network: bytes) -> Iterator[Path]:
    """The network as a file in a new folder."""
    try:
        with scratch_folder() as folder:
            (path := Path(folder, "region.tflite")).write_bytes(network)
            yield path
    except OSError as error:
        raise TensmithError(f"cannot work in a temporary folder (see TMPDIR): {error}") from None


def run_python(tool: str, arguments: Sequence[str | Path], folder: Path) -> str:
    """Runs a tool in a child process, which may crash, and returns what it printed."""
    command = [sys.executable, "-P", *map(str, arguments)]
    try:
        (output,) = run_together([command], os.environ | {"TMPDIR": str(folder)}, folder)
    except subprocess.CalledProcessError as failure:
        status = failure.returncode
        how = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
        raise TensmithError(f"{tool} {how}{last_lines(failure.output)}") from None
    return output


def last_lines(output: str) -> str:
    """The last lines of a tool's output. Of a Python traceback, only the exception."""
    output = re.sub(r"(?m)^Traceback .*\n(?: .*\n)*", "", output)
    lines = [line.strip()[:300] for line in output.splitlines() if line.strip()]
    return "".join(f"\n  {line}" for line in lines[-_SHOWN_LINES:])
