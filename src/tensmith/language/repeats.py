"""Launches that differ from an earlier one only in their grid and the addresses of their arrays.

Reading a launch's arguments afresh takes as long as a kernel that moves a megabyte.
"""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensmith.language.dtypes import ElementType
from tensmith.language.source import Function
from tensmith.runtime.executable import Executable
from tensmith.runtime.memory import address_of


def outline(values: Sequence[Any]) -> list[Hashable] | None:
    """All of some arguments but those addresses, if they are ordinary ones for the CPU."""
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
    return result


class Prepared(NamedTuple):
    """For arrays that share no memory with one that the kernel writes to."""

    executable: Executable
    written: Sequence[int]
    spans: Sequence[int]  # of each array, in bytes
    sizes: tuple[int, ...]  # after the grid

    def run(self, grid: Sequence[int], arrays: Sequence[Any]) -> bool:
        """Whether they do not, and so it has run."""
        try:
            starts = [address_of(x) if type(x) is np.ndarray else x.data_ptr() for x in arrays]
        except RuntimeError:  # which the long way explains
            return False
        if len(reached(self.written, starts, self.spans)) > len(self.written):
            return False
        mark_changed(arrays, self.written)
        self.executable.run_in_place(starts, (*grid, *self.sizes))
        return True


def reached(written: Sequence[int], starts: Sequence[int], spans: Sequence[int]) -> set[int]:
    """The arrays whose elements a store may change."""
    return {
        other
        for own in written
        for other, start in enumerate(starts)
        if other == own or -spans[other] < start - starts[own] < spans[own]
    }


def mark_changed(arrays: Sequence[Any], written: Sequence[int]) -> None:
    """So that autograd, and a compiled model whose weights these are, can tell."""
    if tensors := [arrays[n] for n in written if not isinstance(arrays[n], np.ndarray)]:
        sys.modules["torch"].autograd.graph.increment_version(tensors)
