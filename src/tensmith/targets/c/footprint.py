"""The flash and the RAM that a model takes on a microcontroller."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from tensmith.core.units import spell_bytes
from tensmith.targets.budget import Budget, check_fit
from tensmith.targets.c.header import memory_bytes
from tensmith.targets.c.signature import CModel
from tensmith.targets.c.unit import WEIGHTS_ELSEWHERE, unit
from tensmith.targets.cpu.compilers import compiler_for
from tensmith.targets.cpu.toolchain import build_object

_DEEPEST_CALLS = 7  # from the model's function, through the driver and a section, to a kernel
_ROUTINES_STACK = 128  # for the compiler's own, such as a division of 64 bits

_SECTION = struct.Struct("<III4xII16x")  # of ELF32: its name, type, flags, offset and size
_IS_LOADED, _HOLDS_NOTHING = 2, 8


@dataclass(frozen=True)
class Footprint:
    """In bytes. The code and the stack are as zig's clang builds them, with -O2."""

    weights: int
    code: int
    arena: int
    tensors: int  # the inputs, the outputs and the state, which the caller holds
    stack: int

    @property
    def flash(self) -> int:
        return self.weights + self.code

    @property
    def ram(self) -> int:
        return self.arena + self.tensors + self.stack

    def __str__(self) -> str:
        size = {name: spell_bytes(count) for name, count in vars(self).items()}
        return (
            f"Flash {spell_bytes(self.flash)}: weights {size['weights']}, code {size['code']}\n"
            f"RAM {spell_bytes(self.ram)}: arena {size['arena']}, "
            f"inputs, outputs and state {size['tensors']}, stack {size['stack']}"
        )


def fit(model: CModel, has: Budget) -> Footprint:
    """Refuses a model that is over either limit, if it can before running the compiler."""
    held = [(f"state {x.spec.name!r}", x) for x in model.state.values()]
    for entry in model.entries:
        held += [(f"input {x.spec.name!r}", x) for x in entry.inputs]
        held += [(f"output {x.spec.name!r}", x) for x in entry.outputs]
    peak = [(x.largest_bytes, f"{x.spec.dtype} {what}") for what, x in held]
    weights, arena, tensors = model.weights.size, memory_bytes(model), sum(size for size, _ in peak)
    footprint = Footprint(weights, 0, arena, tensors, 0)
    if has.holds(Budget(footprint.ram, footprint.flash)):
        elf = build_object(unit(model, WEIGHTS_ELSEWHERE), compiler_for(model.platform))
        code, stack = _measure(elf)
        footprint = Footprint(weights, code, arena, tensors, stack)
    variants = (entry.generated.variants[0] for entry in model.entries)
    peak += max(variants, key=lambda variant: variant.plan.arena_bytes).peak
    needed = Budget(footprint.ram, footprint.flash)
    check_fit(model.platform.name, has, needed, weights, peak, is_partial=not footprint.code)
    return footprint


def _measure(elf: bytes) -> tuple[int, int]:
    """The bytes of code and tables in an object, and the most stack that a call can take."""
    (start,) = struct.unpack_from("<I", elf, 32)
    count, names_at = struct.unpack_from("<HH", elf, 48)
    sections = list(_SECTION.iter_unpack(elf[start : start + count * _SECTION.size]))
    code, frames = 0, list[int]()
    for name, kind, flags, offset, size in sections:
        code += size * (bool(flags & _IS_LOADED) and kind != _HOLDS_NOTHING)
        if elf.startswith(b".stack_sizes\0", sections[names_at][3] + name):
            frames += _frames(iter(elf[offset : offset + size]))
    return code, sum(sorted(frames)[-_DEEPEST_CALLS:]) + _ROUTINES_STACK


def _frames(data: Iterator[int]) -> Iterator[int]:
    """Each entry is an address of four bytes, and a size in digits of seven bits."""
    for _ in zip(*[data] * 4, strict=True):
        size = 0
        for place, digit in enumerate(data):
            size |= (digit & 127) << 7 * place
            if digit < 128:
                break
        yield size
