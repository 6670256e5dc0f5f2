"""Puts `Quantize` and `Dequantize` into a float graph, as a recipe says.

The result means what the narrow model computes. `passes/compute_on_codes.py` makes it fast.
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
from tensmith.graph.ir import Graph, Node, Op
from tensmith.graph.rewrite import rewrite
from tensmith.passes.pack_weights import is_depthwise
from tensmith.passes.quantised_values import Coded, Scale, known
from tensmith.quant import scales
from tensmith.quant.io import viewed
from tensmith.quant.layers import Activation, Layer, Layers, unpadded
from tensmith.quant.recipe import Recipe
from tensmith.quant.scales import LEVELS, Grid
from tensmith.quant.statistics import Statistics

_CODES = ops.Quantize(UINT8, 0, LEVELS)
# A few channels often reach far beyond the rest, and would leave those only a few codes. These
# shares of that imbalance move to the weights that read them. A fixed range takes less, because a
# channel that seemed narrow would be clipped on other data.
_FIXED_SHARE, _TOKEN_SHARE = 0.25, 0.35
_COARSE = ("int8", "bf16")


def quantise(
    graph: Graph,
    recipe: Recipe,
    machine: Machine,
    layers: Layers | None = None,
    inputs: Mapping[Node, Scale] | None = None,
) -> Graph:
    """`inputs` are those that will come as codes, which a layer can then read as they are."""
    if recipe.precision == "fp32" and not recipe.exceptions:
        return graph
    return rewrite(graph, _Quantiser(layers or Layers(graph), recipe, machine, inputs or {}).rule)


def precision_of(layer: Layer, layers: Layers, recipe: Recipe) -> str:
    """What a layer gets, which is float32 where the recipe's choice does not apply."""
    wanted, is_conv = recipe.precision_of(layer.module), isinstance(layer.node.op, ops.Conv)
    if wanted == "int8":
        is_calibrated = layer.source and layers.names[layer.source] in recipe.profiles
        return wanted if is_calibrated or not is_conv else "fp32"
    # With few channels for each output, words would be part empty. Only a large window repays that.
    channels, terms = layer.weights.shape[1], layer.weights[0].size
    return "fp32" if is_conv and channels < 4 and (channels == 1 or terms < 64) else wanted


