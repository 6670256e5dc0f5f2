"""The NPUs. A new one is an entry here, with a table of rules and an adapter for its compiler."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tensmith.targets.budget import Budget
from tensmith.targets.cpu.platform import MICROCONTROLLERS
from tensmith.targets.npu import rules
from tensmith.targets.npu.ethos import Vela
from tensmith.targets.npu.neutron import Converter
from tensmith.targets.npu.vendor import Settings, Vendor


@dataclass(frozen=True)
class Npu:
    name: str
    rules: rules.Rules
    vendor: Callable[[str, Settings], Vendor]  # given the name; it raises if it cannot work
    memory: Budget = field(default_factory=Budget)
    scales_linear_by_channel: bool = True
    reads_flash: bool = True  # under some of its vendor's settings, at least


_ETHOS = {
    "u55": (rules.ETHOS_U55, (32, 64, 128, 256)),
    "u65": (rules.ETHOS_U55, (256, 512)),
    "u85": (rules.ETHOS_U85, (128, 256, 512, 1024, 2048)),
}
NPUS = {
    npu.name: npu
    for npu in (
        *(
            Npu(f"ethos-{family}-{macs}", table, Vela)
            for family, (table, sizes) in _ETHOS.items()
            for macs in sizes
        ),
        Npu(
            "imxrt700",
            rules.NEUTRON,
            Converter,
            MICROCONTROLLERS["imxrt700"].memory,
            scales_linear_by_channel=False,
            reads_flash=False,
        ),
    )
}
