"""What calibration needs to know of a target. The base class is a CPU's."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from tensmith.core.machine import Machine
from tensmith.graph.ir import Graph
from tensmith.graph.program import Entry
from tensmith.quant.layers import Layers
from tensmith.quant.quantise import precision_of, quantise
from tensmith.quant.recipe import Recipe

LARGE_ERROR = 0.2


@dataclass(frozen=True)
class Quantiser:
    machine: Machine
    halfway: ClassVar[str | None] = "bf16"  # what a module is widened to before float32

    def layers(self, entry: Entry) -> Layers:
        """What calibration has to watch."""
        return Layers(entry)

    def simulate(self, layers: Layers, recipe: Recipe) -> Graph:
        """A graph that means what a build with this recipe computes."""
        return quantise(layers.entry, recipe, self.machine, layers)

    def costs(self, layers: Layers) -> Counter[str]:
        """Of each module that can be quantised."""
        costs = Counter[str]()
        for layer in layers.at_any_depth:
            costs[layer.module] += layer.cost
        return costs

    def precisions(self, layers: Layers, recipe: Recipe) -> Iterable[tuple[str, str]]:
        """What each of those modules gets."""
        return ((x.module, precision_of(x, layers, recipe)) for x in layers.at_any_depth)

    def warnings(
        self, recipe: Recipe, is_idle: bool, error: Callable[[], float] | None
    ) -> Iterator[str]:
        """About a finished build. `error` measures it, where the user has set no limit."""
        if is_idle:
            yield (
                f"nothing became {recipe.precision}: that takes convolutions, products or "
                "embeddings with constant float32 weights"
            )
