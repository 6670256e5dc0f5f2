"""The same bytes as another type. The lowest byte comes first, as on every CPU that we serve."""

import functools
from typing import Any

import numpy as np
import torch

from tensmith.core.dtypes import BOOL, PART, UINT8, DType
from tensmith.frontends.torch.aten.complex import imports_complex, pairs_of
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.frontends.torch.dtypes import dtype_of
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node


@imports("view.dtype")
@imports_complex("view.dtype")
def _reinterpret(g: Builder, x: Node, dtype: torch.dtype) -> Node:
    source, target = dtype_of(g.examples[0].dtype), dtype_of(dtype)
    if source == target:
        return x
    if target == BOOL:
        raise Unsupported(f"{source} cannot be viewed as {target}")
    x = pairs_of(g, x) if source in PART else g.cast(x, UINT8 if source == BOOL else source)
    if target in PART:
        return g.add(ops.AsComplex(), _as(g, x, PART[target], (*g.shape, 2)))
    return g.operand(_as(g, x, target, g.shape))


def _as(g: Builder, x: Node, dtype: DType, shape: Any) -> Node:
    old, new = (np.dtype(f"i{kind.itemsize}") for kind in (x.dtype, dtype))
    if old.itemsize > new.itemsize:
        words = g.term(g.reshape(_bitcast(g, x, old), (*x.shape, 1)))
        shifts = g.constant(np.arange(0, 8 * old.itemsize, 8 * new.itemsize, dtype=old))
        x = (words >> g.term(shifts)).to(new).value
    elif old.itemsize < new.itemsize:
        count, bits = new.itemsize // old.itemsize, 8 * old.itemsize
        rows = g.reshape(_bitcast(g, x, old), (*shape, count))
        pieces = (g.t(g.slice(rows, len(shape), n, 1), new) for n in range(count))
        shifted = ((piece & (1 << bits) - 1) << n * bits for n, piece in enumerate(pieces))
        x = functools.reduce(lambda a, b: a | b, shifted).value
    return g.reshape(_bitcast(g, x, dtype), shape)


def _bitcast(g: Builder, x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else g.add(ops.Bitcast(dtype), x)
