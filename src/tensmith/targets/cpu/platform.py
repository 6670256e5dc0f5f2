"""What a user can build for: a system, and the instruction sets to choose among at run time."""

from dataclasses import dataclass, field

from tensmith.runtime import host
from tensmith.runtime.threads import resolve_threads
from tensmith.targets.budget import Budget
from tensmith.targets.cpu.isa import ARM_DSP, Isa, allowed_isas, native_isa

_USUAL_THREADS = 4  # The cores of the machine that builds say nothing of another.


@dataclass(frozen=True)
class Microcontroller:
    cpu: str  # as zig names it
    memory: Budget = field(default_factory=Budget)


MICROCONTROLLERS = {
    "cortex-m33": Microcontroller("cortex_m33+dsp+fp_armv8d16sp"),
    "cortex-m55": Microcontroller("cortex_m55+dsp+fp_armv8d16"),
    # Its flash is a chip of its own. This is the one on NXP's evaluation board.
    "imxrt700": Microcontroller(
        "cortex_m33+dsp+fp_armv8d16sp", Budget(ram=7680 << 10, flash=64 << 20)
    ),
}
ARCHITECTURES = ("x86_64", "aarch64")


@dataclass(frozen=True)
class Platform:
    name: str
    system: str
    architecture: str
    isas: tuple[Isa, ...]  # the best first
    part: Microcontroller | None = None

    @staticmethod
    def here(isa: Isa) -> "Platform":
        return Platform("native", host.system(), host.architecture(), (isa,))

    @property
    def is_here(self) -> bool:
        return (self.system, self.architecture) == (host.system(), host.architecture())

    @property
    def runs_here(self) -> bool:
        """Whether this machine can build and run its C."""
        return self.is_here or self.part is not None

    def threads(self, requested: int | None) -> int:
        """The number to tune for."""
        if self.name == "native":
            return resolve_threads(requested)
        return 1 if self.part else requested or _USUAL_THREADS

    def stand_in(self) -> "Platform":
        """This machine, without any instruction that rounds where the target does not."""
        rounds = "dot_bf16" in self.isas[0].dots
        fitting = (isa for isa in allowed_isas() if rounds or "dot_bf16" not in isa.dots)
        return Platform.here(next(isa for isa in fitting if isa.runs_here()))


def platform_named(name: str) -> Platform:
    if name in MICROCONTROLLERS:
        return Platform(name, "freestanding", "thumb", (ARM_DSP,), MICROCONTROLLERS[name])
    if name in ARCHITECTURES:
        isas = [isa for isa in allowed_isas() if isa.architecture in (name, None)]
        baseline = next(n for n, isa in enumerate(isas) if not isa.features)
        return Platform(name, "linux", name, tuple(isas[: baseline + 1]))
    return Platform.here(native_isa())
