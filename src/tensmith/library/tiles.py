"""Chooses the register tile of a GEMM, by a cost model of the core."""

import math
from dataclasses import dataclass
from functools import cache

from tensmith.core.machine import Machine
from tensmith.core.symbolic import Size, typical
from tensmith.graph.ops import PANEL

_MAX_ROWS = 14
MAX_SCATTERED_ROWS = 8  # if each needs an address register
_MAX_VECTORS = 8
_FMA_LATENCY = 4.5  # cycles, with a margin: a tile of exactly 8 accumulators runs a little short
_FIRST_CACHE_BYTES = 24 << 10  # that weights may take of it
# What a line of weights from L2 adds. On a Skylake server core, tiles of 14x32 and
# 8x48 run a transformer's layers a fifth faster than 6x64, which needs more such lines.
_CYCLES_PER_LINE = 0.5
_NEARLY_AS_FAST = 1.2  # by the model, for a tile to be worth timing


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    streams: bool  # whether the weights are too many to stay in the L1 cache


@dataclass(frozen=True)
class StepCost:
    """The instructions and registers that one step of the reduction takes."""

    each: int = 1  # instructions for each accumulator
    widening: int = 0  # instructions for each vector of weights
    copies: int = 1  # registers for each vector of weights
    spare: int = 0  # further registers
    broadcasting: int = 0  # instructions for each value of the left operand


_PLAIN = StepCost()


def choose_tile(
    machine: Machine,
    rows: Size,
    columns: Size,
    depth: Size,
    line: Size | None = None,
    cost: StepCost = _PLAIN,
    divides: int | None = None,
) -> Tile:
    """The fastest tile. Whole tiles must make up `divides` columns, if that is given.

    `line` is the number of rows at a time that are evenly spaced in memory, if not all are.
    """
    is_exact = isinstance(rows, int)

    def shares_address(height: int) -> bool:
        if line is None or not isinstance(line, int):
            return line is None
        return line % height == 0 or height % line == 0

    # Short vectors need no tall tile to fill the registers, and Arm's offsets reach only so far.
    most = _MAX_ROWS if machine.lanes > 4 else MAX_SCATTERED_ROWS
    tallest = min(rows, most) if isinstance(rows, int) else most
    heights = [h for h in range(tallest, 0, -1) if h <= MAX_SCATTERED_ROWS or shares_address(h)]
    sizes = (max(1, typical(size)) for size in (rows, columns, depth))
    return _fastest(machine, cost, tuple(heights), is_exact, divides, *sizes)


@cache
def _fastest(
    machine: Machine,
    cost: StepCost,
    heights: tuple[int, ...],
    is_exact: bool,
    divides: int | None,
    rows: int,
    columns: int,
    depth: int,
) -> Tile:
    """Ranks the tiles for a core that starts two multiply-adds and two loads in each cycle."""
    needed = math.ceil(columns / machine.lanes)
    streams = 4 * columns * depth > _FIRST_CACHE_BYTES

    def cycles(height: int, vectors: int) -> float:
        if not height * vectors:
            return 0
        loads = height + vectors
        waiting = streams * _CYCLES_PER_LINE * vectors * machine.lanes / PANEL
        instructions = (height * cost.each + cost.widening) * vectors + height * cost.broadcasting
        return max(instructions / 2, loads / 2, _FMA_LATENCY) + loads / 20 + waiting

    def total(height: int, vectors: int) -> float:
        strips = [(needed // vectors, vectors), (1, needed % vectors)]
        # A dynamic number of rows has no typical rest. On average, half of the last tile is idle.
        idle = 0.5 if height <= MAX_SCATTERED_ROWS else 0.25
        exact_bands = [(rows // height, height), (1, rows % height)]
        bands = exact_bands if is_exact else [(max(1, rows / height + idle), height)]
        return sum(m * n * cycles(h, v) for m, h in bands for n, v in strips)

    def suits(height: int, vectors: int) -> bool:
        width = vectors * machine.lanes
        fits = (height + cost.copies) * vectors + 1 + cost.spare <= machine.registers
        whole_panels = width % PANEL == 0 or PANEL % width == 0 or vectors == needed
        # Weights that are read again for each row of tiles should stay in the core's cache.
        stays = width <= PANEL or height >= rows or 8 * width * depth <= machine.cache_bytes
        return fits and whole_panels and stays and (divides or width) % width == 0

    widths = range(min(needed, _MAX_VECTORS), 0, -1)
    shapes = [(h, v) for h in heights for v in widths if suits(h, v)]
    ranked = sorted(shapes, key=lambda shape: total(*shape))
    # Tiles of one width differ little, so the best of each width goes before the second of any.
    places = [[v for _, v in ranked[:n]].count(shape[1]) for n, shape in enumerate(ranked)]
    near = [n for n, x in enumerate(ranked) if total(*x) <= _NEARLY_AS_FAST * total(*ranked[0])]
    height, vectors = ranked[sorted(near, key=places.__getitem__)[machine.tile_rank % len(near)]]
    return Tile(height, vectors * machine.lanes, streams)
