"""Writes rows in place; in an input, behind an undo log.

The old rows are saved, the log's length is raised, and only then are the new ones written. So
wherever a call stops, restoring the logged writes from last to first gives the old tensor.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tensmith.core.machine import Machine
from tensmith.core.origin import Origin
from tensmith.core.symbolic import Size, typical
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder
from tensmith.library import maths
from tensmith.library.loops import Run, should_vectorise, split_into_tasks, sweep


@dataclass(frozen=True)
class RowWrite:
    machine: Machine
    origin: Origin
    table: ir.Buffer
    rows: ir.Buffer
    offsets: ir.Buffer
    width: Size

    def kernel(self, function: str | None) -> ir.Kernel:
        k = self._kernel("scatter")
        for element, place in self._elements(k):
            value = k.load(self.rows, element)
            if function:
                value = maths.apply(k, function, k.load(self.table, place), value)
            k.store(self.table, place, value)
        return k.finish()

    def log(self, log_length: ir.Buffer, number: int) -> tuple[list[ir.Kernel], ir.Kernel]:
        """The kernels that make it write `number` of the log, and the one that undoes it."""
        saved = ir.Buffer(self.rows.dtype, self.rows.size)
        save, mark, undo = (self._kernel(x) for x in ("save", "log", "undo"))
        for element, place in self._elements(save):
            save.store(saved, element, save.load(self.table, place))
        mark.store(log_length, 0, mark.from_index(number + 1))
        for _ in undo.provided(undo.apply("less", number, undo.load(log_length, 0))):
            for element, place in self._elements(undo):
                undo.store(self.table, place, undo.load(saved, element))
        return [save.finish(), mark.finish()], undo.finish()

    def _kernel(self, name: str) -> KernelBuilder:
        k = KernelBuilder(name, self.machine)
        k.origin = self.origin
        return k

    def _elements(self, k: KernelBuilder) -> Iterator[tuple[Size, Size]]:
        """Where each lies in the rows and in the table. Rows may repeat, so tasks take columns."""
        count, runs = self.offsets.size, [Run((0,), (self.width,))] * (self.width != 1)
        vector = should_vectorise(k, runs)
        spans = split_into_tasks(k, runs, max(1, typical(count)), vector)
        for row in k.loop(0, count):
            start = k.to_index(k.load(self.offsets, row), self.table.size, None)
            for (column,) in sweep(k, runs, (0,), vector, spans):
                yield row * self.width + column, start + column
