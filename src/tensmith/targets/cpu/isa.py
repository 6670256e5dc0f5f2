"""Instruction sets, as data. To add one, give it an entry here.

An entry needs no instructions to be correct: whatever it leaves out is written in portable C
(`spelling.py`, which also says what each of these names means).
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensmith.core.machine import Machine
from tensmith.errors import TensmithError
from tensmith.runtime import host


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

    def runs_here(self) -> bool:
        fits = self.architecture in (None, host.architecture())
        return fits and host.features().issuperset(self.features)

    def machine(self, threads: int) -> Machine:
        return Machine(self.lanes, self.registers, self.cache_bytes, threads)


def _assembly(name: str, parameters: str, text: str, register: str) -> str:
    """A function of one instruction, in which %0 is the result and %1 is the first parameter."""
    declared = ", ".join(f"f32v {parameter}" for parameter in parameters.split())
    inputs = ", ".join(f'"{register}"({parameter})' for parameter in parameters.split())
    return (
        f"INLINE f32v {name}({declared}) {{\n"
        f'  f32v result;\n  __asm__("{text}" : "={register}"(result) : {inputs});\n'
        "  return result;\n}"
    )


_SCALAR_FMA = {
    "fma_f32": "#define fma_f32 __builtin_fmaf",
    "fma_f64": "#define fma_f64 __builtin_fma",
}


def _x86(fma: str) -> dict[str, str]:
    return _SCALAR_FMA | {
        "fma_f32v": (
            "#if __has_builtin(__builtin_elementwise_fma)\n"
            "#define fma_f32v __builtin_elementwise_fma\n"
            f"#else\n#define fma_f32v(a, b, c) {fma}\n#endif"
        ),
        # With the operands in this order, a NaN in x is the result.
        "at_least_f32v": _assembly("at_least_f32v", "x bound", "vmaxps %1, %2, %0", "v"),
        "at_most_f32v": _assembly("at_most_f32v", "x bound", "vminps %1, %2, %0", "v"),
        "sqrt_f32v": _assembly("sqrt_f32v", "x", "vsqrtps %1, %0", "v"),
    }


AVX512 = Isa(
    "avx512",
    "x86_64",
    lanes=16,
    registers=32,
    cache_bytes=1 << 20,
    features=("avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    flags=("-mavx2", "-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
    instructions=_x86("__builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4)")
    | {
        "load_first_f32v": (
            "#define load_first_f32v(p, n) "
            "__builtin_ia32_loadups512_mask(p, (f32v){0}, (1 << (n)) - 1)"
        ),
        "store_first_f32v": (
            "#define store_first_f32v(p, n, x) "
            "__builtin_ia32_storeups512_mask(p, x, (1 << (n)) - 1)"
        ),
    },
)

AVX2 = Isa(
    "avx2",
    "x86_64",
    lanes=8,
    registers=16,
    cache_bytes=512 << 10,
    features=("avx2", "fma"),
    flags=("-mavx2", "-mfma"),
    instructions=_x86("__builtin_ia32_vfmaddps256(a, b, c)")
    | {
        "load_first_f32v": (
            "#define load_first_f32v(p, n) "
            "__builtin_ia32_maskloadps256((const f32v *)(p), LANES < (i32)(n))"
        ),
        "store_first_f32v": (
            "#define store_first_f32v(p, n, x) "
            "__builtin_ia32_maskstoreps256((f32v *)(p), LANES < (i32)(n), x)"
        ),
    },
)

NEON = Isa(
    "neon",
    "aarch64",
    lanes=4,
    registers=32,
    cache_bytes=512 << 10,
    instructions=_SCALAR_FMA
    | {
        "fma_f32v": (
            "INLINE f32v fma_f32v(f32v a, f32v b, f32v c) {\n"
            '  __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));\n'
            "  return c;\n}"
        ),
        "at_least_f32v": _assembly("at_least_f32v", "x bound", "fmax %0.4s, %1.4s, %2.4s", "w"),
        "at_most_f32v": _assembly("at_most_f32v", "x bound", "fmin %0.4s, %1.4s, %2.4s", "w"),
        "sqrt_f32v": _assembly("sqrt_f32v", "x", "fsqrt %0.4s, %1.4s", "w"),
    },
)

# One register is kept free, for the product that a separate addition then takes.
GENERIC = Isa("generic", None, lanes=4, registers=15, cache_bytes=256 << 10)

ISAS = (AVX512, AVX2, NEON, GENERIC)  # the best first


def native_isa() -> Isa:
    """The best that this CPU runs, and no better than TENSMITH_ISA names."""
    names = [isa.name for isa in ISAS]
    cap = os.environ.get("TENSMITH_ISA", "").strip().lower() or names[0]
    if cap not in names:
        raise TensmithError(f"TENSMITH_ISA must be one of {', '.join(names)}, but is {cap!r}")
    return next(isa for isa in ISAS[names.index(cap) :] if isa.runs_here())
