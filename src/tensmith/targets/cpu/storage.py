"""Gives every buffer of a program its place: among the weights, in the arena or in scratch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import Array
from tensmith.core.symbolic import Size, round_up
from tensmith.kernel import ir
from tensmith.runtime.memory import ALIGNMENT, aligned_bytes
from tensmith.schedule.memory import Arena, Lifetime, plan_arena


@dataclass(frozen=True)
class Storage:
    """All offsets are in bytes."""

    weights: Array
    weight_offsets: Mapping[ir.Buffer, int]
    arena: Arena[ir.Buffer]
    scratch_offsets: Mapping[ir.Kernel, Mapping[ir.Buffer, Size]]
    scratch_bytes: tuple[Size, ...]  # a thread needs the largest of these


def allocate(program: ir.Program) -> Storage:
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
    weights, weight_offsets = _join_weights(program)
    arena = plan_arena(_lifetimes(program))
    return Storage(weights, weight_offsets, arena, scratch_offsets, tuple(scratch_bytes))


def _lifetimes(program: ir.Program) -> dict[ir.Buffer, Lifetime]:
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
        elif isinstance(launch, ir.Either):
            touch([launch.flag], now)
        else:  # What one turn leaves, the next may need.
            used = [buffer for kernel in ir.kernels_in(launch.body) for buffer in kernel.buffers]
            for moment in (now, now + len(list(ir.walk_launches(launch.body)))):
                touch([launch.flag, launch.count, *used], moment)
    return lifetimes


def _join_weights(program: ir.Program) -> tuple[Array, dict[ir.Buffer, int]]:
    """In order of use, so that a prefetch past the end of one layer's weights finds the next's."""
    offsets: dict[ir.Buffer, int] = {}
    end = 0
    for kernel in program.kernels:
        for buffer in kernel.buffers:
            if buffer in program.constants and buffer not in offsets:
                offsets[buffer] = end
                end += -(-program.constants[buffer].nbytes // ALIGNMENT) * ALIGNMENT
    weights = aligned_bytes(end)
    for buffer, offset in offsets.items():
        array = program.constants[buffer]
        place = weights[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
        np.copyto(place, array)
    return weights, offsets
