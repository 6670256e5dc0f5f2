"""Packs constants into memory, one at a time. A process holds equal bytes once.

So tied layers, entry points, variants and builds for other shapes all share their weights.
"""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith.core.constants import Data, Weight, evaluate
from tensmith.core.dtypes import Array
from tensmith.runtime.artifact import PackedWeight
from tensmith.runtime.memory import ALIGNMENT, Block

_SAMPLED_BYTES = 256
_PIECE_BYTES = 1 << 18

# By their length and a sample of their bytes. Each array keeps its group alive.
_groups: weakref.WeakValueDictionary[tuple[int, bytes], weakref.WeakValueDictionary[int, Array]]
_groups = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class WeightTable:
    """The constants of one library, as its code numbers them."""

    packed: tuple[PackedWeight, ...] = ()
    formulas: tuple[Data | None, ...] = ()  # of those that can change while the code stays

    @staticmethod
    def of(constants: Sequence[Data]) -> "WeightTable":
        can_change = (any(not x.is_pinned for x in data.weights) for data in constants)
        formulas = (
            data if live else None for data, live in zip(constants, can_change, strict=True)
        )
        return WeightTable(tuple(_pack(constants)), tuple(formulas))

    def repacked(self, changed: Collection[Weight]) -> "WeightTable":
        stale = {
            n: x for n, x in enumerate(self.formulas) if x and not x.weights.isdisjoint(changed)
        }
        new = dict(zip(stale, _pack(list(stale.values())), strict=True))
        return WeightTable(tuple(new.get(n, x) for n, x in enumerate(self.packed)), self.formulas)


def _pack(constants: Sequence[Data]) -> list[PackedWeight]:
    """In order of use, so that a prefetch past the end of one layer's weights finds the next's."""
    block = Block(sum(data.bytes + ALIGNMENT for data in constants))
    packed = []
    for data, value in zip(constants, evaluate(constants), strict=True):
        room = block.peek(data.bytes)
        np.copyto(room.view(data.dtype).reshape(data.shape), value, casting="no")
        packed.append(PackedWeight(data.names, data.dtype.name, data.shape, _shared(room, block)))
    block.trim()
    return packed


def _shared(room: Array, block: Block) -> Array:
    key = room.size, room[:: room.size // _SAMPLED_BYTES | 1].tobytes()
    group = _groups.setdefault(key, weakref.WeakValueDictionary())
    for other in [ref() for ref in group.valuerefs()]:
        if other is not None and all(map(np.array_equal, _pieces(room), _pieces(other))):
            return other
    kept = block.take(room.size)
    group[id(kept)] = kept
    weakref.finalize(kept, id, group).atexit = False
    return kept


def _pieces(data: Array) -> list[Array]:
    """Comparing these stops at the first difference, and takes little memory."""
    return [data[start : start + _PIECE_BYTES] for start in range(0, data.size, _PIECE_BYTES)]
