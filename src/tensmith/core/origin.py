"""Where a piece of a compiled program came from, in the user's terms."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """One call of a source operator."""

    op: str  # such as "aten.mm.default"
    module: str = ""  # the path from the root module, which is ""
    file: str = ""
    line: int = 0

    @property
    def position(self) -> str:
        """`model.py:41`, or nothing where the source is unknown."""
        name = self.file.replace("\\", "/").rpartition("/")[2]
        return f"{name}:{self.line}" if name else ""

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return self.op + module + (f" ({self.position})" if self.position else "")
