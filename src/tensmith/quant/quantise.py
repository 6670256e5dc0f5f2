"""Puts `Quantize` and `Dequantize` into a float graph, as a recipe says.

The result means what the quantised model computes. `passes/lower_to_integers.py` makes it fast.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, UINT8, Array
from tensmith.core.machine import Machine
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.folding import are_same, folded, transposed
from tensmith.graph.ir import Graph, Node, Op
from tensmith.graph.program import Entry
from tensmith.graph.rewrite import rewrite
from tensmith.passes.pack_weights import fills_words, is_depthwise
from tensmith.passes.quantised_values import Quantised, Scale, known
from tensmith.quant import groups, scales
from tensmith.quant.io import viewed
from tensmith.quant.layers import Activation, Layer, Layers, unpadded
from tensmith.quant.recipe import Recipe
from tensmith.quant.scales import LEVELS, QParams
from tensmith.quant.statistics import Statistics

_TO_UINT8 = ops.Quantize(UINT8, 0, LEVELS)
# A few channels often reach far beyond the rest, and would leave those only a few levels. These
# shares of that imbalance move to the weights that read them. A fixed range takes less, because a
# channel that seemed narrow would be clipped on other data.
_FIXED_SHARE, _TOKEN_SHARE = 0.25, 0.35
_COARSE = ("int8", "bf16")


def quantise(
    entry: Entry,
    recipe: Recipe,
    machine: Machine,
    layers: Layers | None = None,
    inputs: Mapping[Node, Scale] | None = None,
) -> Graph:
    """`inputs` are those that will come quantised, which a layer can then read as they are."""
    if recipe.precision == "fp32" and not recipe.exceptions:
        return entry.graph
    rewriter = _Rewriter(layers or Layers(entry), recipe, machine, inputs or {})
    return rewrite(entry.graph, rewriter.rule)


def precision_of(layer: Layer, layers: Layers, recipe: Recipe) -> str:
    """What a layer gets, which is float32 where the recipe's choice does not apply."""
    wanted, is_conv = recipe.precision_of(layer.module), isinstance(layer.node.op, ops.Conv)
    if recipe.is_grouped(wanted):
        return "fp32" if is_conv else wanted
    if wanted == "int8":
        is_calibrated = layer.source and layers.names.get(layer.source) in recipe.statistics
        return wanted if is_calibrated or not is_conv else "fp32"
    return "fp32" if is_conv and not fills_words(layer.weights.shape) else wanted


