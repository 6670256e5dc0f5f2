"""A matrix in a thread's scratch, with each row padded to whole vectors."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from tensmith.core.dtypes import DType, Number
from tensmith.core.shapes import Index
from tensmith.core.symbolic import Size, ceil_divide, minimum, typical
from tensmith.core.terms import Term
from tensmith.graph.ir import Node
from tensmith.kernel.builder import KernelBuilder, Span
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage

Elements: TypeAlias = Callable[[Size, Size], Term]  # by row and column

# The rows of a register tile: enough independent sums to hide the latency of a multiply-add.
_TILE_HEIGHT = 8
_FEW_COLUMNS, _FEW_ELEMENTS = 4, 48  # with fewer, scalars are quicker than vectors


def elements_of(fused: FusedStage, x: Node, batch: Index) -> Elements:
    return lambda i, j: maths.term(fused.k, fused.read(x, (*batch, i, j)))


def number(k: KernelBuilder, size: Size) -> Term:
    return maths.term(k, k.from_index(size))


def variable(k: KernelBuilder, initial: Term, vector: bool = False) -> Term:
    return initial.like(k.variable(initial.value, vector))


def total(
    k: KernelBuilder, start: Size, stop: Size, term: Callable[[Size], Term], initial: Term
) -> Term:
    """A sum over a range. Terms join it four at a time, as each addition waits for the last."""
    fours = (stop - start) // 4 if typical(stop) > 8 else 0
    result = variable(k, initial, initial.value.vector)
    for four in k.loop(0, fours):
        a, b, c, d = (term(start + 4 * four + n) for n in range(4))
        k.assign(result.value, (result + ((a + b) + (c + d))).value)
    for i in k.loop(start + 4 * fours, stop):
        k.assign(result.value, (result + term(i)).value)
    return result


def vector_width(k: KernelBuilder, rows: Size, columns: Size) -> int:
    is_small = typical(columns) < _FEW_COLUMNS or typical(rows * columns) < _FEW_ELEMENTS
    return 1 if is_small else k.machine.lanes


def strip_task(k: KernelBuilder, x: Node) -> tuple[Index, Span, "Scratch"]:
    """For columns that do not depend on each other: a task has a vector of them, or a few."""
    rows, columns = x.shape[-2:]
    width = vector_width(k, rows, columns)
    if width == 1 and not k.machine.is_scalar:
        return k.tasks(*x.shape[:-2]), Span.whole(columns), Scratch(k, x.dtype, rows, columns)
    *batch, strip = k.tasks(*x.shape[:-2], ceil_divide(columns, width))
    return tuple(batch), Span.part(columns, width, strip), Scratch(k, x.dtype, rows, width, width)


class Scratch:
    """`[i, j]` is an element, or a vector of them if the column is from `lanes`."""

    def __init__(
        self, k: KernelBuilder, dtype: DType, rows: Size, columns: Size, width: int | None = None
    ) -> None:
        self.k, self.dtype, self.rows, self.columns = k, dtype, rows, columns
        self.width = width or vector_width(k, rows, columns)
        self.vectors = ceil_divide(columns, self.width)  # in a row
        self.tile_height = _TILE_HEIGHT if typical(rows) > _TILE_HEIGHT else 1
        # An odd number of vectors spreads a column over all sets of the cache.
        self._pitch = (self.vectors // 2 * 2 + 1) * self.width
        self._buffer = k.scratch(dtype, rows * self._pitch)

    def __getitem__(self, place: tuple[Size, Size]) -> Term:
        return maths.term(self.k, self.k.load(self._buffer, place[0] * self._pitch + place[1]))

    def __setitem__(self, place: tuple[Size, Size], value: Term) -> None:
        self.k.store(self._buffer, place[0] * self._pitch + place[1], value.value)

    def constant(self, value: Number) -> Term:
        return maths.term(self.k, self.k.immediate(value, self.dtype))

    def lanes(self, vector: Size) -> Size:
        """The columns of one of a row's vectors."""
        return vector * self.width + (self.k.lane() if self.width > 1 else 0)

    def along_row(self, first: Size = 0) -> Iterator[Size]:
        """The columns of each vector, from this one on."""
        return map(self.lanes, self.k.loop(first, self.vectors))

    def exact(self, span: Span) -> Iterator[Size]:
        """Columns that cover a span of a tensor's row, and no padding."""
        return self.k.vectors(span) if self.width > 1 else self.k.loop(span.start, span.stop)

    def places(self, span: Span | None = None) -> Iterator[tuple[Size, Size]]:
        for i in self.k.loop(0, self.rows):
            for j in self.exact(span or Span.whole(self.columns)):
                yield i, j

    def clear_padding(self, columns: Size) -> None:
        for _ in self.k.when(columns % self.width):
            for i in self.k.loop(0, self.rows):
                self[i, self.lanes(self.vectors - 1)] = self.constant(0)

    def fill(self, source: Elements, span: Span | None = None) -> None:
        span = span or Span.whole(self.columns)
        self.clear_padding(span.stop)
        for i, j in self.places(span):
            self[i, j - span.start] = source(i, j)

    def subtract_products(
        self, top: Size, height: int, columns: Size, start: Size, stop: Size, factors: Elements
    ) -> None:
        """`self[i] -= factors(i, p) * self[p]`, for each p in a range and each row i of a tile.

        A tile that overhangs the matrix repeats the last row.
        """
        if start == stop:
            return
        rows = [minimum(top + n, self.rows - 1) for n in range(height)]
        sums = [variable(self.k, -self[i, columns], self.width > 1) for i in rows]
        for p in self.k.loop(start, stop):
            known = self[p, columns]
            for i, total in zip(rows, sums, strict=True):
                self.k.assign(total.value, factors(i, p).call("fma", known, total).value)
        for i, total in zip(rows, sums, strict=True):
            self[i, columns] = 0 - total

    def tiles(self, first: Size = 0) -> Iterator[Size]:
        """The top row of each tile, from this row down."""
        for tile in self.k.loop(0, ceil_divide(self.rows - first, self.tile_height)):
            yield first + tile * self.tile_height

    def rows_of_tile(self, top: Size) -> Iterator[Size]:
        return self.k.loop(top, minimum(top + self.tile_height, self.rows))
