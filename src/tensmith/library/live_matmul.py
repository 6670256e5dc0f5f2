"""Matrix multiplication of two operands that only exist at run time, as in training.

As in Goto's GEMM, a task packs one block of the right operand at a time into its scratch, and takes
its rows through that. Packing reads through views, so a transpose or an im2col costs no pass of its
own. The left operand is packed too, unless its rows lie along the reduction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tensmith.core.machine import Machine
from tensmith.core.shapes import Index, broadcast_index, unflatten
from tensmith.core.symbolic import (
    Size,
    Symbol,
    bounds,
    ceil_divide,
    minimum,
    product,
    round_up,
    stride,
    typical,
)
from tensmith.graph.ir import Node
from tensmith.graph.ops import PANEL
from tensmith.kernel.builder import Span
from tensmith.kernel.ir import Buffer, Register, lane_of
from tensmith.library import gemm, maths
from tensmith.library.fused_stage import FusedStage
from tensmith.library.matmul import first_row_axis
from tensmith.library.tiles import Tile, choose_tile

# The most steps in a block. They do not depend on the machine, so neither does the order of sums.
_WHOLE_DEPTH, _PART_DEPTH = 640, 192
_CACHE_SHARE = 0.55  # for a block of the right operand
_MOST_ROWS = 528  # that share one, and whose partial sums wait in scratch
_PACKING = 10  # multiply-adds, that packing an element is worth


@dataclass(frozen=True)
class _Operand:
    """It is indexed by a line, which is a row or a column of the result, and by a step."""

    fused: FusedStage
    node: Node
    index: Callable[[Size, Size], Index]
    lines: Size
    steps: Size

    def read(self, line: Size, step: Size) -> Register:
        return self.fused.read(self.node, self.index(line, step))

    def is_dense(self, along_steps: bool) -> bool:
        at = Symbol("at", 0, (self.steps if along_steps else self.lines) - 1)
        index = self.index(0, at.expr) if along_steps else self.index(at.expr, 0)
        place = self.fused.address(self.node, index)
        return place is not None and stride(place[1], at) == 1

    def prefetch(self, corner: Index, block: tuple[int, int], share: Size, shares: int) -> None:
        """A share of a block, whose runs of memory are too short for the hardware to."""
        k, along_steps = self.fused.k, self.is_dense(along_steps=True)
        runs, length = block if along_steps else block[::-1]
        width = math.ceil(length / PANEL)
        count = math.ceil(runs * width / shares)
        for number in k.loop(share * count, (share + 1) * count):
            offsets = number // width, number % width * PANEL
            line, step = offsets if along_steps else offsets[::-1]
            place = self.fused.address(self.node, self.index(corner[0] + line, corner[1] + step))
            if place and typical(place[0].bytes) > k.machine.cache_bytes:
                k.prefetch(*place, near=False)


@dataclass(frozen=True)
class _Blocking:
    tile: Tile
    packs_left: bool
    band: int  # rows that are packed together
    height: int  # of a task
    width: int
    steps: int
    is_whole: bool  # whether those are the whole reduction


def emit_live_matmul(fused: FusedStage) -> None:
    k, node = fused.k, fused.stage.anchor
    assert node is not None
    a, b = node.operands
    split = first_row_axis(node, b.shape[:-2])
    rows, columns, depth = product(node.shape[split:-1]), node.shape[-1], a.shape[-1]
    batch: Index = (0,) * split

    def leading(row: Size) -> Index:
        return (*batch, *unflatten(row, node.shape[split:-1]))

    def in_left(row: Size, step: Size) -> Index:
        return broadcast_index((*leading(row), step), a.shape)

    def in_right(column: Size, step: Size) -> Index:
        return broadcast_index((*leading(0)[:-1], step, column), b.shape)

    left, right = (
        _Operand(fused, a, in_left, rows, depth),
        _Operand(fused, b, in_right, columns, depth),
    )
    blocks = _choose_blocks(k.machine, product(node.shape[:split]), left, right)
    grid = ceil_divide(rows, blocks.height), ceil_divide(columns, blocks.width)
    place = k.tasks(*node.shape[:split], *grid)
    batch = place[:-2]
    whole = gemm.Gemm(
        rows,
        columns,
        (depth,),
        left=lambda row, step, _: left.read(row, step[0]),
        right=lambda step, column: right.read(column, step[0]),
        finish=lambda row, column, value: fused.finish((*leading(row), column), value),
        finish_cost=fused.cost,
        epilogue_io=lambda row, column: fused.epilogue_io((*leading(row), column)),
    )
    task = _Task(blocks, left, right, *place[-2:])
    if blocks.is_whole:
        task.multiply(whole, Span.whole(depth))
    else:
        task.multiply_in_parts(whole)


def _choose_blocks(machine: Machine, matrices: Size, left: _Operand, right: _Operand) -> _Blocking:
    """The largest that fit, and that give each thread an even share."""
    is_whole = (deepest := bounds(left.steps)[1]) <= _WHOLE_DEPTH
    steps = typical(round_up(max(1, deepest), PANEL)) if is_whole else _PART_DEPTH
    tile = choose_tile(machine, left.lines, right.lines, min(steps, typical(left.steps)))
    packs_left = not left.is_dense(along_steps=True)
    band = math.lcm(tile.rows, PANEL) if packs_left else tile.rows
    count, rows, columns = (max(1, typical(size)) for size in (matrices, left.lines, right.lines))
    strip, room = math.lcm(tile.columns, PANEL), int(_CACHE_SHARE * machine.cache_bytes)

    def cost(block: tuple[int, int]) -> float:
        height, width = map(min, block, (rows, columns))
        tasks = count * math.ceil(rows / height) * math.ceil(columns / width)
        work = height * width + _PACKING * (height + width)
        return math.ceil(tasks / machine.threads) * work

    heights = range(band, min(rows, _MOST_ROWS) + band, band)
    widths = range(strip, max(1, min(columns, room // (4 * steps) - strip + 1)) + strip, strip)
    height, width = min(((x, y) for x in heights for y in widths), key=cost)
    return _Blocking(tile, packs_left, band, height, width, steps, is_whole)


class _Task:
    def __init__(
        self, blocks: _Blocking, left: _Operand, right: _Operand, row_part: Size, column_part: Size
    ) -> None:
        self.k, self.blocks, self.left, self.right = left.fused.k, blocks, left, right
        self.rows = Span.part(left.lines, blocks.height, row_part)
        self.columns = Span.part(right.lines, blocks.width, column_part)

    def multiply_in_parts(self, whole: gemm.Gemm) -> None:
        k, blocks, dtype = self.k, self.blocks, whole.arithmetic.dtype
        sums = k.scratch(dtype, blocks.height * blocks.width)

        def cell(row: Size, column: Size) -> Size:
            return (row - self.rows.start) * blocks.width + column - self.columns.start

        def accumulate(row: Size, column: Size, value: Register) -> None:
            k.store(sums, cell(row, column), k.apply("add", k.load(sums, cell(row, column)), value))

        for vector in k.vectors(Span.whole(sums.size)):
            k.store(sums, vector, k.immediate(0, dtype))
        p = replace(
            whole, finish=accumulate, finish_cost=2, accumulates=True, epilogue_io=lambda *_: []
        )
        for part in k.loop(0, ceil_divide(self.left.steps, blocks.steps)):
            self.multiply(p, Span.part(self.left.steps, blocks.steps, part))
        for row in k.loop(self.rows.start, self.rows.stop):
            for column in k.vectors(self.columns):
                whole.finish(row, column, k.load(sums, cell(row, column)))

    def multiply(self, p: gemm.Gemm, depth: Span) -> None:
        k, blocks, band = self.k, self.blocks, self.blocks.band
        pitch = blocks.steps + 1  # A gap keeps the panels out of each other's sets of the cache.
        panels = k.scratch(p.arithmetic.dtype, blocks.width * pitch)

        def cell(column: Size, step: Size) -> Size:
            return ((column - self.columns.start) // PANEL * pitch + step) * PANEL + column % PANEL

        self._pack_right(panels, depth, lambda column, step: cell(column, step - depth.start))
        p = replace(
            p,
            depth=(depth.stop - depth.start,),
            left=lambda row, step, _: self.left.read(row, depth.start + step[0]),
            right=lambda step, column: k.load(panels, cell(column, step[0])),
            panel=lambda column: (panels, cell(column, 0)),
        )
        if not blocks.packs_left:
            self._multiply_rows(p, self.rows, depth)
            return
        for number in k.loop(self.rows.start // band, ceil_divide(self.rows.stop, band)):
            rows = Span.part(p.rows, band, number)
            self._multiply_rows(replace(p, left=self._pack_left(rows, depth)), rows, depth)

    def _pack_left(self, rows: Span, depth: Span) -> Callable[[Size, Index, int], Register]:
        """Tile by tile, so that each stays in the first cache. A store's surplus is overwritten."""
        k, height, lanes = self.k, self.blocks.tile.rows, self.k.machine.lanes
        pitch = height * self.blocks.steps + 2 * PANEL
        packed = k.scratch(self.left.node.dtype, self.blocks.band // height * pitch)

        def cell(row: Size, step: Size) -> Size:
            return (row - rows.start) // height * pitch + step * height + row % height

        for step in k.loop(depth.start, depth.stop):
            for first, count in k.strips(rows, height):
                for start in range(0, height, lanes):
                    for _ in k.when(count - start):
                        lane = k.lane(minimum(count - start, lanes))
                        value = k.in_use(
                            lane_of(lane), self.left.read(first + start + lane, step), 0
                        )
                        k.store(packed, cell(first, step - depth.start) + start + k.lane(), value)
        return lambda row, step, _: k.load(packed, cell(row, step[0]))

    def _multiply_rows(self, p: gemm.Gemm, rows: Span, depth: Span) -> None:
        k, tile = self.k, self.blocks.tile
        for band in gemm.row_tiles(k, rows, tile.rows):
            for column, count in k.strips(self.columns, tile.columns):
                self._prefetch(band[0] - self.rows.start, column - self.columns.start, depth.start)
                gemm.multiply_tile(k, p, tile, band, column, count)

    def _prefetch(self, row: Size, column: Size, step: Size) -> None:
        """Each tile of a block takes a share of the next band, and of the next block."""
        x, tile = self.blocks, self.blocks.tile
        strips = x.width // tile.columns
        number = row // tile.rows * strips + column // tile.columns
        in_band, in_block = (rows // tile.rows * strips for rows in (x.band, x.height))
        later = (row // x.band + 1) * x.band
        corner = self.rows.start + later % x.height, step + later // x.height * x.steps
        if x.packs_left:
            self.left.prefetch(corner, (x.band, x.steps), number % in_band, in_band)
        first = self.columns.start
        corner = (first + x.width, step) if x.is_whole else (first, step + x.steps)
        self.right.prefetch(corner, (x.width, x.steps), number, in_block)

    def _pack_right(self, panels: Buffer, depth: Span, cell: Callable[[Size, Size], Size]) -> None:
        k, lanes, columns = self.k, self.k.machine.lanes, self.columns

        def copy(column: Size, step: Size) -> None:
            k.store(panels, cell(column, step), self.right.read(column, step))

        for _ in k.when(columns.stop % PANEL):  # Tiles read the last panel to its end.
            for step in k.loop(depth.start, depth.stop):
                for lane in k.vectors(Span.whole(PANEL)):
                    start = cell(columns.extent // PANEL * PANEL, step)
                    k.store(panels, start + lane, k.immediate(0, panels.dtype))
        if self.right.is_dense(along_steps=False):
            for step in k.loop(depth.start, depth.stop):
                for column in k.vectors(columns):
                    copy(column, step)
            return
        turns = self.right.is_dense(along_steps=True)
        for left, width in k.strips(columns, lanes):
            for top, height in k.strips(depth, lanes) if turns else [(depth.start, None)]:
                if height == width == lanes:
                    lines = [self.right.read(left + n, top + k.lane()) for n in range(lanes)]
                    for n, row in enumerate(maths.transpose(k, lines)):
                        k.store(panels, cell(left + k.lane(), top + n), row)
                    continue
                for step in k.loop(top, depth.stop if height is None else top + height):
                    copy(left + k.lane(width), step)
