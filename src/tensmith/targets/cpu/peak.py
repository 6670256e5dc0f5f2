"""Lists the buffers that are live at peak memory, for a user whose model does not fit."""

from collections import Counter
from collections.abc import Iterator

from tensmith.core.symbolic import bounds
from tensmith.kernel import ir
from tensmith.schedule.memory import fullest
from tensmith.targets.cpu.storage import allocate, lifetimes_in


def at_peak(program: ir.Procedure) -> Iterator[tuple[int, str]]:
    """The bytes and a description of each tensor in the arena, and of the largest scratch."""
    lifetimes, storage = lifetimes_in(program), allocate(program)
    for buffer in fullest(lifetimes):
        writers = [kernel for kernel in program.kernels if buffer in kernel.buffers]
        size = bounds(lifetimes[buffer].bytes)[1]
        yield size, f"{buffer.dtype} result of {_writer(writers, buffer)}"
    sizes = {
        kernel: sum(bounds(buffer.bytes)[1] for buffer in offsets)
        for kernel, offsets in storage.scratch_offsets.items()
    }
    for kernel, size in Counter(sizes).most_common(1):
        if size:
            yield size, f"scratch of {_writer([kernel], None)}"


def _writer(kernels: list[ir.Kernel], buffer: ir.Buffer | None) -> str:
    origins = [
        statement.origin
        for kernel in kernels
        for statement in ir.walk(kernel.body)
        if isinstance(statement, ir.Store)
        and statement.origin
        and buffer in (statement.buffer, None)
    ]
    return str(origins[-1]) if origins else "a loop"
