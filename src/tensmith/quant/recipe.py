"""What a model's layers are to become."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tensmith.quant.statistics import Statistics

PRECISIONS = ("fp32", "bf16", "fp8", "int8")


@dataclass(frozen=True)
class Recipe:
    precision: str = "fp32"
    keep_float: Sequence[str] = ()
    exceptions: Mapping[str, str] = field(default_factory=dict)  # a precision by module
    profiles: Mapping[Hashable, Statistics] = field(default_factory=dict, repr=False)  # by site
    int8_ends: bool = False  # whether float inputs and outputs are rounded to int8

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32" and not self.int8_ends

    def keeps_float(self, module: str) -> bool:
        return any(matches(module, pattern) for pattern in self.keep_float)

    def precision_of(self, module: str) -> str:
        return "fp32" if self.keeps_float(module) else self.exceptions.get(module, self.precision)


def matches(module: str, pattern: str) -> bool:
    """A pattern that matches a module matches all that is inside it."""
    parts = module.split(".")
    return any(fnmatchcase(".".join(parts[:n]), pattern) for n in range(1, len(parts) + 1))
