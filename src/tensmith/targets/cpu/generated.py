"""An entry as C and weights, from which come both a `.tsm` file and the C interface."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensmith.core.constants import Weight
from tensmith.passes.quantised_values import Scale
from tensmith.runtime.artifact import Code, EntryPoint
from tensmith.runtime.manifest import Plan, Signature
from tensmith.runtime.observing import AccessSite
from tensmith.targets.cpu.emit import Emitted
from tensmith.targets.cpu.platform import Platform
from tensmith.targets.cpu.toolchain import build_code
from tensmith.targets.cpu.weights import WeightTable


@dataclass(frozen=True)
class Variant:
    """For one instruction set."""

    code: Emitted
    plan: Plan
    weights: WeightTable = field(default_factory=WeightTable)
    peak: Sequence[tuple[int, str]] = ()  # the bytes and the description of all that fills RAM
    counting: tuple[Emitted, tuple[AccessSite, ...]] | None = None  # a twin, for the profiler
    _built: dict[tuple[str, bool], Code] = field(default_factory=dict)  # New weights keep these.

    def build(self, platform: Platform, may_count: bool = False) -> Code:
        code, sites = self.counting if self.counting and may_count else (self.code, ())
        if (key := (platform.name, bool(sites))) not in self._built:
            self._built[key] = build_code(code.source, code.isa, platform)
        return replace(self._built[key], plan=self.plan, weights=self.weights.packed, sites=sites)


@dataclass(frozen=True)
class Generated:
    platform: Platform
    signature: Signature
    variants: tuple[Variant, ...]  # the best first
    tensor_bytes: tuple[int, ...] = ()  # of the native inputs and outputs, at the largest sizes
    # The scale and the zero point of each of those that has become int8, by its position.
    scales: Mapping[int, Scale] = field(default_factory=dict)

    def for_platform(self) -> EntryPoint:
        return EntryPoint(self.signature, tuple(x.build(self.platform) for x in self.variants))

    def for_here(self) -> EntryPoint:
        """With the best variant that this machine runs. It builds a microcontroller's C too."""
        best = next(variant for variant in self.variants if variant.code.isa.runs_here())
        platform = self.platform if self.platform.is_here else Platform.here(best.code.isa)
        return EntryPoint(self.signature, (best.build(platform, may_count=True),))

    def repacked(self, changed: Collection[Weight]) -> "Generated":
        variants = (replace(x, weights=x.weights.repacked(changed)) for x in self.variants)
        return replace(self, variants=tuple(variants))
