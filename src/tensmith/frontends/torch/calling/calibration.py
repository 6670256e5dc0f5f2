"""Runs data through a float graph, once, to learn the ranges of its activations."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from tensmith.core.dtypes import Array
from tensmith.core.shapes import sizes_for
from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError
from tensmith.frontends.torch.boundary import Boundary
from tensmith.frontends.torch.calling.batches import Sample
from tensmith.frontends.torch.calling.evaluation import by_pytorch
from tensmith.frontends.torch.dtypes import to_array
from tensmith.graph.interpreter import interpret
from tensmith.graph.ir import Graph, Node, Resolve
from tensmith.quant.io import float_ends
from tensmith.quant.layers import Layers
from tensmith.quant.statistics import OUTLIER, RangeObserver, Statistics

# Some samples are kept from calibration, so that its error can be measured on them.
_FIRST_HELD, _HELD_EVERY, _MOST_HELD = 3, 8, 8
_MOST_TRACES = 8


class Graphs:
    """A build's float graph, and others for the shapes of data that it does not take."""

    def __init__(
        self, own: Layers, boundary: Boundary, trace: Callable[[Sequence[Tensor]], Layers]
    ) -> None:
        self.own = own
        self._all, self._boundary, self._trace = [self.own], boundary, trace

    def in_turn(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Each with the state that those before it leave. The model's own stays as it is."""
        state = first = [np.array(to_array(x)) for x in self._boundary.state]
        for sample in samples:
            if first:
                try:
                    sample, state = self._advance(replace(sample, state=state))
                except TensmithError:  # as when a cache of keys is full
                    sample, state = self._advance(replace(sample, state=first))
            yield sample

    def _advance(self, sample: Sample) -> tuple[Sample, list[Array]]:
        (layers, arrays), updates = self.find(sample), self._boundary.updates
        with blaming(sample):
            results = interpret(layers.graph, arrays, by_pytorch)
        for number, new in zip(updates, results[len(results) - len(updates) :], strict=True):
            arrays[number] = np.array(new)
        return sample, arrays[len(sample.tensors) :]

    def find(self, sample: Sample) -> tuple[Layers, list[Array]]:
        """A graph that takes the sample, and its inputs."""
        arrays = [*map(to_array, sample.tensors), *sample.state]
        for layers in self._all:
            if _takes(layers.graph, arrays):
                return layers, arrays
        got = ", ".join(str(tuple(x.shape)) for x in sample.tensors)
        wanted = ", ".join(str(x.shape) for x in self.own.graph.inputs[: len(sample.tensors)])
        problem = f"{sample.name} has the shapes {got}, but the model takes {wanted}"
        if len(self._all) > _MOST_TRACES:
            raise TensmithError(f"{problem}, and is traced for {_MOST_TRACES} others at the most")
        try:
            self._all.append(self._trace(sample.tensors))
        except TensmithError as error:
            raise TensmithError(problem) from error
        if not _takes(self._all[-1].graph, arrays):
            raise TensmithError(problem)
        return self._all[-1], arrays


def _takes(graph: Graph, arrays: Sequence[Array]) -> bool:
    expected, shapes = [x.shape for x in graph.inputs], [x.shape for x in arrays]
    return sizes_for(expected, shapes, graph.dimensions, graph.conditions) is not None


@dataclass(frozen=True)
class Calibration:
    profiles: Mapping[Hashable, Statistics]
    held_out: Sequence[Sample]
    last: Sequence[Sample] = ()  # of all, for a rough check where none is held out


def calibrate(
    graphs: Graphs,
    samples: Iterable[Sample],
    is_wanted: Callable[[str], bool],
    must_hold_out: bool,
    with_ends: bool = False,
) -> Calibration:
    """Only the inputs of the modules that `is_wanted` have to be finite."""
    observers: dict[Hashable, RangeObserver] = {}
    held, numbers = list[Sample](), itertools.count()
    waiting, count = None, 0  # The latest sample, which is held out if no other has been.
    for count, sample in enumerate(graphs.in_turn(samples), 1):
        copy = replace(sample, tensors=[tensor.clone() for tensor in sample.tensors])
        graphs.find(copy)
        if (count - 1) % _HELD_EVERY == _FIRST_HELD and len(held) < _MOST_HELD:
            held.append(copy)
            continue
        if waiting:
            _observe(graphs, waiting, next(numbers), observers, is_wanted, with_ends)
        waiting = copy
    if waiting and not held and count > 2 - must_hold_out:
        held.append(waiting)
    elif waiting:
        _observe(graphs, waiting, next(numbers), observers, is_wanted, with_ends)
    freaks = {number for observer in observers.values() for number in observer.freaks()}
    if freaks:
        warn_caller(
            f"Left out of the ranges: calibration data that makes values over {OUTLIER} times the "
            f"rest, in {len(freaks)} or more samples. If such inputs are real, give more of them."
        )
    profiles = {name: profile for name, x in observers.items() if (profile := x.profile(freaks))}
    return Calibration(profiles, held, [waiting] if waiting else [])


def _observe(
    graphs: Graphs,
    sample: Sample,
    number: int,
    observers: dict[Hashable, RangeObserver],
    is_wanted: Callable[[str], bool],
    with_ends: bool,
) -> None:
    layers, arrays = graphs.find(sample)
    if not (with_ends or layers.watched) and not any(
        is_wanted(layer.module) for layer in layers.all
    ):
        return
    sites = defaultdict(list)
    for site in layers.names:
        sites[site.node].append(site)

    def look(node: Node, value: Array) -> Array:
        for site in sites.get(node, ()):
            if (name := layers.names[site]) not in observers:
                observers[name] = RangeObserver(site.axis)
            if not observers[name].add(number, value):
                readers = [x.module for x in layers.readers.get(site, ()) if is_wanted(x.module)]
                if readers:
                    raise TensmithError(
                        f"it makes the input of {readers[0] or 'a layer'} infinite or NaN"
                    )
        return value

    def compute(node: Node, resolve: Resolve, operands: Sequence[Array]) -> Array:
        return look(node, by_pytorch(node, resolve, operands))

    with blaming(sample):
        results = interpret(layers.graph, list(map(look, layers.graph.inputs, arrays)), compute)
    for position, _ in float_ends(layers.graph) if with_ends else ():
        observers.setdefault(position, RangeObserver(None)).add(
            number, [*arrays, *results][position]
        )


@contextmanager
def blaming(sample: Sample) -> Iterator[None]:
    try:
        yield
    except (TensmithError, IndexError) as error:
        raise TensmithError(f"{sample.name}: {error}") from None
