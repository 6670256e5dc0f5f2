"""Measures a quantised model's error, and how sensitive it is to each module."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from tensmith.core.dtypes import FLOAT64, PART, Array
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.graph.interpreter import interpret
from tensmith.graph.ir import Node, Resolve
from tensmith.quant.batches import Sample
from tensmith.quant.evaluation import in_float32
from tensmith.quant.range_checks import is_out_of_range
from tensmith.quant.recipe import Recipe
from tensmith.quant.reference import Reference, blaming

_RANKED_ON = 2  # samples of each entry; each costs a run of the model for every module
_SHOWN = 10


class Loadable(Protocol):
    """What is needed here of a `Compiled`."""

    @property
    def recipe(self) -> Recipe: ...

    def load(self, entry: str) -> Any: ...


@dataclass(frozen=True)
class Sensitivity:
    module: str
    precision: str
    error: float  # of the outputs, when this module alone is quantised


@dataclass(frozen=True)
class Report:
    error: float
    samples: int
    modules: tuple[Sensitivity, ...]  # the worst first

    def __str__(self) -> str:
        samples = counted(self.samples, "sample")
        lines = [f"Relative RMS error of the outputs: {self.error:.2g}, on {samples}."]
        if shown := self.modules[:_SHOWN]:
            worst = f"the worst {len(shown)} of {len(self.modules)}"
            lines.append(f"With one module quantised at a time, {worst}:")
        lines += [f"  {x.error:<8.2g} {x.precision:5} {x.module or '(model)'}" for x in shown]
        return "\n".join(lines)


class RmsError:
    """The norm of the differences over that of the references, for the output where it is worst.

    For integers it is the share that differ.
    """

    def __init__(self) -> None:
        self._sums: defaultdict[Hashable, Array] = defaultdict(lambda: np.zeros(2))
        self._integers: set[Hashable] = set()

    def add(self, results: Sequence[Array], references: Sequence[Array], entry: str = "") -> None:
        for number, (result, reference) in enumerate(zip(results, references, strict=False)):
            output = entry, number
            if reference.dtype.kind in "biu":
                self._integers.add(output)
                self._sums[output] += np.sum(result != reference), reference.size
                continue
            got, expected = (
                x.ravel().view(PART.get(x.dtype, x.dtype)).astype(FLOAT64)
                for x in (result, reference)
            )
            differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
            wrong = np.nan_to_num(
                np.square(got[differs] - expected[differs]).sum(), nan=math.inf, posinf=math.inf
            )
            self._sums[output] += wrong, np.square(expected[np.isfinite(expected)]).sum()

    @property
    def value(self) -> float:
        shares = {n: float(wrong / (whole or 1)) for n, (wrong, whole) in self._sums.items()}
        return max(
            (x if n in self._integers else math.sqrt(x) for n, x in shares.items()), default=0.0
        )


class Trials:
    """Tries recipes on some samples."""

    def __init__(self, reference: Reference, samples: Sequence[Sample]) -> None:
        self.reference = reference
        known = [sample for sample in samples if sample.entry in reference.program.entries]
        self._cases = [(sample, self._simulate(sample, Recipe())) for sample in known]

    def error(self, recipe: Recipe, built: Loadable | None = None) -> float:
        """`built` has that recipe. Samples that it does not take are simulated."""
        error, load = RmsError(), built and functools.cache(built.load)
        for sample, expected in self._cases:
            is_own = self.reference.layers_for(sample) is self.reference.own[sample.entry]
            results = _unless_out_of_range(load(sample.entry), sample) if load and is_own else []
            error.add(results or self._simulate(sample, recipe), expected, sample.entry)
        return error.value

    def sensitivities(self, recipe: Recipe) -> list[Sensitivity]:
        reference, modules = self.reference, self.reference.quantised_modules(recipe)
        errors = {module: RmsError() for module in modules}
        for name in reference.program.entries:
            for sample, expected in [x for x in self._cases if x[0].entry == name][:_RANKED_ON]:
                layers, values = reference.layers_for(sample), _FloatValues()
                interpret(layers.graph, sample.inputs, values.record)
                for module, precision in modules.items():
                    alone = replace(recipe, precision="fp32", exceptions={module: precision})
                    graph = reference.quantiser.simulate(layers, alone)
                    results = interpret(graph, sample.inputs, values.recall)
                    errors[module].add(results, expected, name)
        found = (Sensitivity(module, modules[module], errors[module].value) for module in modules)
        return sorted(found, key=lambda x: -x.error)

    def fallback_order(self, recipe: Recipe) -> list[Recipe]:
        """Ever dearer recipes. Each also widens the module with the most error for its cost."""
        quantiser = self.reference.quantiser
        costs = sum(map(quantiser.costs, self.reference.own.values()), Counter[str]())
        worst = sorted(
            self.sensitivities(recipe), key=lambda x: -(x.error**2) / (costs[x.module] or 1)
        )
        halfway = quantiser.halfway
        steps = [(x.module, halfway) for x in worst if halfway and x.precision != halfway]
        steps += [(x.module, "fp32") for x in worst]
        recipes = (replace(recipe, exceptions=dict(steps[:count])) for count in range(len(steps)))
        return [x for x in recipes if self.reference.quantised_modules(x)]

    def _simulate(self, sample: Sample, recipe: Recipe) -> list[Array]:
        layers = self.reference.layers_for(sample)
        graph = self.reference.quantiser.simulate(layers, recipe)
        with blaming(sample):
            return interpret(graph, sample.inputs, in_float32)[: len(layers.entry.output_names)]


def _unless_out_of_range(executable: Any, sample: Sample) -> list[Array]:
    """The error of a sample that the range check refuses is still to be measured."""
    try:
        return list(executable.run([x.copy() for x in sample.inputs]))
    except TensmithError as error:
        if not is_out_of_range(error):
            raise
        return []


class _FloatValues:
    """The float model's values, so that a trial computes only what follows the quantised module."""

    def __init__(self) -> None:
        self._values: dict[Hashable, tuple[Array, Sequence[Array]]] = {}

    def record(self, node: Node, resolve: Resolve, operands: Sequence[Array]) -> Array:
        key = node.op, *map(id, operands)
        if key not in self._values:  # The operands are kept, so that their ids stay theirs.
            self._values[key] = in_float32(node, resolve, operands), operands
        return self._values[key][0]

    def recall(self, node: Node, resolve: Resolve, operands: Sequence[Array]) -> Array:
        found = self._values.get((node.op, *map(id, operands)))
        return found[0] if found else in_float32(node, resolve, operands)
