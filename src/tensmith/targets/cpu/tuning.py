"""`tune=True`: times a model with each of the best few register tiles, and keeps the fastest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import Array
from tensmith.core.progress import log
from tensmith.targets.cpu.pipeline import CpuCompiled, CpuTarget
from tensmith.targets.dump import Dump

RANKS = 3
_ROUNDS = 12
_LEAST_GAIN = 1.03  # Less is noise.


def tuned(plain: CpuCompiled, entry: str, inputs: Sequence[Array]) -> CpuTarget:
    log.info("Timing tiles")
    inputs = [*inputs, *[np.zeros((), np.int64)] * plain.program.entries[entry].draws]  # a key
    targets = [replace(plain.target, tile_rank=rank) for rank in range(RANKS)]
    builds = [x.compile(plain.program, plain.recipe, Dump(None)).load(entry) for x in targets]
    rounds = [[sum(x.time_steps(inputs)) for x in builds] for _ in range(_ROUNDS)]
    return targets[np.argmin(np.median(rounds, 0) * [1, *[_LEAST_GAIN] * (RANKS - 1)])]
