"""Runs data through the float program, once, to learn the ranges of its activations."""

import itertools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tensmith.core.dtypes import Array
from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.interpreter import Evaluate, interpret
from tensmith.graph.ir import Graph, Node, Resolve
from tensmith.quant.batches import Sample
from tensmith.quant.evaluation import in_float32
from tensmith.quant.io import float_io
from tensmith.quant.layers import Layers
from tensmith.quant.recipe import Recipe
from tensmith.quant.reference import Reference, blaming
from tensmith.quant.statistics import OUTLIER, RangeObserver, Statistics

# Some samples are kept from calibration, so that its error can be measured on them.
_FIRST_HELD, _HELD_EVERY, _MOST_HELD = 3, 8, 8
_MOST_KEPT_BYTES = 256 << 20  # of weights


@dataclass(frozen=True)
class Calibration:
    statistics: Mapping[Hashable, Statistics]
    held_out: Sequence[Sample]
    last: Sequence[Sample]  # of each entry, for a rough check where none is held out


def calibrate(
    reference: Reference, samples: Iterable[Sample], recipe: Recipe, must_hold_out: bool
) -> Calibration:
    observers: dict[Hashable, RangeObserver] = {}
    numbers, counts = itertools.count(), defaultdict[str, int](int)
    held: defaultdict[str, list[Sample]] = defaultdict(list)
    latest: dict[str, Sample] = {}  # An entry's latest sample is held out if no other has been.

    evaluate = _keeping_weights()

    def observe(sample: Sample) -> None:
        _observe(reference.layers_for(sample), sample, next(numbers), observers, recipe, evaluate)

    for sample in reference.in_sequence(samples):
        reference.layers_for(sample)
        entry = sample.entry
        if counts[entry] % _HELD_EVERY == _FIRST_HELD and len(held[entry]) < _MOST_HELD:
            held[entry].append(sample)
        else:
            if entry in latest:
                observe(latest[entry])
            latest[entry] = sample
        counts[entry] += 1
    for entry, sample in latest.items():
        if not held[entry] and counts[entry] > 2 - must_hold_out:
            held[entry].append(sample)
        else:
            observe(sample)
    if missing := [name for name in reference.program.entries if name not in counts]:
        raise TensmithError(f"the calibration data has no batch for the entry {missing[0]!r}")
    outliers = {number for observer in observers.values() for number in observer.outliers()}
    if outliers:
        warn_caller(
            f"Left out of the ranges: calibration data that makes values over {OUTLIER} times the "
            f"rest, in {len(outliers)} or more samples. If such inputs are real, give more of them."
        )
    statistics = {name: y for name, x in observers.items() if (y := x.statistics(outliers))}
    return Calibration(statistics, list(itertools.chain(*held.values())), list(latest.values()))


def _keeping_weights() -> Evaluate:
    """A folded weight is a formula, which would else be computed again for each sample."""
    kept: dict[Node, Array] = {}
    room = _MOST_KEPT_BYTES

    def evaluate(node: Node, resolve: Resolve, operands: Sequence[Array]) -> Array:
        nonlocal room
        if node in kept:
            return kept[node]
        value = in_float32(node, resolve, operands)
        if isinstance(node.op, ops.Constant) and value.nbytes <= room:
            kept[node], room = value, room - value.nbytes
        return value

    return evaluate


def _as_far_as(graph: Graph, watched: Container[Node]) -> Graph:
    """Without what follows the last of those, such as the scores of a whole vocabulary."""
    last = max((n for n, node in enumerate(graph.nodes) if node in watched), default=-1)
    nodes = (x for n, x in enumerate(graph.nodes) if n <= last or isinstance(x.op, ops.Input))
    return replace(graph, nodes=tuple(nodes), outputs=())


def _observe(
    layers: Layers,
    sample: Sample,
    number: int,
    observers: dict[Hashable, RangeObserver],
    recipe: Recipe,
    evaluate: Evaluate,
) -> None:
    """Only the inputs of the modules that become integers have to be finite."""
    wanted = {x for x in layers.all if recipe.precision_of(x.module) in ("int8", "int4")}
    if not (recipe.int8_io or layers.watched or wanted):
        return
    activations = defaultdict(list)
    for activation in layers.names:
        activations[activation.node].append(activation)

    def look(node: Node, value: Array) -> Array:
        for activation in activations.get(node, ()):
            if (name := layers.names[activation]) not in observers:
                observers[name] = RangeObserver(activation.axis)
            if not observers[name].add(number, value):
                readers = [x.module for x in layers.readers.get(activation, ()) if x in wanted]
                if readers:
                    raise TensmithError(
                        f"it makes the input of {readers[0] or 'a layer'} infinite or NaN"
                    )
        return value

    def compute(node: Node, resolve: Resolve, operands: Sequence[Array]) -> Array:
        return look(node, evaluate(node, resolve, operands))

    graph = layers.graph if recipe.int8_io else _as_far_as(layers.graph, activations)
    with blaming(sample):
        inputs = list(map(look, graph.inputs, sample.inputs))
        tensors = [*inputs, *interpret(graph, inputs, compute)]
    for position, _ in float_io(layers.graph) if recipe.int8_io else ():
        observer = observers.setdefault((sample.entry, position), RangeObserver(None))
        observer.add(number, tensors[position])
