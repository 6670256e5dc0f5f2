"""Gives a 3x3 convolution to Winograd's algorithm, where that is clearly faster.

    conv(x, w)   ->   winograd_conv(x, spread(w))

F(2x2, 3x3) takes 16 multiplications for four pixels, not 36, but 16 weights for each 9. It is
as accurate as plain sums, and exact on small integers. F(4x4, 3x3) would save more, but in floats
it errs two to five times as much. Bytes lose nothing by it, and take it.
"""

import math

import numpy as np

from tensmith.core.constants import derive, holds
from tensmith.core.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from tensmith.core.machine import Machine
from tensmith.core.symbolic import typical
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.rewrite import rewrite
from tensmith.passes.pack_weights import panels

_WINDOW = ops.Window((3, 3), (1, 1), (1, 1))
_MIXING = np.kron(*[ops.WinogradConv.SPREAD] * 2)
_TILES_PER_WEIGHT = 24  # With fewer, a core waits for weights to come from memory.
_TILES_PER_LIVE_WEIGHT = 128  # which is transformed at each call, as in training
_TRANSFORM_COST = 10  # of an input or an output channel, in channels of the product
_LEAST_GAIN = 1.3
# For bytes with AVX2, in cycles: of a plain pixel, and of a tile, for each pair of channels; of a
# tile's transforms, for each input and each output channel; and of that of a pair's weights.
_PIXEL_CYCLES, _TILE_CYCLES = 0.3, 1.3
_INPUT_CYCLES, _OUTPUT_CYCLES, _WEIGHT_CYCLES = 7, 14, 4
_TILES_PER_TASK = 50  # about, each of which transforms the weights
_LEAST_INTEGER_GAIN = 1.1


def choose_winograd(graph: Graph, machine: Machine) -> Graph:
    """The choice is the same for every CPU with vectors, so that they share their weights."""

    def choose(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        groups = node.op.groups if isinstance(node.op, ops.Conv) else 1
        if node.op != ops.Conv(_WINDOW, groups) or node.dtype != FLOAT32 or not _pays(node, groups):
            return None
        x, weights = operands
        outputs, inputs = map(typical, weights.shape[:2])
        if groups > 1 and outputs // groups % (2 * ops.PANEL):  # A task would straddle two.
            return None
        if not isinstance(weights.op, ops.Constant):
            if _tiles(node) < _TILES_PER_LIVE_WEIGHT:
                return None
            taps = builder.reshape(builder.permute(weights, (2, 3, 1, 0)), (9, inputs * outputs))
            mixed = builder.add(ops.MatMul(), builder.constant(_MIXING.astype(FLOAT32)), taps)
            spread = builder.reshape(mixed, (4, 4, inputs, outputs))
        elif holds(_stays_finite, weights.op.data):
            shape = 4, 4, inputs, outputs
            spread = builder.constant(derive(_transformed, FLOAT32, shape, weights.op.data))
        else:
            return None
        packed = panels(builder, spread, 2)
        return builder.add(ops.WinogradConv(_WINDOW, groups, outputs // groups), x, packed)

    return graph if machine.is_scalar else rewrite(graph, choose)


def choose_integer_winograd(graph: Graph, machine: Machine) -> Graph:
    """For a CPU whose products of int16s are as fast as those of bytes. No result changes."""

    def choose(builder: GraphBuilder, node: Node, operands: tuple[Node, ...]) -> Node | None:
        op = node.op
        if not isinstance(op, ops.PackedConv) or op.window != _WINDOW:
            return None
        x, weights = operands
        if (x.dtype, node.dtype) != (UINT8, INT32) or not isinstance(weights.op, ops.Constant):
            return None
        if not (_pays_in_integers(node, op.groups) and holds(_has_small_sums, weights.op.data)):
            return None
        return builder.add(
            ops.IntegerWinogradConv(_WINDOW, op.groups, op.columns, op.narrow), *operands
        )

    suits = "dot_s16" in machine.extras and not machine.has_dot(UINT8)
    return rewrite(graph, choose) if suits else graph


def _has_small_sums(packed: Array) -> bool:
    weights = np.ascontiguousarray(packed)[..., None].view(INT8)
    ends = (side(weights, 0).sum((2, 3, 4, 6), INT32) for side in (np.maximum, np.minimum))
    return all(255 * int(np.abs(x).max()) <= ops.IntegerWinogradConv.LARGEST_SUM for x in ends)


def _pays_in_integers(node: Node, groups: int) -> bool:
    images, outputs, height, width = (max(1, typical(extent)) for extent in node.shape)
    inputs, outputs = (max(1, typical(n) // groups) for n in (node.operands[0].shape[1], outputs))
    tiles = _tiles(node, 4)
    padded = math.ceil(inputs / 32) * 32  # to whole vectors of bytes
    each = _TILE_CYCLES + (_INPUT_CYCLES * padded + _OUTPUT_CYCLES * outputs) / (inputs * outputs)
    cycles = tiles * each + _WEIGHT_CYCLES * math.ceil(tiles / _TILES_PER_TASK)
    return _PIXEL_CYCLES * images * height * width > _LEAST_INTEGER_GAIN * cycles


def _transformed(weights: Array) -> Array:
    mixed = _MIXING @ weights.T.swapaxes(0, 1).reshape(9, -1)
    return np.asarray(mixed, FLOAT32).reshape(4, 4, *weights.shape[1::-1])


def _stays_finite(weights: Array) -> bool:
    """The transform makes no weight over 9/4 of the largest."""
    return bool(np.isfinite(3 * np.abs(weights).max(initial=0)))


def _tiles(node: Node, side: int = 2) -> int:
    images, _, height, width = (max(1, typical(extent)) for extent in node.shape)
    return images * math.ceil(height / side) * math.ceil(width / side)


def _pays(node: Node, groups: int) -> bool:
    images, outputs, height, width = (max(1, typical(extent)) for extent in node.shape)
    inputs, outputs = (max(1, typical(n) // groups) for n in (node.operands[0].shape[1], outputs))
    tiles = max(_tiles(node), _TILES_PER_WEIGHT)
    overhead = 1 + _TRANSFORM_COST / inputs + _TRANSFORM_COST / outputs
    return 9 * images * height * width > _LEAST_GAIN * 16 * tiles * overhead
