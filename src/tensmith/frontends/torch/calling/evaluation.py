"""Interprets a graph quickly, by leaving its heavy operators to PyTorch.

Calibration runs on this, so it needs no build, and gives the same scales for every instruction set.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tensmith.core.dtypes import FLOAT32, Array
from tensmith.graph import ops
from tensmith.graph.interpreter import by_definition
from tensmith.graph.ir import Node, Resolve

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in ("add", "multiply", "maximum", "minimum", "erf", "tanh")
    },
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
}


def by_pytorch(node: Node, resolve: Resolve, operands: Sequence[Array]) -> Array:
    """Integer sums go through float32, which is close enough to tell their error."""
    function = _function_for(node)
    if function is None or not all(x.size for x in operands):
        return by_definition(node, resolve, operands)
    with warnings.catch_warnings(), torch.autocast("cpu", enabled=False):
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        result: Array = function(*map(_tensor, operands)).numpy()
    return result.astype(node.dtype, copy=False)


def _tensor(array: Array) -> Tensor:
    array = np.asarray(array, FLOAT32)
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


def _function_for(node: Node) -> Callable[..., Any] | None:
    op = node.op
    if node.dtype != FLOAT32 and getattr(op, "sums", None) is None:
        return None
    match op:
        case ops.Elementwise(function):
            return _FUNCTIONS.get(function)
        case ops.MatMul():
            return torch.matmul
        case ops.Conv(window, groups) if len(window.size) <= 3:
            convolve = (F.conv1d, F.conv2d, F.conv3d)[len(window.size) - 1]
            return lambda x, w: convolve(x, w, None, window.stride, 0, window.dilation, groups)
        case ops.Attention(scale, rounds=False):
            return partial(F.scaled_dot_product_attention, scale=scale)
    return None
