"""Source locations: the operator, module and line that a piece of a program came from."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensmith.core.units import counted
from tensmith.errors import TensmithError

JIT = "jit."  # A user's kernel is the operator with this before its name.

BACKWARD = "backward"  # ends the path of a module, for the operators of its backward pass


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


def backward_of(module: str) -> str:
    return f"{module}.{BACKWARD}".lstrip(".")


def is_backward(module: str) -> bool:
    return module.rpartition(".")[2] == BACKWARD


def enclosing(modules: Sequence[str]) -> list[str]:
    """The names on the path to the innermost module that holds all of these."""
    levels = zip(*(module.split(".") for module in modules), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    path = [names[0] for names in shared if names[0]]
    return path + [BACKWARD] * (any(map(is_backward, modules)) and path[-1:] != [BACKWARD])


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
    return counted(len(rows), "operation"), lines


def refusal(headline: str, problems: Sequence[Problem]) -> TensmithError:
    """An error that lists them. In the headline, `{count}` stands for how many there are."""
    count, lines = tabulate(problems)
    return TensmithError("\n".join([headline.format(count=count), *lines]))
