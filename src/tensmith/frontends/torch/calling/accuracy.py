"""How far a narrow model is from the float one, which modules are to blame, and what to exempt."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensmith import pipeline
from tensmith.core.dtypes import FLOAT64, Array
from tensmith.core.symbolic import typical
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.batches import Sample
from tensmith.frontends.torch.calling.calibration import Graphs, blaming
from tensmith.frontends.torch.calling.evaluation import by_pytorch
from tensmith.graph.interpreter import interpret
from tensmith.graph.ir import Node, Resolve
from tensmith.options import Options
from tensmith.quant.quantise import precision_of
from tensmith.quant.range_checks import is_out_of_range
from tensmith.quant.recipe import Recipe
from tensmith.targets.npu.operations import MOVES
from tensmith.targets.npu.pipeline import NpuLayers

LARGE_ERROR = 0.2
_RANKED_ON = 2  # samples; each costs a run of the model for every module
_SHOWN = 10


@dataclass(frozen=True)
class Damage:
    module: str
    precision: str
    error: float  # of the outputs, when this module alone is narrow


@dataclass(frozen=True)
class Report:
    error: float
    samples: int
    modules: tuple[Damage, ...]  # the worst first

    def __str__(self) -> str:
        samples = counted(self.samples, "sample")
        lines = [f"Relative error of the outputs: {self.error:.2g}, on {samples}."]
        if shown := self.modules[:_SHOWN]:
            lines.append(
                f"With one module narrow at a time, the worst {len(shown)} of {len(self.modules)}:"
            )
        lines += [f"  {x.error:<8.2g} {x.precision:5} {x.module or '(model)'}" for x in shown]
        return "\n".join(lines)


class Tally:
    """The norm of the differences over that of the references, for the output where it is worst.

    For integers it is the share that differ.
    """

    def __init__(self) -> None:
        self._sums: defaultdict[int, Array] = defaultdict(lambda: np.zeros(2))
        self._integers: set[int] = set()

    def add(self, results: Sequence[Array], references: Sequence[Array]) -> None:
        for number, (result, reference) in enumerate(zip(results, references, strict=False)):
            if reference.dtype.kind in "biu":
                self._integers.add(number)
                self._sums[number] += np.sum(result != reference), reference.size
                continue
            got, expected = result.astype(FLOAT64), reference.astype(FLOAT64)
            differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
            wrong = np.nan_to_num(
                np.square(got[differs] - expected[differs]).sum(), nan=math.inf, posinf=math.inf
            )
            self._sums[number] += wrong, np.square(expected[np.isfinite(expected)]).sum()

    @property
    def error(self) -> float:
        shares = {n: float(wrong / (whole or 1)) for n, (wrong, whole) in self._sums.items()}
        return max(
            (x if n in self._integers else math.sqrt(x) for n, x in shares.items()), default=0.0
        )


class Trials:
    """Tries recipes on some samples. `outputs` is how many of the graph's the caller sees."""

    _halfway: str | None = "bf16"  # what a module is widened to before float32

    def __init__(
        self, graphs: Graphs, samples: Sequence[Sample], outputs: int, options: Options
    ) -> None:
        self.graphs, self.samples, self.outputs, self.options = graphs, samples, outputs, options
        self._references = [self._run(sample, Recipe()) for sample in samples]

    def error(
        self, recipe: Recipe, run: Callable[[list[Array]], list[Array]] | None = None
    ) -> float:
        """`run` is the build of that recipe. Samples that it does not take are simulated."""
        tally = Tally()
        for sample, references in zip(self.samples, self._references, strict=True):
            layers, arrays = self.graphs.find(sample)
            results = _unless_out_of_range(run, arrays) if run and layers is self.graphs.own else []
            tally.add(results or self._run(sample, recipe), references)
        return tally.error

    def damages(self, recipe: Recipe) -> list[Damage]:
        narrow = self.narrow_modules(recipe)
        tallies = {module: Tally() for module in narrow}
        for sample, references in zip(self.samples[:_RANKED_ON], self._references, strict=False):
            layers, arrays = self.graphs.find(sample)
            memory = _Memory()
            interpret(layers.graph, arrays, memory.record)
            for module, precision in narrow.items():
                alone = replace(recipe, precision="fp32", exceptions={module: precision})
                graph = pipeline.narrow(layers, alone, self.options)
                tallies[module].add(interpret(graph, arrays, memory.recall), references)
        damages = (Damage(module, narrow[module], tallies[module].error) for module in narrow)
        return sorted(damages, key=lambda damage: -damage.error)

    def narrow_modules(self, recipe: Recipe) -> dict[str, str]:
        layers = self.graphs.own
        chosen = ((layer.module, precision_of(layer, layers, recipe)) for layer in layers.all)
        return {module: precision for module, precision in chosen if precision != "fp32"}

    def ladder(self, recipe: Recipe) -> list[Recipe]:
        """Ever dearer recipes. Each also widens the module that does most damage for its cost."""
        costs, halfway = self._costs(), self._halfway
        damages = sorted(self.damages(recipe), key=lambda x: -(x.error**2) / (costs[x.module] or 1))
        steps = [(x.module, halfway) for x in damages if halfway and x.precision != halfway]
        steps += [(x.module, "fp32") for x in damages]
        recipes = (replace(recipe, exceptions=dict(steps[:count])) for count in range(len(steps)))
        return [x for x in recipes if self.narrow_modules(x)]

    def _costs(self) -> Counter[str]:
        """Of each module that can be narrowed."""
        costs = Counter[str]()
        for layer in self.graphs.own.all:
            costs[layer.module] += layer.cost
        return costs

    def _run(self, sample: Sample, recipe: Recipe) -> list[Array]:
        layers, arrays = self.graphs.find(sample)
        graph = pipeline.narrow(layers, recipe, self.options)
        with blaming(sample):
            return interpret(graph, arrays, by_pytorch)[: self.outputs]


def _unless_out_of_range(
    run: Callable[[list[Array]], list[Array]], arrays: list[Array]
) -> list[Array]:
    """The error of a sample that the range check refuses is still to be measured."""
    try:
        return run(arrays)
    except TensmithError as error:
        if not is_out_of_range(error):
            raise
        return []


class NpuTrials(Trials):
    """An NPU narrows more than layers, and what it does not take stays in float32."""

    _halfway = None

    def narrow_modules(self, recipe: Recipe) -> dict[str, str]:
        chosen = ((module, recipe.precision_of(module)) for module in self._costs())
        return {module: precision for module, precision in chosen if precision != "fp32"}

    def _costs(self) -> Counter[str]:
        layers, costs = self.graphs.own, Counter[str]()
        assert isinstance(layers, NpuLayers)
        for op in layers.operations:
            if op.kind and op.kind not in MOVES:
                costs[op.origins[0].module] += sum(typical(node.flops) for node in op.nodes)
        return costs


class _Memory:
    """The float model's values, so that a trial computes only what follows the narrow module."""

    def __init__(self) -> None:
        self._values: dict[Hashable, tuple[Array, Sequence[Array]]] = {}

    def record(self, node: Node, resolve: Resolve, operands: Sequence[Array]) -> Array:
        key = node.op, *map(id, operands)
        if key not in self._values:  # The operands are kept, so that their ids stay theirs.
            self._values[key] = by_pytorch(node, resolve, operands), operands
        return self._values[key][0]

    def recall(self, node: Node, resolve: Resolve, operands: Sequence[Array]) -> Array:
        found = self._values.get((node.op, *map(id, operands)))
        return found[0] if found else by_pytorch(node, resolve, operands)
