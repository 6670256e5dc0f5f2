"""Interprets a graph quickly, by computing its heavy operators in float32.

Calibration runs on this, so it needs no build, and gives the same scales for every instruction set.
"""

from collections.abc import Sequence

import numpy as np

from tensmith.core.dtypes import FLOAT32, Array
from tensmith.graph import ops
from tensmith.graph.interpreter import by_definition
from tensmith.graph.ir import Node, Resolve

_BLOCK = 1 << 15  # elements that stay in the cache through a chain of NumPy's functions
# erf(x) = 1 - t * polynomial(t) * exp(-x^2) within 1.5e-7, for t = 1 / (1 + _ERF_SLOPE * x) and
# x >= 0. This is formula 7.1.26 of Abramowitz and Stegun.
_ERF_SLOPE = 0.3275911
_ERF_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def in_float32(node: Node, resolve: Resolve, operands: Sequence[Array]) -> Array:
    """Integer sums go through float32 too, which is close enough to tell their error."""
    is_float = node.dtype == FLOAT32 or getattr(node.op, "sums", None) is not None
    is_empty = not isinstance(node.op, ops.Result) and not all(x.size for x in operands)
    match node.op if is_float and not is_empty else None:
        case ops.Elementwise("fma"):
            return np.asarray(operands[0] * operands[1] + operands[2])
        case ops.Elementwise("erf"):
            blocks = np.array_split(operands[0].reshape(-1), -(-operands[0].size // _BLOCK))
            return np.concatenate(list(map(_erf, blocks))).reshape(operands[0].shape)
        case ops.MatMul():
            a, b = (x.astype(FLOAT32, copy=False) for x in operands)
            return np.asarray(a @ b).astype(node.dtype, copy=False)
        case ops.Attention() as attention:
            return attention.computed_in(FLOAT32, *operands)
        case ops.Conv() as op:
            x, weights = (x.astype(FLOAT32, copy=False) for x in operands)
            return _convolve(op, x, weights).astype(node.dtype, copy=False)
    return by_definition(node, resolve, operands)


def _erf(x: Array) -> Array:
    t = 1 / (1 + _ERF_SLOPE * np.abs(x))
    tail = np.zeros_like(x)
    for coefficient in _ERF_POLYNOMIAL:
        tail += coefficient
        tail *= t
    return np.asarray(np.copysign(1 - tail * np.exp(-x * x), x))


def _convolve(op: ops.Conv, x: Array, weights: Array) -> Array:
    """By im2col and one GEMM."""
    taps = [under for _, under in op.window.slide(x)]
    patches = np.stack(taps, 2) if len(taps) > 1 else taps[0]
    rows = weights.reshape(op.groups, len(weights) // op.groups, -1)
    sums = rows @ patches.reshape(len(x), op.groups, rows.shape[-1], -1)
    return np.asarray(sums).reshape(len(x), len(weights), *taps[0].shape[2:])