class _Quantiser:
    def __init__(
        self, layers: Layers, recipe: Recipe, machine: Machine, inputs: Mapping[Node, Scale]
    ) -> None:
        self.layers, self.recipe, self.machine = layers, recipe, machine
        self.inputs = inputs
        self.chosen = {x.node: (x, precision_of(x, layers, recipe)) for x in layers.all}
        self.fixed = {
            layer
            for layer, precision in self.chosen.values()
            if precision == "int8" and not layer.by_token and self._profile(layer.source)
        }
        between = layers.stored_between(self.fixed)
        self.stored = {node: site for node, site in between.items() if self._profile(site)}
        self.new: dict[Node, Node] = {}
        self.codes: dict[tuple[Activation, str], Coded] = {}  # on a "grid" or by "token"
        self.halves: dict[Activation, Node] = {}
        self.biases: dict[Node, Array] = {}  # new ones, by the addition
        self.coarse: set[Node] = set()  # what comes from layers that round their activations
        self.grid, self.smoothing = functools.cache(self._grid), functools.cache(self._smoothing)

    def rule(self, g: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node:
        layer, precision = self.chosen.get(node, (None, "fp32"))
        if layer and precision != "fp32":
            result = self._lower(g, layer, precision, *operands)
        elif node in self.biases:
            result = g.apply("add", operands[0], g.constant(self.biases[node].astype(FLOAT32)))
        elif isinstance(node.op, ops.Attention) and self._may_round(node):
            result = g.add(replace(node.op, rounds=True), *operands)
        else:
            result = g.add(node.op, *operands)
        self.new[node] = result
        if precision in _COARSE if layer else not self.coarse.isdisjoint(node.operands):
            self.coarse.add(node)
        if site := self.stored.get(node):
            steps = g.constant(_along(self.grid(site).steps, site))
            result = self.new[node] = replace(self._on_grid(g, site), scale=steps).build(g)
        return result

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

    def _profile(self, site: Activation | None) -> Statistics | None:
        return self.recipe.profiles.get(self.layers.names.get(site)) if site else None

    def _lower(self, g: GraphBuilder, layer: Layer, precision: str, x: Node, other: Node) -> Node:
        op, weights = layer.node.op, layer.weights
        if layer.source is None:
            if precision == "bf16":
                return g.cast(g.add(op, g.constant(weights.astype(BFLOAT16)), other), FLOAT32)
            table = scales.to_fp8(weights) if precision == "fp8" else scales.to_int8(weights, False)
            return g.add(op, _dequantized(g, *table), other)
        assert isinstance(op, ops.Conv | ops.MatMul)
        if precision == "int8":
            return self._in_integers(g, layer, x)
        if precision == "fp8":
            return g.add(op, x, _dequantized(g, *_as_operand(op, *scales.to_fp8(weights))))
        if self.machine.has_dot(BFLOAT16):  # Without, rounding the activations would only cost.
            x = self._like(g, x, self._rounded(g, layer.source))
        return g.add(
            replace(op, sums=FLOAT32), x, g.constant(*_as_operand(op, weights.astype(BFLOAT16)))
        )

    def _in_integers(self, g: GraphBuilder, layer: Layer, x: Node) -> Node:
        """The product reads codes with one scale; its weights take those of the channels."""
        op, site, profile = layer.node.op, layer.source, self._profile(layer.source)
        assert site is not None
        factors: Array | None
        if layer in self.fixed:
            coded, factors = self._on_grid(g, site), self.grid(site).steps
        else:
            coded, factors = self._by_token(g, site), self.smoothing(site)
        weights = (
            layer.weights
            if factors is None
            else layer.weights * scales.by_input(layer.weights, factors)
        )
        inputs = profile.rows / factors if profile and layer in self.fixed else None
        codes, steps = scales.to_int8(weights, True, inputs)
        result = g.add(op, self._like(g, x, coded), _dequantized(g, *_as_operand(op, codes, steps)))
        if profile is None or factors is None:
            return result
        if layer in self.fixed:  # what rounding the weights loses, on average
            lost, usual = weights - codes * steps, profile.mean
        else:  # what was taken out of the tokens
            lost, usual = weights, profile.centre
        terms = lost * scales.by_input(layer.weights, (usual / factors).astype(FLOAT32))
        correction = terms.sum(tuple(range(1, terms.ndim)), FLOAT64)
        correction = correction.reshape(-1, *(1,) * (terms.ndim - 2))
        bias = correction + (known(layer.bias.operands[1]) if layer.bias else 0)
        if layer in self.fixed:
            bias = _in_whole_steps(bias, steps.reshape(correction.shape), codes)
        if layer.bias:
            self.biases[layer.bias] = bias
            return result
        return g.apply("add", result, g.constant(bias.astype(FLOAT32)))

    def _like(self, g: GraphBuilder, x: Node, source: Coded | Node) -> Node:
        """A product's source, padded or flattened as its operand `x` is."""
        inner = source.codes if isinstance(source, Coded) else source
        g.follow(x.after)
        if isinstance(x.op, ops.Pad) and x.shape != inner.shape:
            value = source.build(g) if isinstance(source, Coded) else source
            fill = g.constant(np.zeros((), BFLOAT16)) if value.dtype == BFLOAT16 else x.operands[1]
            return g.add(x.op, value, fill)
        if not isinstance(source, Coded):
            return g.reshape(source, x.shape)
        if x.shape == inner.shape:
            return source.build(g)
        scale, zero = (g.reshape(y, (*x.shape[:-1], 1)) for y in (source.scale, source.zero))
        return Coded(g.reshape(inner, x.shape), scale, zero).build(g)

    def _rounded(self, g: GraphBuilder, site: Activation) -> Node:
        if site not in self.halves:
            self.halves[site] = g.apply("to_bf16", self.new[site.node])
        return self.halves[site]

    def _grid(self, site: Activation) -> Grid:
        node, profile = site.node, self._profile(site)
        assert profile is not None
        if scale := self.inputs.get(viewed(node)):
            return Grid(np.full(profile.low.shape, scale.step, FLOAT32), scale.zero + 128)
        if isinstance(node.op, ops.Pool) and node.op.function == "maximum":
            source = self.stored.get(unpadded(node.operands[0], -np.inf))
            if source and source.axis == site.axis:
                return self.grid(source)
        top = known(node.operands[1]) if node.op == ops.Elementwise("minimum") else None
        ceiling = float(top.max()) if top is not None and top.max() > 0 else math.inf
        readers = (layer.node for layer in self.layers.readers.get(site, ()))
        # Weights that read one channel each can take all of it.
        is_free = all(is_depthwise(x.op, x.operands[1]) for x in readers)
        return scales.choose_grid(profile, 1 if is_free else _FIXED_SHARE, ceiling)

    def _on_grid(self, g: GraphBuilder, site: Activation) -> Coded:
        """With a scale of 1."""
        if (site, "grid") not in self.codes:
            grid = self.grid(site)
            multiplier, zero = g.constant(_along(1 / grid.steps, site)), g.literal(grid.zero, INT32)
            with _quantising(g, site.node in self.stored):
                codes = g.add(_CODES, self.new[site.node], multiplier, zero)
            self.codes[site, "grid"] = Coded(codes, g.literal(1, FLOAT32), zero)
        return self.codes[site, "grid"]

    def _smoothing(self, site: Activation) -> Array | None:
        """What each channel of a token is divided by. One with large weights gets finer steps."""
        if (profile := self._profile(site)) is None:
            return None
        peaks = np.maximum(profile.high - profile.centre, profile.centre - profile.low)
        readers = (layer.weights for layer in self.layers.readers[site])
        sizes = np.sqrt(sum(np.einsum("oc,oc->c", weights, weights) for weights in readers))
        ratios = scales.imbalance(peaks) / scales.imbalance(sizes)
        return np.asarray(ratios**_TOKEN_SHARE, FLOAT32)

    def _by_token(self, g: GraphBuilder, site: Activation) -> Coded:
        if (site, "token") not in self.codes:
            x = g.term(self.new[site.node])
            profile, factors = self._profile(site), self.smoothing(site)
            with _quantising(g, False):
                if profile and factors is not None:
                    x = (x - g.term(g.constant(profile.centre))) * g.term(g.constant(1 / factors))
                self.codes[site, "token"] = _by_row(g, x)
        return self.codes[site, "token"]


def _in_whole_steps(bias: Array, steps: Array, codes: Array) -> Array:
    """So that it can start the integer sums. One code of an input moves those by many steps.

    That is not so where all weights are zero, and the bias is the whole result.
    """
    has_weights = codes.reshape(len(codes), -1).any(1).reshape(steps.shape)
    return np.where(has_weights, np.rint(bias / steps) * steps, bias)


def _by_row(g: GraphBuilder, x: Term) -> Coded:
    """Each row gets the range that it has at run time, so none depends on another."""
    low, high = (g.term(g.reduce(f, x.value, [x.value.rank - 1])) for f in ("minimum", "maximum"))
    low = low.call("at_most", 0)
    # A row with a NaN or an infinity has such a step, which spoils all of its results.
    step = ((high.call("at_least", 0) - low) / LEVELS).call("at_least", scales.SMALLEST_SCALE)
    zero = g.cast(g.add(_CODES, (-low).value, (1 / step).value, g.literal(0, INT32)), INT32)
    codes = g.add(replace(_CODES, meets_nan=False), x.value, (1 / step).value, zero)
    return Coded(codes, step.value, zero)


@contextmanager
def _quantising(g: GraphBuilder, is_part_of_producer: bool) -> Iterator[None]:
    """Work that the model does not have gets an origin of its own, and serves all readers."""
    origins, after = g.origins, g.after
    if not is_part_of_producer:
        g.origins, g.after = (replace(origins[0], op="quantize"),), ()
    yield
    g.origins, g.after = origins, after


def _along(values: Array, site: Activation) -> Array:
    """One for each channel, shaped to broadcast."""
    return values.reshape(-1, *(1,) * (site.node.rank - 2) * (site.axis == 1))


def _as_operand(op: Op, *arrays: Array) -> tuple[Array, ...]:
    return arrays if isinstance(op, ops.Conv) else tuple(array.T for array in arrays)


def _dequantized(g: GraphBuilder, codes: Array, steps: Array) -> Node:
    return Coded(g.constant(codes), g.constant(steps), g.literal(0, INT32)).build(g)
