"""Quantises weights in groups of 32, and builds the products and lookups that read them."""

import math
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, Array
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.folding import before_widening
from tensmith.graph.ir import Node
from tensmith.graph.ops import PANEL
from tensmith.graph.ops.grouped import GROUP, WORDS, fields, pack_codes
from tensmith.quant.layers import Layer
from tensmith.runtime.threads import default_threads

_HEAD_RATIO = 12  # of outputs to inputs
_LEAST_IMPORTANCE = 0.01  # of an input, beside the mean: other data may use it
_BLOCK = 1 << 17  # weights at a time, which stay in the cache
# The codes that a group's extreme weight is tried at, counted from the lowest. Below it, that
# weight is clipped, and the others get finer steps.
_TRIALS = {
    4: (0, -0.9, -0.6, -0.3, 0.3, 0.6, 1),
    5: (0, -0.5, 0.5, 1),
    6: (0, -0.5, 0.5, 1),
    8: (1,),
}


@dataclass(frozen=True)
class GroupedWeights:
    """A weight is `(code - 2**(bits - 1)) * scale * factor`."""

    codes: Array
    scales: Array
    factors: Array  # for each output, a power of two that keeps its scales within float16's range

    @staticmethod
    def of(weights: Array, bits: int, importance: Array | None = None) -> "GroupedWeights":
        """From `[outputs, inputs]`. `importance` weighs each input's squared error."""
        outputs, groups = len(weights), -(-weights.shape[1] // GROUP)
        if importance is not None:
            importance = _whole_groups(importance[None], 1)
        height = max(1, _BLOCK // (groups * GROUP * PANEL)) * PANEL

        def quantised(top: int) -> tuple[Array, Array, Array]:
            block = _whole_groups(weights[top : top + height], PANEL)
            factor = _factors(block)
            return *_packed(*_search(block / factor, bits, importance), bits), factor.ravel()

        with ThreadPoolExecutor(default_threads()) as pool:
            blocks = list(pool.map(quantised, range(0, outputs, height)))
        codes, scales, factors = map(np.concatenate, zip(*blocks, strict=True))
        return GroupedWeights(codes, scales, factors[:outputs])

    @staticmethod
    def of_codes(q: Array, steps: Array, bits: int) -> "GroupedWeights":
        """From signed codes of `[outputs, groups, GROUP]`, and their scales."""
        factor, margins = _factors(steps.astype(FLOAT32)), ((0, -len(q) % PANEL), (0, 0), (0, 0))
        packed = _packed(np.pad(q, margins), np.pad(steps / factor, margins), bits)
        return GroupedWeights(*packed, factor.ravel())

    @property
    def bits(self) -> int:
        return int(self.codes.shape[2])

    def constants(self, g: GraphBuilder) -> tuple[Node, Node, Node]:
        return g.constant(self.codes), g.constant(self.scales), g.constant(self.factors)


def _factors(groups: Array) -> Array:
    exponents = np.frexp(np.abs(groups).max((1, 2), keepdims=True))[1]
    return np.asarray(np.ldexp(FLOAT32.type(1), (exponents - 14).clip(-126, None)))


def _packed(q: Array, steps: Array, bits: int) -> tuple[Array, Array]:
    scales = steps.astype(FLOAT16).reshape(-1, PANEL, q.shape[1]).swapaxes(1, 2)
    return pack_codes((q + (1 << bits - 1)).astype(UINT8), bits), scales


def choose_bits(layer: Layer, others: Sequence[Layer]) -> int:
    """For int4, which spends more bits where they buy the most.

    That is on small layers, such as those of keys and values that many heads share; and on the
    scores of a vocabulary, whose errors no later layer averages out.
    """
    if layer.source is None:
        return 4
    outputs, inputs = layer.weights.shape
    usual = statistics.median(math.prod(x.weights.shape) for x in others if x.source)
    return 6 if outputs >= _HEAD_RATIO * inputs or 2 * outputs * inputs <= usual else 4


def of_layer(layer: Layer, most_bits: int, inputs: Array | None) -> GroupedWeights:
    """`inputs` are rows that it has read in calibration."""
    weights = (before_widening(layer.weights) or layer.weights).read()
    if (bits := _exact_bits(weights)) and bits <= most_bits:
        return GroupedWeights.of(weights, bits)
    if inputs is None:
        return GroupedWeights.of(weights, most_bits)
    squares = np.square(inputs, dtype=FLOAT64).mean(0) + np.finfo(FLOAT32).tiny
    return GroupedWeights.of(weights, most_bits, squares / squares.mean() + _LEAST_IMPORTANCE)


def _exact_bits(weights: Array) -> int | None:
    """The fewest that hold the weights as they are, as for those of a GGUF file's Q4_0 or Q5_0."""

    def is_exact(rows: Array, bits: int) -> bool:
        block = _whole_groups(rows, 1)
        extreme = _extremes(block)
        steps = np.where(extreme == 0, 1, extreme / -(1 << bits - 1))
        return bool((_rounded(block, steps, bits) * steps == block).all())

    blocks = [weights[top : top + 4 * PANEL] for top in range(0, len(weights), 4 * PANEL)]
    return next((bits for bits in (4, 5) if all(is_exact(x, bits) for x in blocks)), None)


def _whole_groups(rows: Array, multiple: int) -> Array:
    margins = (0, -len(rows) % multiple), (0, -rows.shape[1] % GROUP)
    whole = np.pad(rows.astype(FLOAT32), margins)
    return whole.reshape(len(whole), -1, GROUP)


def _extremes(groups: Array) -> Array:
    """The weight of each that is farthest from zero. Its sign gets the longer side of the codes."""
    return np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1)


def _rounded(groups: Array, steps: Array, bits: int) -> Array:
    q = groups * np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
    return np.asarray(np.rint(q, out=q).clip(-(1 << bits - 1), (1 << bits - 1) - 1, out=q))


def _search(groups: Array, bits: int, importance: Array | None) -> tuple[Array, Array]:
    """Tries some roundings, fits each with its best scale, and keeps the least in error."""
    extreme, weighted = _extremes(groups), groups if importance is None else groups * importance
    steps, best = np.zeros_like(extreme), np.zeros_like(extreme)
    for trial in _TRIALS[bits]:
        q = _rounded(groups, extreme / FLOAT32.type(trial - (1 << bits - 1)), bits)
        along = np.einsum("ogk,ogk->og", q, weighted)[..., None]
        size = np.einsum("ogk,ogk->og", q, q if importance is None else q * importance)[..., None]
        fitted = along / np.maximum(size, np.finfo(FLOAT32).tiny)
        is_better = fitted * along > best * (1 + 1e-6)  # by how much of the squares it explains
        steps, best = np.where(is_better, fitted, steps), np.where(is_better, fitted * along, best)
    steps = steps.astype(FLOAT16).astype(FLOAT32)
    return _rounded(groups, steps, bits), steps


def quantised_rows(g: GraphBuilder, x: Node, bits: int) -> Node:
    return g.add(ops.QuantizeGroups(bits), g.pad(x, [(0, -x.shape[-1] % GROUP)]))


def product(g: GraphBuilder, rows: Node, codes: Node, scales: Node, factors: Node) -> Node:
    columns, bits = factors.shape[0], codes.shape[2]
    assert isinstance(columns, int) and isinstance(bits, int)
    return g.add(ops.GroupedMatMul(columns, bits), rows, codes, scales, factors)


def look_up(
    g: GraphBuilder, node: Node, index: Node, codes: Node, scales: Node, factors: Node
) -> Node:
    """The rows of a table, which `node` gathers, from the very weights that a product may read."""
    (_, groups, bits, _), steps = codes.shape, np.arange(GROUP)
    assert isinstance(node.op, ops.Gather) and isinstance(bits, int)
    index = g.reshape(index, (*index.shape, 1, 1))
    row = g.term(g.add(node.op, g.iota(factors.shape[0]), index))  # which checks and wraps it
    panel, lane, group = row.call("quotient", PANEL), row & PANEL - 1, g.iota(groups, 1)
    code = g.term(g.literal(-(1 << bits - 1), INT32))
    for plane in zip(*(fields(bits, step % WORDS) for step in range(GROUP)), strict=True):
        words = g.constant(np.array([x.word for x in plane], INT64))
        shifts = g.constant((steps // WORDS * 8 + [x.shift for x in plane]).astype(INT32))
        packed = g.term(g.take(codes, [panel.value, group, words, lane.value]))
        code = code + ((packed >> g.term(shifts) & (1 << plane[0].width) - 1) << plane[0].place)
    scale = g.term(g.cast(g.take(scales, [panel.value, group, lane.value]), FLOAT32))
    rows = (code.to(FLOAT32) * (scale * g.term(g.take(factors, [row.value])))).value
    whole = g.reshape(rows, (*node.shape[:-1], groups * GROUP))
    return g.slice(whole, node.rank - 1, 0, node.shape[-1])
