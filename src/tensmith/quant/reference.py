"""The float program, which calibration observes and against which errors are measured."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import Array
from tensmith.core.shapes import sizes_for
from tensmith.errors import TensmithError
from tensmith.graph.ir import Graph
from tensmith.graph.program import Entry, Program
from tensmith.quant.batches import Sample
from tensmith.quant.evaluation import in_float32
from tensmith.quant.layers import Layers
from tensmith.quant.quantiser import Quantiser
from tensmith.quant.recipe import Recipe

_MOST_TRACES = 8


class Reference:
    """It has each entry's graph, and traces others for the shapes that those do not take."""

    def __init__(
        self, program: Program, quantiser: Quantiser, prepare: Callable[[Entry], Entry]
    ) -> None:
        self.program, self.quantiser, self._prepare = program, quantiser, prepare
        self._retraced: dict[str, list[Layers]] = {name: [] for name in program.entries}

    @functools.cached_property
    def own(self) -> dict[str, Layers]:
        return {name: self.quantiser.layers(x) for name, x in self.program.entries.items()}

    def quantised_modules(self, recipe: Recipe) -> dict[str, str]:
        """Each with its precision."""
        chosen = (x for own in self.own.values() for x in self.quantiser.precisions(own, recipe))
        return {module: precision for module, precision in chosen if precision != "fp32"}

    def in_sequence(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Each with the state that those before it leave. The model's own stays as it is."""
        state = first = {name: np.array(read()) for name, read in self.program.state.items()}
        for sample in samples:
            if first:
                try:
                    sample, state = self._advance(sample, state)
                except TensmithError:  # as when a KV cache is full
                    sample, state = self._advance(sample, first)
            yield sample

    def _advance(self, sample: Sample, state: dict[str, Array]) -> tuple[Sample, dict[str, Array]]:
        entry = self.program.entries[sample.entry]
        sample = replace(sample, state=[state[name] for name in entry.state])
        with blaming(sample):
            _, inputs = self.layers_for(sample).entry.interpret(sample.inputs, in_float32)
        return sample, state | dict(zip(entry.state, inputs[len(sample.arrays) :], strict=False))

    def layers_for(self, sample: Sample) -> Layers:
        """Of a graph that takes the sample."""
        own, others = self.own[sample.entry], self._retraced[sample.entry]
        for layers in (own, *others):
            if _takes(layers.graph, sample.inputs):
                return layers
        got = ", ".join(str(x.shape) for x in sample.arrays)
        wanted = ", ".join(str(x.shape) for x in own.graph.inputs[: len(sample.arrays)])
        problem = f"{sample.name} has the shapes {got}, but the model takes {wanted}"
        if len(others) == _MOST_TRACES:
            raise TensmithError(f"{problem}, and is traced for {_MOST_TRACES} others at the most")
        if not (retrace := own.entry.example and own.entry.example.retrace):
            raise TensmithError(problem)
        try:
            entry = self._prepare(replace(own.entry, graph=retrace(sample.arrays)))
        except TensmithError as error:
            raise TensmithError(problem) from error
        if not _takes(entry.graph, sample.inputs):
            raise TensmithError(problem)
        others.append(self.quantiser.layers(entry))
        return others[-1]


def _takes(graph: Graph, arrays: Sequence[Array]) -> bool:
    expected, shapes = [x.shape for x in graph.inputs], [x.shape for x in arrays]
    return sizes_for(expected, shapes, graph.dimensions, graph.conditions) is not None


@contextmanager
def blaming(sample: Sample) -> Iterator[None]:
    try:
        yield
    except (TensmithError, IndexError) as error:
        raise TensmithError(f"{sample.name}: {error}") from None
