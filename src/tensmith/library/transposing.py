"""Elementwise kernels that read along one axis and write along another.

Lane by lane, each load would touch a line of the cache for one element. So squares are computed
along the axis that is read, and transposed in registers.
"""

from collections.abc import Callable, Sequence

from tensmith.core.shapes import Index
from tensmith.core.symbolic import Size, Symbol, stride, typical
from tensmith.kernel.builder import KernelBuilder, Span
from tensmith.kernel.ir import Register
from tensmith.library import maths
from tensmith.library.loops import Run, split_into_tasks, sweep


def run_that_is_read(
    k: KernelBuilder, runs: Sequence[Run], rank: int, probe: Callable[[Index], list[Size]]
) -> Run | None:
    """An outer run along which all that `probe` lists is dense, if the innermost is not one."""

    def steps(run: Run) -> set[Size | None]:
        position = Symbol("axis", 0, run.extent - 1)
        return {stride(x, position) for x in probe(run.place((0,) * rank, position.expr))} - {0}

    lanes = k.machine.lanes
    if len(runs) < 2 or lanes == 1 or typical(runs[-1].extent) < lanes or steps(runs[-1]) <= {1}:
        return None
    return next((x for x in runs[:-1] if typical(x.extent) >= lanes and steps(x) == {1}), None)


def emit_transposing(
    k: KernelBuilder,
    runs: Sequence[Run],
    read_run: Run,
    start: Index,
    cost: int,
    read: Callable[[Index], Register],
    write: Callable[[Index, Register], None],
) -> None:
    *others, written_run = (run for run in runs if run is not read_run)
    lanes = k.machine.lanes
    shorter, longer = sorted((written_run, read_run), key=lambda run: typical(run.extent))
    cost *= typical(shorter.extent)
    *spans, cut = split_into_tasks(k, [*others, longer], cost, vector=True)
    rows, across = (cut if x is longer else Span.whole(x.extent) for x in (read_run, written_run))
    for index in sweep(k, others, start, False, spans):

        def at(row: Size, column: Size, index: Index = index) -> Index:
            return written_run.place(read_run.place(index, row), column)

        for top, height in k.strips(rows, lanes):
            for left, width in k.strips(across, lanes):
                if height == width == lanes:
                    columns = [read(at(top + k.lane(), left + n)) for n in range(lanes)]
                    for n, row in enumerate(maths.transpose(k, columns)):
                        write(at(top + n, left + k.lane()), row)
                    continue
                for row_number in k.loop(top, top + height):
                    place = at(row_number, left + k.lane(width))
                    write(place, read(place))
