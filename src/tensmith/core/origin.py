"""Where a piece of a compiled program came from, in the user's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field

JIT = "jit."  # A user's kernel is the operator with this before its name.


@dataclass(frozen=True)
class Origin:
    """One call of a source operator."""

    op: str  # such as "aten.mm.default"
    module: str = ""  # the path from the root module, which is ""
    file: str = ""
    line: int = 0
    column: int = field(default=0, compare=False, metadata={"saved": False})  # from 1

    @property
    def position(self) -> str:
        """`model.py:41`, or nothing where the source is unknown."""
        name = self.file.replace("\\", "/").rpartition("/")[2]
        return f"{name}:{self.line}" if name else ""

    @property
    def exact_position(self) -> str:
        """`model.py:41:16`."""
        return f"{self.position or '?:0'}:{self.column}"

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return self.op + module + (f" ({self.position})" if self.position else "")


@dataclass(frozen=True)
class Problem:
    origin: Origin
    reason: str


def tabulate(problems: Sequence[Problem]) -> tuple[str, list[str]]:
    """How many operations there are, in words, and a line for each."""
    rows = list(
        dict.fromkeys(
            (p.origin.position, p.origin.module or "(model)", f"{p.origin.op}: {p.reason}")
            for p in problems
        )
    )
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    lines = [f"  {at:{widths[0]}}  {module:{widths[1]}}  {what}" for at, module, what in rows]
    return f"{len(rows)} operation{'s' * (len(rows) != 1)}", lines
