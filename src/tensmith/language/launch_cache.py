"""Caches argument checks for launches that differ only in their grid and arrays' addresses.

Reading a launch's arguments afresh takes as long as a kernel that moves a megabyte.
"""

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensmith.language.arguments import torch_type
from tensmith.language.dtypes import ElementType
from tensmith.language.grids import extents_of
from tensmith.language.source import JitFunction, KernelSource
from tensmith.language.variant import Prepared, is_interpreting

_MAX_KEPT = 256


class _CachedLaunch(NamedTuple):
    prepared: Prepared
    positions: Sequence[int]  # of the arrays, among the arguments as they were given
    names: Sequence[str]  # of those arguments
    defaults: dict[str, Any]  # the others


class LaunchCache:
    """The cached launches of one kernel. `args` and `kwargs` are as the user gave them."""

    def __init__(self, source: KernelSource) -> None:
        self._source = source
        self._kept: dict[Hashable, _CachedLaunch] = {}

    def run(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Runs the launch from the cache, and returns False on a miss."""
        values, torch = (*args, *kwargs.values()), sys.modules.get("torch")
        cached = self._kept.get(_cache_key(values, kwargs))
        if cached is None or is_interpreting() or (torch and torch.compiler.is_exporting()):
            return False
        prepared, positions, names, defaults = cached
        named = defaults | dict(zip(names, values, strict=True)) if callable(grid) else {}
        extents = extents_of(self._source.name, grid, named, torch_type("SymInt"))
        return all(extents) and prepared.run(extents, [values[position] for position in positions])

    def remember(
        self,
        prepared: Prepared,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        named: Mapping[str, Any],
        arrays: Sequence[Any],
    ) -> None:
        """Caches a launch if each array was given exactly once. `named` includes the defaults."""
        values, names = (*args, *kwargs.values()), [*self._source.parameters[: len(args)], *kwargs]
        positions = [[n for n, x in enumerate(values) if x is array] for array in arrays]
        if (key := _cache_key(values, kwargs)) and all(len(found) == 1 for found in positions):
            if len(self._kept) >= _MAX_KEPT:
                self._kept.clear()
            defaults = {name: x for name, x in named.items() if name not in names}
            self._kept[key] = _CachedLaunch(prepared, [n for (n,) in positions], names, defaults)


def _cache_key(values: Sequence[Any], keywords: Mapping[str, Any]) -> Hashable:
    """The arguments without their addresses, or None unless all are plain CPU values."""
    torch, result = sys.modules.get("torch"), list[Hashable]()
    for x in values:
        kind = type(x)
        if kind is int or x is None:
            result.append(x)
        elif torch and (kind is torch.Tensor or kind is torch.nn.Parameter):
            if x.layout is not torch.strided or x.is_nested or not x.is_cpu or x.is_neg():
                return None
            result.append((x.dtype, x.shape, x.stride()))
        elif kind is np.ndarray:
            result.append((x.dtype, x.shape, x.strides, x.flags.num))
        elif kind in (float, bool, str):
            result.append(repr(x))
        elif isinstance(x, (ElementType, JitFunction)):
            result.append(x)
        else:
            return None
    return *result, tuple(keywords)
