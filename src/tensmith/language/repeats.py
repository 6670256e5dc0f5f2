"""Launches that differ from an earlier one only in their grid and the addresses of their arrays.

Reading a launch's arguments afresh takes as long as a kernel that moves a megabyte.
"""

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensmith.language.arguments import torch_type
from tensmith.language.dtypes import ElementType
from tensmith.language.grids import extents_of
from tensmith.language.source import Function, Source
from tensmith.language.variant import Prepared, is_interpreting

_MOST_KEPT = 256


class _Repeat(NamedTuple):
    prepared: Prepared
    places: Sequence[int]  # of the arrays, among the arguments as they were given
    names: Sequence[str]  # of those arguments
    defaults: dict[str, Any]  # the others


class Repeats:
    """Those of one kernel. `args` and `kwargs` are a launch's, as the user gave them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._kept: dict[Hashable, _Repeat] = {}

    def run(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether this launch could be made as an earlier one was."""
        values, torch = (*args, *kwargs.values()), sys.modules.get("torch")
        repeat = self._kept.get(_outline(values, kwargs))
        if repeat is None or is_interpreting() or (torch and torch.compiler.is_exporting()):
            return False
        prepared, places, names, defaults = repeat
        named = defaults | dict(zip(names, values, strict=True)) if callable(grid) else {}
        extents = extents_of(self._source.name, grid, named, torch_type("SymInt"))
        return all(extents) and prepared.run(extents, [values[place] for place in places])

    def remember(
        self,
        prepared: Prepared,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        named: Mapping[str, Any],
        arrays: Sequence[Any],
    ) -> None:
        """Only if each of the arrays was given, and only once. `named` includes the defaults."""
        values, names = (*args, *kwargs.values()), [*self._source.parameters[: len(args)], *kwargs]
        places = [[n for n, x in enumerate(values) if x is array] for array in arrays]
        if (key := _outline(values, kwargs)) and all(len(found) == 1 for found in places):
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            defaults = {name: x for name, x in named.items() if name not in names}
            self._kept[key] = _Repeat(prepared, [place for (place,) in places], names, defaults)


def _outline(values: Sequence[Any], keywords: Mapping[str, Any]) -> Hashable:
    """All of some arguments but those addresses, or None unless they are ordinary for the CPU."""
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
        elif isinstance(x, (ElementType, Function)):
            result.append(x)
        else:
            return None
    return *result, tuple(keywords)
