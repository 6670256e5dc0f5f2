"""Instruction sets, as data. To add one, give it an entry here.

An entry needs no instructions (`instructions.py`) to be correct: whatever it leaves out is written
in portable C (`spelling.py`, which also says what each of their names means).
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tensmith.core.dtypes import INT8, UINT8, DType
from tensmith.core.machine import EXTRAS, Machine
from tensmith.errors import TensmithError
from tensmith.kernel import ir
from tensmith.runtime import host
from tensmith.targets.cpu import instructions


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str | None  # None for any
    lanes: int
    registers: int
    cache_bytes: int  # of the cores that have it: the least that is common
    features: tuple[str, ...] = ()  # as `host.features` names them
    flags: tuple[str, ...] = ()
    instructions: Mapping[str, str] = field(default_factory=dict, repr=False)
    guard: str = ""  # For the preprocessor. Where it fails, portable C replaces the instructions.

    activations: DType = UINT8  # like the next, as `Machine` has them
    dots: frozenset[str] = frozenset()
    base: "Isa | None" = field(default=None, repr=False)  # what it extends

    def extended(self, name: str, features: str, dots: Mapping[str, str]) -> "Isa":
        """With instructions for products of words."""
        return replace(
            self,
            name=name,
            features=(*self.features, *features.split()),
            instructions={**self.instructions, **dots},
            dots=self.dots | {helper.rpartition("_")[0] for helper in dots},
            base=self,
        )

    def least_for(self, program: ir.Procedure) -> "Isa":
        """Without extensions that the program makes no use of, so that more CPUs run it."""
        if self.base is None:
            return self
        added = self.dots - self.base.dots
        statements = (x for kernel in program.kernels for x in ir.walk(kernel.body))
        is_used = any(isinstance(x, ir.Compute) and x.function in added for x in statements)
        return self if is_used else self.base.least_for(program)

    def runs_here(self) -> bool:
        fits = self.architecture in (None, host.architecture())
        return fits and host.features().issuperset(self.features)

    def machine(self, threads: int) -> Machine:
        extras = frozenset(name.rpartition("_")[0] for name in self.instructions) & set(EXTRAS)
        sizes = self.lanes, self.registers, self.cache_bytes
        return Machine(*sizes, threads, self.dots, self.activations, extras)


AVX512 = Isa(
    "avx512",
    "x86_64",
    lanes=16,
    registers=32,
    cache_bytes=1 << 20,
    features=("avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    flags=("-mavx2", "-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
    instructions=instructions.AVX512,
)
AVX512_VNNI = AVX512.extended("avx512_vnni", "avx512_vnni", instructions.AVX512_VNNI)
AVX512_BF16 = AVX512_VNNI.extended("avx512_bf16", "avx512_bf16", instructions.AVX512_BF16)

AVX2 = Isa(
    "avx2",
    "x86_64",
    lanes=8,
    registers=16,
    cache_bytes=512 << 10,
    features=("avx2", "fma"),
    flags=("-mavx2", "-mfma"),
    instructions=instructions.AVX2,
)
AVX2_VNNI = AVX2.extended("avx2_vnni", "avx_vnni", instructions.AVX2_VNNI)

NEON = Isa(
    "neon",
    "aarch64",
    lanes=4,
    registers=32,
    cache_bytes=512 << 10,
    instructions=instructions.NEON,
    activations=INT8,
)
NEON_DOT = NEON.extended("neon_dot", "asimddp", instructions.NEON_DOT)
NEON_MMLA = NEON_DOT.extended("neon_mmla", "i8mm bf16", instructions.NEON_MMLA)  # as in Armv8.6

# One register is kept free, for the product that a separate addition then takes.
GENERIC = Isa(
    "generic",
    None,
    lanes=4,
    registers=15,
    cache_bytes=256 << 10,
    instructions=instructions.SSE2,
    guard="defined(__x86_64__)",
)

# A vector is one of the core's own registers, some of which hold addresses. Its guard lets the
# host run the very same source. There is no cache: the figure limits the rings of a chain.
ARM_DSP = Isa(
    "arm_dsp",
    None,
    lanes=1,
    registers=10,
    cache_bytes=512 << 10,
    instructions=instructions.ARM_DSP,
    guard="defined(__arm__) && defined(__ARM_FEATURE_DSP)",
    activations=INT8,
    dots=frozenset({"dot_s8"}),
)

# The best first.
ISAS = (AVX512_BF16, AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, NEON_MMLA, NEON_DOT, NEON, GENERIC)


def allowed_isas() -> tuple[Isa, ...]:
    """Those that are no better than TENSMITH_ISA names."""
    names = [isa.name for isa in ISAS]
    cap = os.environ.get("TENSMITH_ISA", "").strip().lower() or names[0]
    if cap not in names:
        raise TensmithError(f"TENSMITH_ISA must be one of {', '.join(names)}, but is {cap!r}")
    return ISAS[names.index(cap) :]


def native_isa() -> Isa:
    return next(isa for isa in allowed_isas() if isa.runs_here())
