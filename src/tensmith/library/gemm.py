"""The block matrix product behind matmul, convolution and attention.

A tile of the result stays in registers for the whole reduction. Each step loads a few vectors of
the right operand, broadcasts one scalar of the left for each row, and multiplies every pair. The
left operand is read one element at a time, so it needs no packing, and may be a window of an image.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tensmith.core.dtypes import FLOAT32, DType
from tensmith.core.machine import Machine
from tensmith.core.shapes import Index, Shape, flatten
from tensmith.core.symbolic import Size, ceil_divide, minimum, product, round_up, typical
from tensmith.graph.ops import PANEL
from tensmith.kernel.builder import KernelBuilder, Span
from tensmith.kernel.ir import Buffer, Register
from tensmith.library import maths
from tensmith.library.tiles import Tile, choose_tile

_UNROLL = 2
_LOOK_AHEAD = 16  # steps, by which weights are called into the first cache
_TASK_SIZE = 1 << 16  # multiply-adds
_LONG_EPILOGUE = 12  # instructions, from which a loop over the tile beats a copy for each register


@dataclass(frozen=True)
class Product:
    """`result[row, column] = sum(left[row, step] * right[step, column])` over `depth`."""

    rows: Size
    columns: Size
    depth: Shape  # the loops of the reduction, outermost first
    left: Callable[[Size, Index], Register]
    right: Callable[[Index, Size], Register]  # may be read up to the end of the last panel
    finish: Callable[[Size, Size, Register], None]
    finish_cost: int = 1
    dtype: DType = FLOAT32
    line: Size | None = None  # how many rows at a time are evenly spaced in memory, if not all
    # Where the panel of packed weights that holds a column starts.
    panel: Callable[[Size], tuple[Buffer, Size] | None] = lambda column: None

    def tile(self, machine: Machine) -> Tile:
        if self.dtype != FLOAT32:  # A vector may take two registers, and products need more.
            machine = replace(machine, registers=machine.registers // 3)
        return choose_tile(machine, self.rows, self.columns, product(self.depth), self.line)


def multiply(k: KernelBuilder, p: Product) -> None:
    """The whole product, within one task."""
    tile = p.tile(k.machine)
    multiply_block(k, p, tile, Span.whole(p.rows), Span.whole(p.columns))


def multiply_in_parallel(
    k: KernelBuilder, batch: Shape, problem: Callable[[Index], Product]
) -> None:
    """A product for each index of `batch`, as the kernel's tasks.

    The columns are cut into groups whose weights stay in cache while all rows pass. A thread's
    tasks are consecutive, so as it works through one group it prefetches the next, and the
    weights arrive from memory at a steady rate instead of in bursts that stall the first tile.
    """
    p, machine = problem((0,) * len(batch)), k.machine
    tile = p.tile(machine)
    rows, columns, depth = (max(1, typical(n)) for n in (p.rows, p.columns, product(p.depth)))
    strips = math.ceil(columns / tile.columns)
    group = strips
    if 8 * columns * depth > machine.cache_bytes or columns > rows:
        fitting = machine.cache_bytes // 4 // (4 * tile.columns * depth)
        groups = round_up(math.ceil(strips / max(1, fitting)), machine.threads)
        group = typical(ceil_divide(strips, groups))
    width = group * tile.columns
    height = tile.rows * math.ceil(_TASK_SIZE / (tile.rows * width * depth))
    *index, column_part, row_part = k.tasks(
        *batch, ceil_divide(p.columns, width), ceil_divide(p.rows, height)
    )
    multiply_block(
        k,
        problem(tuple(index)),
        tile,
        Span.part(p.rows, height, row_part),
        Span.part(p.columns, width, column_part),
        ahead=width if group < strips and rows > tile.rows else 0,
    )


def multiply_block(
    k: KernelBuilder, p: Product, tile: Tile, rows: Span, columns: Span, ahead: int = 0
) -> None:
    """Part of a product. Meanwhile prefetches the weights that lie `ahead` columns further on."""
    for first, height in row_tiles(k, rows, tile.rows):
        for column, width in k.strips(columns, tile.columns):
            _multiply_tile(k, p, tile, first, height, column, width, ahead)


def row_tiles(k: KernelBuilder, rows: Span, height: int) -> Iterator[tuple[Size, int]]:
    """The first row and the height of each tile. With dynamic rows, the last may overhang."""
    if isinstance(rows.extent, int):
        for first, count in k.strips(rows, height):
            assert isinstance(count, int)
            yield first, count
    else:
        for number in k.loop(rows.start // height, ceil_divide(rows.stop, height)):
            yield number * height, height


def _multiply_tile(
    k: KernelBuilder,
    p: Product,
    tile: Tile,
    first: Size,
    height: int,
    column: Size,
    width: Size,
    ahead: int,
) -> None:
    lanes = k.machine.lanes
    starts = range(0, width if isinstance(width, int) else tile.columns, lanes)
    columns = [column + start for start in starts]
    if not isinstance(width, int):
        columns = [minimum(c // lanes, (p.columns - 1) // lanes) * lanes for c in columns]

    def row(number: Size) -> Size:
        # Rows that overhang repeat the last one.
        return first + number if isinstance(p.rows, int) else minimum(first + number, p.rows - 1)

    zero = k.immediate(0, p.dtype)
    sums = [[k.variable(zero, vector=True) for _ in columns] for _ in range(height)]
    panels = list(filter(None, map(p.panel, columns[:: max(1, PANEL // lanes)])))
    for steps in _steps(k, p.depth):
        if ahead:
            for start in range(0, len(columns) * lanes, PANEL):
                _prefetch(k, p, column + start + ahead, first // tile.rows, tile, steps)
        for step in steps:
            soon = (flatten(step, p.depth) + _LOOK_AHEAD) * PANEL
            for buffer, panel in panels if tile.streams else ():
                k.prefetch(buffer, panel + soon, near=True)
            rights = [p.right(step, c + k.lane()) for c in columns]
            for number, row_sums in enumerate(sums):
                left = p.left(row(number), step)
                for total, right in zip(row_sums, rights, strict=True):
                    k.assign(total, maths.multiply_add(k, left, right, total))

    def finish(number: Size, values: Iterable[Register]) -> None:
        for start, value in zip(starts, values, strict=True):
            for _ in k.when(width - start):
                lane = k.lane(minimum(width - start, lanes))
                p.finish(row(number), column + start + lane, value)

    if p.finish_cost < _LONG_EPILOGUE and isinstance(width, int):
        for number, row_sums in enumerate(sums):
            finish(number, row_sums)
        return
    spill = k.scratch(p.dtype, height * len(columns) * lanes)

    def cell(number: Size, vector: int) -> Size:
        return (number * len(columns) + vector) * lanes + k.lane()

    for number, row_sums in enumerate(sums):
        for vector, total in enumerate(row_sums):
            k.store(spill, cell(number, vector), total)
    for position in k.loop(0, height):
        finish(position, (k.load(spill, cell(position, n)) for n in range(len(columns))))


def _steps(k: KernelBuilder, depth: Shape) -> Iterator[list[Index]]:
    """Loops over the reduction, a few steps at a time."""
    *outer, inner = depth or (1,)
    for index in k.nest(outer):
        for start, count in k.strips(Span.whole(inner), _UNROLL):
            if isinstance(count, int):
                yield [(*index, start + step)[: len(depth)] for step in range(count)]
            else:
                yield from ([(*index, step)] for step in k.loop(start, inner))


def _prefetch(
    k: KernelBuilder, p: Product, column: Size, turn: Size, tile: Tile, steps: list[Index]
) -> None:
    """Fetches this tile's share of a panel: the rows of tiles take turns at it."""
    if address := p.panel(column):
        buffer, start = address
        turns = math.ceil(typical(p.rows) / tile.rows)
        share = math.ceil(_UNROLL * PANEL / turns)  # elements for each round of steps
        rounds = (
            turn * ceil_divide(product(p.depth), _UNROLL) + flatten(steps[0], p.depth) // _UNROLL
        )
        for line in range(0, share, PANEL):
            k.prefetch(buffer, start + rounds * share + line, near=False)
