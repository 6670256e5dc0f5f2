"""Shares a Winograd convolution's tiles and output channels out among tasks."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from tensmith.core.machine import Machine

_MAX_TILES = 56  # in a block, which must stay in the core's cache


class BlockCosts(NamedTuple):
    """What a task spends on each, beside their products. The unit is one tile by one column."""

    tile: float
    column: float


def choose_block(
    machine: Machine, tiles: int, columns: int, widths: Iterable[int], costs: BlockCosts
) -> tuple[int, int]:
    """The tiles and the columns of a task, with which the last thread finishes soonest."""

    def duration(block: tuple[int, int]) -> tuple[float, int]:
        height, width = block[0], min(block[1], columns)
        tasks = math.ceil(tiles / height) * math.ceil(columns / width)
        each = costs.tile * height + (costs.column + height) * width
        return math.ceil(tasks / machine.threads) * each, block[1]

    fewest = math.ceil(tiles / _MAX_TILES)
    heights = [math.ceil(tiles / count) for count in range(fewest, fewest + 2 * machine.threads)]
    return min(itertools.product(heights, widths), key=duration)