class _Rewriter:
    def __init__(
        self, layers: Layers, recipe: Recipe, machine: Machine, inputs: Mapping[Node, Scale]
    ) -> None:
        self.layers, self.recipe, self.machine = layers, recipe, machine
        self.inputs = inputs
        self.chosen = {x.node: (x, precision_of(x, layers, recipe)) for x in layers.all}
        self.fixed = {
            layer
            for layer, precision in self.chosen.values()
            if precision == "int8" and not layer.by_token and self._stats(layer.source)
            if not recipe.int8_in_groups
        }
        between = layers.stored_between(self.fixed)
        self.stored = {node: source for node, source in between.items() if self._stats(source)}
        self.new: dict[Node, Node] = {}
        self.quantised: dict[tuple[Activation, str], Quantised] = {}  # "static" or "dynamic"
        self.halves: dict[Activation, Node] = {}
        self.grouped: dict[Layer, tuple[int, tuple[Node, Node, Node]]] = {}  # with their bits
        self.rows: dict[tuple[Node, int], Node] = {}  # in groups, for weights of so many bits
        self.biases: dict[Node, Array] = {}  # new ones, by the addition
        self.coarse: set[Node] = set()  # what comes from layers that round their activations
        self.qparams = functools.cache(self._qparams)
        self.smoothing = functools.cache(self._smoothing)
        self.in_bytes = functools.cache(self._in_bytes)

    def rule(self, g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node:
        layer, precision = self.chosen.get(node, (None, "fp32"))
        if layer and self.recipe.is_grouped(precision):
            result = self._in_groups(g, layer, precision, *operands)
        elif layer and precision != "fp32":
            result = self._lower(g, layer, precision, *operands)
        elif node in self.biases:
            result = g.apply("add", operands[0], g.constant(self.biases[node].astype(FLOAT32)))
        elif isinstance(node.op, ops.Attention) and self._may_round(node):
            result = g.add(replace(node.op, rounds=True), *operands)
        elif isinstance(node.op, ops.Control) and node.op.graphs:
            result = g.add(node.op.with_graphs(self._inside), *operands)
        else:
            result = g.add(node.op, *operands)
        self.new[node] = result
        if precision in _COARSE if layer else not self.coarse.isdisjoint(node.operands):
            self.coarse.add(node)
        if source := self.stored.get(node):
            steps = g.constant(_along(self.qparams(source).steps, source))
            result = self.new[node] = replace(self._static(g, source), scale=steps).build(g)
        return result

    def _inside(self, body: Graph) -> Graph:
        layers = self.layers.inner[body]
        return quantise(layers.entry, replace(self.recipe, statistics={}), self.machine, layers)

    def _may_round(self, attention: Node) -> bool:
        """It follows the layers that feed it, but one query would not repay rounding many keys."""
        queries, keys, values = attention.operands[:3]
        return (
            self.machine.has_dot(BFLOAT16)
            and self.coarse.issuperset((queries, keys, values))
            and not self.recipe.keeps_float(attention.origins[0].module)
            and queries.shape[-1] % 2 == 0
            and (queries.shape[-2] != 1 or keys.shape[-2] == 1)
        )

    def _stats(self, source: Activation | None) -> Statistics | None:
        return self.recipe.statistics.get(self.layers.names.get(source)) if source else None

    def _lower(self, g: GraphBuilder, layer: Layer, precision: str, x: Node, other: Node) -> Node:
        op, halves = (
            layer.node.op,
            folded(ops.Cast(BFLOAT16), layer.weights) if precision == "bf16" else None,
        )
        if layer.source is None:
            if halves:
                return g.cast(g.add(op, g.constant(halves), other), FLOAT32)
            return self._look_up(g, layer, precision, other)
        assert isinstance(op, ops.Conv | ops.MatMul)
        if precision == "int8":
            return self._in_integers(g, layer, x)
        if halves is None:
            return g.add(op, x, _dequantized(g, *_as_operand(op, *self.in_bytes(layer))))
        if self.machine.has_dot(BFLOAT16):  # Without, rounding the activations would only cost.
            x = self._like(g, x, self._rounded(g, layer.source))
        weights = halves if isinstance(op, ops.Conv) else transposed(halves)
        return g.add(replace(op, sums=FLOAT32), x, g.constant(weights))

    def _in_groups(
        self, g: GraphBuilder, layer: Layer, precision: str, x: Node, index: Node
    ) -> Node:
        owner = layer if layer.source else self._owner(layer, precision)
        if owner not in self.grouped:
            stats = self._stats(owner.source)
            bits = 8 if precision == "int8" else groups.choose_bits(owner, self.layers.all)
            weights = groups.of_layer(owner, bits, stats.rows if stats else None)
            self.grouped[owner] = weights.bits, weights.constants(g)
        bits, constants = self.grouped[owner]
        if layer.source is None:
            return groups.look_up(g, layer.node, index, *constants)
        source = self.new[layer.source.node]
        if (source, bits) not in self.rows:
            with _quantising(g, False):
                self.rows[source, bits] = groups.quantised_rows(g, source, bits)
        g.follow(x.after)
        return g.reshape(groups.product(g, self.rows[source, bits], *constants), layer.node.shape)

    def _owner(self, table: Layer, precision: str) -> Layer:
        """A table that is tied to a product reads that one's bytes, so that they stand once."""
        products = (x for x, own in self.chosen.values() if x.source and own == precision)
        return next((x for x in products if are_same(x.weights, table.weights)), table)

    def _look_up(self, g: GraphBuilder, table: Layer, precision: str, index: Node) -> Node:
        owner = self._owner(table, precision)
        rows = g.add(table.node.op, _dequantized(g, *self.in_bytes(owner)), index)
        factors = self._factors(owner) if precision == "int8" else None
        return rows if factors is None else g.apply("multiply", rows, g.constant(1 / factors))

    def _factors(self, layer: Layer) -> Array | None:
        """What each channel of its input is divided by, and so its weights multiplied by."""
        if layer.source is None:
            return None
        return (
            self.qparams(layer.source).steps
            if layer in self.fixed
            else self.smoothing(layer.source)
        )

    def _scaled(self, layer: Layer) -> Array:
        weights, factors = layer.weights.read(), self._factors(layer)
        return weights if factors is None else weights * scales.by_input(weights, factors)

    def _in_bytes(self, layer: Layer) -> tuple[Array, Array]:
        """Its quantised weights, and their scales."""
        if self.chosen[layer.node][1] == "fp8":
            return scales.to_fp8(layer.weights.read())
        stats = self._stats(layer.source)
        inputs = stats.rows / self._factors(layer) if stats and layer in self.fixed else None
        return scales.to_int8(self._scaled(layer), layer.source is not None, inputs)

    def _in_integers(self, g: GraphBuilder, layer: Layer, x: Node) -> Node:
        """The product reads activations with one scale; its weights take those of the channels."""
        op, source, stats = layer.node.op, layer.source, self._stats(layer.source)
        assert source is not None
        quantised = (self._static if layer in self.fixed else self._dynamic)(g, source)
        factors, (q, steps) = self._factors(layer), self.in_bytes(layer)
        result = g.add(op, self._like(g, x, quantised), _dequantized(g, *_as_operand(op, q, steps)))
        if stats is None or factors is None:
            return result
        weights = self._scaled(layer)
        if layer in self.fixed:  # what rounding the weights loses, on average
            lost, usual = weights - q * steps, stats.mean
        else:  # what was taken out of the tokens
            lost, usual = weights, stats.centre
        terms = lost * scales.by_input(weights, (usual / factors).astype(FLOAT32))
        correction = terms.sum(tuple(range(1, terms.ndim)), FLOAT64)
        correction = correction.reshape(-1, *(1,) * (terms.ndim - 2))
        bias = correction + (known(layer.bias.operands[1]) if layer.bias else 0)
        if layer in self.fixed:
            bias = _in_whole_steps(bias, steps.reshape(correction.shape), q)
        if layer.bias:
            self.biases[layer.bias] = bias
            return result
        return g.apply("add", result, g.constant(bias.astype(FLOAT32)))

    def _like(self, g: GraphBuilder, x: Node, source: Quantised | Node) -> Node:
        """A product's source, padded or flattened as its operand `x` is."""
        inner = source.q if isinstance(source, Quantised) else source
        g.follow(x.after)
        if isinstance(x.op, ops.Pad) and x.shape != inner.shape:
            value = source.build(g) if isinstance(source, Quantised) else source
            fill = g.constant(np.zeros((), BFLOAT16)) if value.dtype == BFLOAT16 else x.operands[1]
            return g.add(x.op, value, fill)
        if not isinstance(source, Quantised):
            return g.reshape(source, x.shape)
        if x.shape == inner.shape:
            return source.build(g)
        scale, zero = (g.reshape(y, (*x.shape[:-1], 1)) for y in (source.scale, source.zero))
        return Quantised(g.reshape(inner, x.shape), scale, zero).build(g)

    def _rounded(self, g: GraphBuilder, source: Activation) -> Node:
        if source not in self.halves:
            self.halves[source] = g.apply("to_bf16", self.new[source.node])
        return self.halves[source]

    def _qparams(self, source: Activation) -> QParams:
        node, stats = source.node, self._stats(source)
        assert stats is not None
        if scale := self.inputs.get(viewed(node)):
            return QParams(np.full(stats.low.shape, scale.step, FLOAT32), scale.zero + 128)
        if isinstance(node.op, ops.Pool) and node.op.function == "maximum":
            pooled = self.stored.get(unpadded(node.operands[0], -np.inf))
            if pooled and pooled.axis == source.axis:
                return self.qparams(pooled)
        top = known(node.operands[1]) if node.op == ops.Elementwise("minimum") else None
        ceiling = float(top.max()) if top is not None and top.max() > 0 else math.inf
        readers = (layer.node for layer in self.layers.readers.get(source, ()))
        # Weights that read one channel each can take all of it.
        is_free = all(is_depthwise(x.op, x.operands[1]) for x in readers)
        return scales.choose_qparams(stats, 1 if is_free else _FIXED_SHARE, ceiling)

    def _static(self, g: GraphBuilder, source: Activation) -> Quantised:
        """With a scale of 1."""
        if (source, "static") not in self.quantised:
            qparams = self.qparams(source)
            multiplier, zero = (
                g.constant(_along(1 / qparams.steps, source)),
                g.literal(qparams.zero, INT32),
            )
            with _quantising(g, source.node in self.stored):
                q = g.add(_TO_UINT8, self.new[source.node], multiplier, zero)
            self.quantised[source, "static"] = Quantised(q, g.literal(1, FLOAT32), zero)
        return self.quantised[source, "static"]

    def _smoothing(self, source: Activation) -> Array | None:
        """What each channel of a token is divided by. One with large weights gets finer steps."""
        if (stats := self._stats(source)) is None:
            return None
        peaks = np.maximum(stats.high - stats.centre, stats.centre - stats.low)
        readers = (layer.weights.read() for layer in self.layers.readers[source])
        sizes = np.sqrt(sum(np.einsum("oc,oc->c", weights, weights) for weights in readers))
        ratios = scales.imbalance(peaks) / scales.imbalance(sizes)
        return np.asarray(ratios**_TOKEN_SHARE, FLOAT32)

    def _dynamic(self, g: GraphBuilder, source: Activation) -> Quantised:
        if (source, "dynamic") not in self.quantised:
            x = g.term(self.new[source.node])
            stats, factors = self._stats(source), self.smoothing(source)
            with _quantising(g, False):
                if stats and factors is not None:
                    x = (x - g.term(g.constant(stats.centre))) * g.term(g.constant(1 / factors))
                self.quantised[source, "dynamic"] = _by_row(g, x)
        return self.quantised[source, "dynamic"]


def _in_whole_steps(bias: Array, steps: Array, q: Array) -> Array:
    """So that it can start the integer sums. One level of an input moves those by many steps.

    That is not so where all weights are zero, and the bias is the whole result.
    """
    has_weights = q.reshape(len(q), -1).any(1).reshape(steps.shape)
    return np.where(has_weights, np.rint(bias / steps) * steps, bias)


def _by_row(g: GraphBuilder, x: Term) -> Quantised:
    """Each row gets the range that it has at run time, so none depends on another."""
    low, high = (g.term(g.reduce(f, x.value, [x.value.rank - 1])) for f in ("minimum", "maximum"))
    low = low.call("at_most", 0)
    # A row with a NaN or an infinity has such a step, which spoils all of its results.
    step = ((high.call("at_least", 0) - low) / LEVELS).call("at_least", scales.SMALLEST_SCALE)
    zero = g.cast(g.add(_TO_UINT8, (-low).value, (1 / step).value, g.literal(0, INT32)), INT32)
    q = g.add(replace(_TO_UINT8, meets_nan=False), x.value, (1 / step).value, zero)
    return Quantised(q, step.value, zero)


@contextmanager
def _quantising(g: GraphBuilder, is_part_of_producer: bool) -> Iterator[None]:
    """Work that the model does not have gets an origin of its own, and serves all readers."""
    origins, after = g.origins, g.after
    if not is_part_of_producer:
        g.origins, g.after = (replace(origins[0], op="quantize"),), ()
    yield
    g.origins, g.after = origins, after


def _along(values: Array, source: Activation) -> Array:
    """One for each channel, shaped to broadcast."""
    return values.reshape(-1, *(1,) * (source.node.rank - 2) * (source.axis == 1))


def _as_operand(op: Op, *arrays: Array) -> tuple[Array, ...]:
    return arrays if isinstance(op, ops.Conv) else tuple(array.T for array in arrays)


def _dequantized(g: GraphBuilder, q: Array, steps: Array) -> Node:
    return Quantised(g.constant(q), g.constant(steps), g.literal(0, INT32)).build(g)
