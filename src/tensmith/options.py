"""What a user asks of a build. It travels through the compiler as this one value."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensmith.quant.recipe import Recipe
from tensmith.targets.cpu.platform import Platform
from tensmith.targets.npu.devices import Npu


@dataclass(frozen=True)
class Options:
    target: Platform
    threads: int | None  # None leaves it to the machine that runs the model
    fallback: bool = False
    dump: Path | None = None
    passes: tuple[Callable[[Any], Any], ...] = ()  # the user's, on the FX graph
    recipe: Recipe = field(default_factory=Recipe)
    npu: Npu | None = None  # With one, `target` is what simulates it.
    requires_full_delegation: bool = False
    gpu: bool = False  # With one, `target` and `threads` have no effect.
    tune: bool = False
    range_check: bool = False  # whether a call fails on what a fixed int8 range would ruin
    tile_ranks: tuple[int, ...] = ()  # by step, as tuning has found them
