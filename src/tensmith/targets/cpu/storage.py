"""Buffer assignment: each lies among the weights, in the arena or in scratch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Size, round_up, typical
from tensmith.kernel import ir
from tensmith.runtime.memory import ALIGNMENT, aligned_bytes
from tensmith.schedule.memory import Arena, Lifetime, plan_arena

_SAMPLED_BYTES = 256


class Weights:
    """The constants of all variants of a model. Those with equal bytes are held once."""

    def __init__(self) -> None:
        self._placed: defaultdict[tuple[int, bytes], list[tuple[int, Array]]] = defaultdict(list)
        self._end = 0

    def place(self, array: Array) -> int:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        alike = self._placed[data.size, data[:: data.size // _SAMPLED_BYTES | 1].tobytes()]
        for offset, other in alike:
            if np.array_equal(data, other):
                return offset
        alike.append((self._end, data))
        self._end += typical(round_up(data.size, ALIGNMENT))
        return alike[-1][0]

    def joined(self) -> Array:
        whole = aligned_bytes(self._end)
        for offset, data in chain.from_iterable(self._placed.values()):
            whole[offset : offset + data.size] = data
        return whole


@dataclass(frozen=True)
class Storage:
    """All offsets are in bytes."""

    weight_offsets: Mapping[ir.Buffer, int]
    arena: Arena[ir.Buffer]
    scratch_offsets: Mapping[ir.Kernel, Mapping[ir.Buffer, Size]]
    scratch_bytes: tuple[Size, ...]  # a thread needs the largest of these


def allocate(program: ir.Procedure, weights: Weights) -> Storage:
    scratch_offsets: dict[ir.Kernel, dict[ir.Buffer, Size]] = {}
    scratch_bytes: dict[Size, None] = {}
    for kernel in program.kernels:
        scratch_offsets[kernel] = {}
        end: Size = 0
        for buffer in kernel.buffers:
            if buffer.space is ir.Space.SHARED:
                scratch_offsets[kernel][buffer] = end
                end = end + round_up(buffer.bytes, ALIGNMENT)
        scratch_bytes[end] = None
    # In order of use, so that a prefetch past the end of one layer's weights finds the next's.
    used = dict.fromkeys(buffer for kernel in program.kernels for buffer in kernel.buffers)
    weight_offsets = {
        x: weights.place(program.constants[x]) for x in used if x in program.constants
    }
    arena = plan_arena(lifetimes_in(program))
    return Storage(weight_offsets, arena, scratch_offsets, tuple(scratch_bytes))


def lifetimes_in(program: ir.Procedure) -> dict[ir.Buffer, Lifetime]:
    external = {*program.inputs, *program.outputs, *program.constants}
    lifetimes: dict[ir.Buffer, Lifetime] = {}

    def touch(buffers: Iterable[ir.Buffer], now: int) -> None:
        for buffer in buffers:
            if buffer.space is ir.Space.GLOBAL and buffer not in external:
                old = lifetimes.get(buffer, Lifetime(buffer.bytes, now, now))
                lifetimes[buffer] = Lifetime(old.bytes, old.first, max(old.last, now))

    for now, launch in enumerate(ir.walk_launches(program.launches)):
        if isinstance(launch, ir.Kernel):
            touch(launch.buffers, now)
        elif isinstance(launch, ir.If):
            touch([launch.flag], now)
        else:  # What one iteration leaves, the next may need.
            used = [buffer for kernel in ir.kernels_in(launch.body) for buffer in kernel.buffers]
            for moment in (now, now + len(list(ir.walk_launches(launch.body)))):
                touch([launch.flag, launch.count, *used], moment)
    return lifetimes
