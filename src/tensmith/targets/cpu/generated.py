"""A model as C and weights, from which come both a `.tsm` file and the C interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensmith.core.dtypes import Array
from tensmith.passes.quantised_values import Scale
from tensmith.runtime.artifact import Artifact, Counting
from tensmith.runtime.manifest import Manifest, Plan
from tensmith.runtime.observing import AccessSite
from tensmith.targets.cpu.emit import Emitted
from tensmith.targets.cpu.platform import Platform
from tensmith.targets.cpu.toolchain import build_code


@dataclass(frozen=True)
class Variant:
    code: Emitted
    plan: Plan
    peak: Sequence[tuple[int, str]]  # the bytes and the description of all that fills RAM
    counting: tuple[Emitted, tuple[AccessSite, ...]] | None = None  # see `Counting`


@dataclass(frozen=True)
class Generated:
    target: Platform
    manifest: Manifest  # with the plan of the first variant
    variants: tuple[Variant, ...]  # the best first
    weights: Array
    tensor_bytes: tuple[int, ...]  # of the native inputs and outputs, at the largest sizes
    # The scale and the zero of each of those that has become int8, by its position.
    scales: Mapping[int, Scale] = field(default_factory=dict)

    def artifact(self) -> Artifact:
        """With all variants, for the target."""
        return self._built(self.variants, self.target)

    def artifact_for_here(self) -> Artifact:
        """With the best variant that this machine runs. It builds a microcontroller's C too."""
        best = next(variant for variant in self.variants if variant.code.isa.runs_here())
        target = self.target if self.target.is_here else Platform.here(best.code.isa)
        artifact = self._built([best], target)
        if best.counting is None:
            return artifact
        twin, sites = best.counting
        return replace(
            artifact, counting=Counting(build_code(twin.source, twin.isa, target), sites)
        )

    def _built(self, variants: Sequence[Variant], target: Platform) -> Artifact:
        first = variants[0].plan
        code = (
            build_code(x.code.source, x.code.isa, target, None if x.plan == first else x.plan)
            for x in variants
        )
        return Artifact(self.manifest.following(first), tuple(code), self.weights)
