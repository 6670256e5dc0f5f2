"""Buffer assignment: each lies among the weights, in the arena or in scratch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tensmith.core.symbolic import Size, capacity, round_up
from tensmith.kernel import ir
from tensmith.runtime.memory import ALIGNMENT
from tensmith.schedule.memory import Arena, Lifetime, plan_arena


@dataclass(frozen=True)
class Storage:
    """All offsets are in bytes."""

    weights: Mapping[ir.Buffer, int]  # the number of each in the table of weights
    arena: Arena[ir.Buffer]
    scratch_offsets: Mapping[ir.Kernel, Mapping[ir.Buffer, Size]]
    scratch_bytes: tuple[Size, ...]  # a thread needs the largest of these


def allocate(program: ir.Procedure) -> Storage:
    scratch_offsets: dict[ir.Kernel, dict[ir.Buffer, Size]] = {}
    scratch_bytes: dict[Size, None] = {}
    for kernel in program.kernels:
        scratch_offsets[kernel] = {}
        end: Size = 0
        for buffer in kernel.buffers:
            if buffer.space is ir.Space.SHARED:
                scratch_offsets[kernel][buffer] = end
                end = end + round_up(buffer.bytes, ALIGNMENT)
        scratch_bytes[capacity(end)] = None
    used = dict.fromkeys(buffer for kernel in program.kernels for buffer in kernel.buffers)
    used |= {x.value: None for x in program.launches if isinstance(x, ir.Bind)}
    weights = {x: n for n, x in enumerate(x for x in used if x in program.constants)}
    arena = plan_arena(lifetimes_in(program), round_up(8 * program.counters, ALIGNMENT))
    return Storage(weights, arena, scratch_offsets, tuple(scratch_bytes))


def lifetimes_in(program: ir.Procedure) -> dict[ir.Buffer, Lifetime]:
    external = {*program.inputs, *program.outputs, *program.constants, program.log_length}
    lifetimes: dict[ir.Buffer, Lifetime] = {}

    def touch(buffers: Iterable[ir.Buffer], now: int) -> None:
        for buffer in buffers:
            if buffer.space is ir.Space.GLOBAL and buffer not in external:
                old = lifetimes.get(buffer, Lifetime(capacity(buffer.bytes), now, now))
                lifetimes[buffer] = Lifetime(old.bytes, old.first, max(old.last, now))

    for now, launch in enumerate(ir.walk_launches(program.launches)):
        if isinstance(launch, ir.Kernel):
            touch(launch.buffers, now)
        elif isinstance(launch, ir.If):
            touch([launch.flag], now)
        elif isinstance(launch, ir.Bind):
            touch([launch.value], now)
        else:  # What one iteration leaves, the next may need.
            used = [buffer for kernel in ir.kernels_in(launch.body) for buffer in kernel.buffers]
            for moment in (now, now + len(list(ir.walk_launches(launch.body)))):
                touch([launch.flag, launch.count, *used], moment)
    return lifetimes
