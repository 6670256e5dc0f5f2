"""The blocked GEMM behind matmul, convolution and attention.

A tile of the result stays in registers for the whole reduction. Each step loads a few vectors of
the right operand, broadcasts one scalar of the left for each row, and multiplies every pair. The
left operand is read one element at a time, so it needs no packing, and may be a window of an image.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tensmith.core.machine import Machine
from tensmith.core.shapes import Index, Shape, flatten, unflatten
from tensmith.core.symbolic import Size, ceil_divide, maximum, minimum, product, round_up, typical
from tensmith.graph.ops import PANEL
from tensmith.kernel.builder import KernelBuilder, Span
from tensmith.kernel.ir import Buffer, Register
from tensmith.library.accumulators import BlockSums, RowSums
from tensmith.library.arithmetic import Arithmetic
from tensmith.library.tiles import MAX_SCATTERED_ROWS, Tile, choose_tile

_UNROLL = 2
_LINE = 64  # bytes
_LOOK_AHEAD = 16  # steps, by which weights are prefetched into L1
_CACHE_BYTES_PER_STEP = 512  # of a reduction: a tile's weights, the next ones, and the left operand
_RESIDENT_SHARE = 0.6  # of the cache, for rows of the left operand that all weights pass
# The rows of a band at least, for each lane: what they take over a line of weights is the time that
# the next has to arrive. With 16 lanes on a Zen 4, 32 rows lose 4% and 64 gain 8%.
_ROWS_PER_LANE = 3
_TASKS_PER_BAND = 4
_TILES_PER_PART = 10  # that use weights between their arrival and their eviction
_TASK_SIZE = 1 << 16  # multiply-adds
_BLOCK_ROWS = 6  # of a tile that is summed in blocks of 2x2: 24 of 32 registers
_LONG_EPILOGUE = 12  # instructions, from which a loop over the tile beats a copy for each register


@dataclass(frozen=True)
class Gemm:
    """`result[row, column] = sum(left[row, step] * right[step, column])` over `depth`."""

    rows: Size
    columns: Size
    depth: Shape  # the loops of the reduction, outermost first
    left: Callable[[Size, Index, int], Register]  # of a row, a step and a part of that
    right: Callable[[Index, Size], Register]  # may be read up to the end of the last panel
    finish: Callable[[Size, Size, Register], None]
    finish_cost: int = 1
    accumulates: bool = False  # whether `finish` must not be given an element twice
    start: Callable[[Size], Register] | None = None  # of the sums in a column, if not 0
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    line: Size | None = None  # how many rows at a time are evenly spaced in memory, if not all
    overlaps: bool = False  # whether a row reads at one step what another does a few steps later
    # Where the panel of packed weights that holds a column starts.
    panel: Callable[[Size], tuple[Buffer, Size] | None] = lambda column: None
    # What `finish` will read and write, for a row and a column.
    epilogue_io: Callable[[Size, Size], list[tuple[Buffer, Size]]] = lambda row, column: []

    def is_too_deep(self, machine: Machine) -> bool:
        steps = typical(product(self.depth))
        return (
            steps * _CACHE_BYTES_PER_STEP > 2 * machine.cache_bytes and typical(self.rows) > PANEL
        )

    def first_sum(self, k: KernelBuilder, column: Size) -> Register:
        return self.start(column) if self.start else k.immediate(0, self.arithmetic.dtype)

    def tile(self, machine: Machine, divides: int | None = None) -> Tile:
        depth, cost = product(self.depth), self.arithmetic.cost(machine)
        tile = choose_tile(machine, self.rows, self.columns, depth, self.line, cost, divides)
        if self.by_blocks(machine) and typical(self.columns) >= PANEL:
            return replace(tile, rows=min(_BLOCK_ROWS, max(1, typical(self.rows))), columns=PANEL)
        return tile

    def by_blocks(self, machine: Machine) -> bool:
        """Whether an instruction takes rows and steps in twos, and they come so."""
        is_even = bool(self.depth) and self.depth[-1] % 2 == 0
        return is_even and self.rows != 1 and bool(self.arithmetic.block_product(machine))


@dataclass(frozen=True)
class NextPanel:
    """The next panel of weights, whose prefetch is split among `sharers` rows of tiles."""

    panel: Callable[[Size], tuple[Buffer, Size] | None]
    sharers: Size


def multiply(k: KernelBuilder, p: Gemm) -> None:
    """The whole GEMM, within one task."""
    tile = p.tile(k.machine)
    multiply_block(k, p, tile, Span.whole(p.rows), Span.whole(p.columns))


def multiply_in_parallel(k: KernelBuilder, batch: Shape, problem: Callable[[Index], Gemm]) -> None:
    """A GEMM for each index of `batch`, as the kernel's tasks.

    The columns are cut into groups. A thread's tasks are consecutive, so as it works through one
    group it prefetches the next, and the weights arrive at a steady rate instead of in bursts.

    With many rows, a thread takes a band of them through all the groups. It then reads what it has
    written in the step before, and a line that changes cores costs far more than one of weights.
    With few, the weights could not arrive fast enough, so each thread has its own groups.
    """
    p, machine = problem((0,) * len(batch)), k.machine
    if p.is_too_deep(machine) and (parts := _cut_depth(p.depth, machine)):
        _multiply_in_parts(k, batch, problem, *parts)
        return
    tile = p.tile(machine)
    rows, columns, depth = (max(1, typical(n)) for n in (p.rows, p.columns, product(p.depth)))
    strips = math.ceil(columns / tile.columns)
    group = strips
    if 8 * columns * depth > machine.cache_bytes or columns > rows:
        fitting = machine.cache_bytes // 4 // (4 * tile.columns * depth)
        groups = round_up(math.ceil(strips / max(1, fitting)), machine.threads)
        group = typical(ceil_divide(strips, groups))
    resident = int(_RESIDENT_SHARE * machine.cache_bytes) // (4 * depth)
    sharers: Size
    if group < strips and min(resident, rows // machine.threads) >= _ROWS_PER_LANE * machine.lanes:
        bands = typical(round_up(math.ceil(rows / resident), machine.threads))
        sharers = math.ceil(rows / bands / tile.rows)
        height = sharers * tile.rows
        width = min(group, math.ceil(strips / _TASKS_PER_BAND)) * tile.columns
        *index, row_part, column_part = k.tasks(
            *batch, ceil_divide(p.rows, height), ceil_divide(p.columns, width)
        )
    else:
        sharers, width = ceil_divide(p.rows, tile.rows), group * tile.columns
        height = tile.rows * math.ceil(_TASK_SIZE / (tile.rows * width * depth))
        *index, column_part, row_part = k.tasks(
            *batch, ceil_divide(p.columns, width), ceil_divide(p.rows, height)
        )
    p = problem(tuple(index))
    ahead = NextPanel(lambda column: p.panel(column + width), sharers)
    spans = Span.part(p.rows, height, row_part), Span.part(p.columns, width, column_part)
    multiply_block(k, p, tile, *spans, ahead if group < strips and rows > tile.rows else None)


def _cut_depth(depth: Shape, machine: Machine) -> tuple[Shape, Shape] | None:
    """The loops of a reduction as outer ones that count its parts, and those of one part."""
    most = machine.cache_bytes // _CACHE_BYTES_PER_STEP
    for cut, extent in enumerate(depth):
        inner = product(depth[cut + 1 :])
        if not isinstance(extent, int) or not isinstance(inner, int):
            return None
        if inner <= most:
            size = max(n for n in range(1, most // inner + 1) if extent % n == 0)
            parts = (*depth[:cut], extent // size), (size, *depth[cut + 1 :])
            return parts if 8 * size * inner >= most else None
    return None


def _multiply_in_parts(
    k: KernelBuilder, batch: Shape, problem: Callable[[Index], Gemm], outer: Shape, inner: Shape
) -> None:
    """Split-K, for a reduction so long that one tile's weights would not stay in cache.

    A task takes many rows through one part of the reduction after another, and then adds up.
    """
    p = problem((0,) * len(batch))
    tile = replace(p, depth=inner).tile(k.machine)
    tiles = math.ceil(typical(p.rows) / tile.rows)
    sharers = math.ceil(tiles / math.ceil(tiles / _TILES_PER_PART))
    height = sharers * tile.rows
    *index, column_part, row_part = k.tasks(
        *batch, ceil_divide(p.columns, tile.columns), ceil_divide(p.rows, height)
    )
    p = problem(tuple(index))
    rows = Span.part(p.rows, height, row_part)
    columns = Span.part(p.columns, tile.columns, column_part)
    sums = k.scratch(p.arithmetic.dtype, product(outer) * height * tile.columns)

    def cell(part: Size, row: Size, column: Size) -> Size:
        return (part * height + row - rows.start) * tile.columns + column - columns.start

    def multiply_part(part: Size) -> None:
        *digits, last = unflatten(part, outer)

        def whole(step: Index) -> Index:
            return (*digits, last * inner[0] + step[0], *step[1:])

        def panel(column: Size, later: int = 0) -> tuple[Buffer, Size] | None:
            start = p.panel(column)
            return start and (start[0], start[1] + (part + later) * product(inner) * PANEL)

        piece = replace(
            p,
            depth=inner,
            left=lambda row, step, part: p.left(row, whole(step), part),
            right=lambda step, column: p.right(whole(step), column),
            finish=lambda row, column, value: k.store(sums, cell(part, row, column), value),
            finish_cost=1,
            start=None,
            epilogue_io=lambda row, column: [],
            panel=panel,
        )
        multiply_block(k, piece, tile, rows, columns, NextPanel(partial(panel, later=1), sharers))

    for part in k.loop(0, product(outer)):
        multiply_part(part)
    for row in k.loop(rows.start, rows.stop):
        for column in k.vectors(columns):
            total = k.variable(p.first_sum(k, column), vector=True)
            for part in k.loop(0, product(outer)):
                k.assign(total, k.apply("add", total, k.load(sums, cell(part, row, column))))
            p.finish(row, column, total)


def multiply_block(
    k: KernelBuilder, p: Gemm, tile: Tile, rows: Span, columns: Span, ahead: NextPanel | None = None
) -> None:
    """One block of rows and columns of a GEMM."""
    for band in row_tiles(k, rows, tile.rows):
        for column, width in k.strips(columns, tile.columns):
            multiply_tile(k, p, tile, band, column, width, ahead)


def multiply_by_strips(k: KernelBuilder, p: Gemm, columns: Span) -> None:
    """A strip that has come from afar is used for all the rows before the next is fetched."""
    tile = p.tile(k.machine)
    for column, width in k.strips(columns, tile.columns):
        for band in row_tiles(k, Span.whole(p.rows), tile.rows):
            multiply_tile(k, p, tile, band, column, width)


def row_tiles(k: KernelBuilder, rows: Span, height: int) -> Iterator[tuple[Size, int, bool]]:
    """The first row and the height of each tile, and whether it may overhang dynamic rows.

    Each row of an overhanging tile needs an address register. So tall tiles take only whole
    bands, and leave the rest to shorter ones.
    """
    if isinstance(rows.extent, int):
        for first, count in k.strips(rows, height):
            assert isinstance(count, int)
            yield first, count, False
    elif height <= MAX_SCATTERED_ROWS:
        for number in k.loop(rows.start // height, ceil_divide(rows.stop, height)):
            yield number * height, height, True
    else:
        for number in k.loop(rows.start // height, rows.stop // height):
            yield number * height, height, False
        half = math.ceil(height / 2)
        for number in k.loop(0, ceil_divide(rows.stop % height, half)):
            yield rows.extent // height * height + number * half, half, True


def multiply_tile(
    k: KernelBuilder,
    p: Gemm,
    tile: Tile,
    band: tuple[Size, int, bool],
    column: Size,
    width: Size,
    ahead: NextPanel | None = None,
) -> None:
    (first, height, overhangs), lanes = band, k.machine.lanes
    starts = range(0, width if isinstance(width, int) else tile.columns, lanes)
    columns = [column + start for start in starts]
    if not isinstance(width, int):
        columns = [minimum(c // lanes, (p.columns - 1) // lanes) * lanes for c in columns]

    def row(number: Size) -> Size:
        # Rows that overhang repeat the last one.
        return minimum(first + number, p.rows - 1) if overhangs else first + number

    for number in k.loop(0, height):
        _prefetch_epilogue(k, [p.epilogue_io(row(number), c) for c in columns])
    counts = (minimum(width - start, lanes) for start in starts)
    firsts = [p.first_sum(k, c + k.lane(n)) for c, n in zip(columns, counts, strict=True)]
    panels = list(filter(None, map(p.panel, columns[:: max(1, PANEL // lanes)])))
    kind = BlockSums if height > 1 and p.by_blocks(k.machine) else RowSums
    rows = [row(number) for number in range(height)]
    summer = kind(k, p.arithmetic, p.left, p.right, rows, columns, firsts)
    for steps in _steps(k, p.depth):
        if ahead:
            for start in range(0, len(columns) * lanes, PANEL):
                _prefetch(k, p, ahead, column + start, first // tile.rows, steps[0])
        for step in steps:
            if p.overlaps:
                k.forget()
            soon = (flatten(step, p.depth) + _LOOK_AHEAD) * PANEL
            for buffer, panel in panels if tile.streams else ():
                k.prefetch(buffer, panel + soon, near=True)
            summer.add(step)
    sums = summer.sums()

    def finish(number: Size, values: Iterable[Register]) -> None:
        inside = p.rows - first - number if overhangs and p.accumulates else None
        for start, value in zip(starts, values, strict=True):
            for _ in k.when(width - start if inside is None else minimum(width - start, inside)):
                lane = k.lane(minimum(width - start, lanes))
                p.finish(row(number), column + start + lane, value)

    if p.finish_cost < _LONG_EPILOGUE and isinstance(width, int):
        for number, row_sums in enumerate(sums):
            finish(number, row_sums)
        return
    spill = k.scratch(p.arithmetic.dtype, height * len(columns) * lanes)

    def cell(number: Size, vector: int) -> Size:
        return (number * len(columns) + vector) * lanes + k.lane()

    for number, row_sums in enumerate(sums):
        for vector, total in enumerate(row_sums):
            k.store(spill, cell(number, vector), total)
    for position in k.loop(0, height):
        finish(position, (k.load(spill, cell(position, n)) for n in range(len(columns))))


def _prefetch_epilogue(k: KernelBuilder, vectors: Sequence[list[tuple[Buffer, Size]]]) -> None:
    """Prefetches a row of a large result, and of its residual, during the reduction."""
    for places in zip(*vectors, strict=True):
        buffer = places[0][0]
        if 4 * typical(buffer.bytes) >= k.machine.cache_bytes:
            for _, offset in places[:: max(1, _LINE // (k.machine.lanes * buffer.dtype.itemsize))]:
                k.prefetch(buffer, offset, near=False)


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
    k: KernelBuilder, p: Gemm, ahead: NextPanel, column: Size, band: Size, step: Index
) -> None:
    """Prefetches this tile's share of a panel, a little in each round of steps."""
    if address := ahead.panel(column):
        buffer, start = address
        lines = math.ceil(_UNROLL / max(1, typical(ahead.sharers)))
        share = minimum(ceil_divide(_UNROLL * PANEL, maximum(ahead.sharers, 1)), lines * PANEL)
        earlier = band % maximum(ahead.sharers, 1) * ceil_divide(product(p.depth), _UNROLL)
        rounds = earlier + flatten(step, p.depth) // _UNROLL
        for line in range(lines):
            k.prefetch(buffer, start + rounds * share + line * PANEL, near=False)
