"""What a model's layers are to become."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tensmith.quant.statistics import Statistics

PRECISIONS = ("fp32", "bf16", "fp8", "int8", "int4")


@dataclass(frozen=True, eq=False)
class Recipe:
    precision: str = "fp32"
    keep_float: Sequence[str] = ()
    exceptions: Mapping[str, str] = field(default_factory=dict)  # a precision by module
    statistics: Mapping[Hashable, Statistics] = field(default_factory=dict, repr=False)
    int8_io: bool = False  # whether float inputs and outputs are rounded to int8
    range_check: bool = False  # whether a call fails on what a fixed int8 range would ruin
    int8_in_groups: bool = False  # as int4 is. It needs no calibration, and suits a decoder

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32" and not self.int8_io

    def is_grouped(self, precision: str) -> bool:
        return precision == "int4" or (precision == "int8" and self.int8_in_groups)

    def keeps_float(self, module: str) -> bool:
        return any(matches(module, pattern) for pattern in self.keep_float)

    def precision_of(self, module: str) -> str:
        return "fp32" if self.keeps_float(module) else self.exceptions.get(module, self.precision)


def matches(module: str, pattern: str) -> bool:
    """A pattern that matches a module matches all that is inside it."""
    parts = module.split(".")
    return any(fnmatchcase(".".join(parts[:n]), pattern) for n in range(1, len(parts) + 1))
