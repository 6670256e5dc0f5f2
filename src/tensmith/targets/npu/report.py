"""What an engineer needs to know to put a `.pte` file into firmware."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensmith.core.origin import Problem, tabulate
from tensmith.core.units import counted, spell_bytes


@dataclass(frozen=True)
class NpuReport:
    """The memory, regions and operators of a `.pte` file. Sizes are in bytes."""

    backend: str
    regions: int
    flash: int  # the file
    arena: int  # the memory that the program plans
    scratch: int  # for the temporary allocator
    fast_scratch: int
    weights_in_ram: int  # the regions' weights and commands, where the NPU reads them from RAM
    cycles: int | None  # as the vendor's compiler estimates them
    operators: tuple[str, ...]
    left_on_cpu: Sequence[Problem]
    notes: tuple[str, ...]

    @property
    def ram(self) -> int:
        return self.arena + self.scratch + self.fast_scratch + self.weights_in_ram

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        regions = counted(self.regions, "region")
        yield f"{regions} for {self.backend}" if self.regions else "Nothing runs on the NPU"
        if self.left_on_cpu:
            count, lines = tabulate(self.left_on_cpu)
            yield from (f"Left on the CPU, {count}:", *lines)
        yield from self.notes
        parts = {
            "planned arena": self.arena,
            "NPU scratch from the temporary allocator": self.scratch,
            "fast scratch": self.fast_scratch,
            "the NPU's weights": self.weights_in_ram,
        }
        sizes = ", ".join(f"{name} {count:,} bytes" for name, count in parts.items() if count)
        yield f"Flash {spell_bytes(self.flash)}, and RAM {spell_bytes(self.ram)}: {sizes}"
        yield f"Operators to link: {', '.join(self.operators) or 'none'}"
