"""What `tensmith.verify` finds."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """True if no module diverges."""

    errors: Mapping[str, float]  # of each module's results, in the order that the modules finish
    first_divergence: str | None  # the module's path
    part: str = "module"
    reference: str = "eager"

    def __bool__(self) -> bool:
        return self.first_divergence is None

    def __str__(self) -> str:
        if self.first_divergence is None:
            worst = max(self.errors, key=self.errors.__getitem__)
            largest = f"the peak relative error is {self.errors[worst]:.1e}, in {worst}"
            return f"all {len(self.errors)} {self.part}s agree with {self.reference}; {largest}"
        error = f"its peak relative error is {self.errors[self.first_divergence]:.1e}"
        first = f"the first {self.part} to diverge from {self.reference}"
        return f"{self.first_divergence} is {first}: {error}"
