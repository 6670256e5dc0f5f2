"""What a user asks of a build. It travels through the compiler as this one value."""

from dataclasses import dataclass
from pathlib import Path

from tensmith.targets.cpu.isa import Isa


@dataclass(frozen=True)
class Options:
    isa: Isa
    threads: int | None  # None leaves it to the machine that runs the model
    fallback: bool = False
    dump: Path | None = None
