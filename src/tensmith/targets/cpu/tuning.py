"""Times the best few register tiles of each step, and remembers the winners for this CPU."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from tensmith.core.dtypes import Array
from tensmith.pipeline import Built
from tensmith.runtime import host
from tensmith.runtime.executable import Executable
from tensmith.targets.cpu.cache import default_cache

RANKS = 4
_ROUNDS = 12
_LEAST_GAIN = 1.03  # Less is noise.


def tune_tiles(
    plain: Built,
    build: Callable[[tuple[int, ...]], Built],
    inputs: Sequence[Array],
    threads: int | None,
) -> tuple[int, ...]:
    """The rank of the tile for each step. `build` takes such ranks, and `plain` has none."""
    first, cache = Executable(plain.artifact, threads), default_cache()
    key = f"tiles for {host.processor()} on {first.threads}\n{plain.source}"
    if (known := cache.get(key)) is not None:
        return tuple(known)
    logging.getLogger("tensmith").info("Timing tiles")
    steps = first.manifest.steps
    others = (build((rank,) * len(steps)).artifact for rank in range(1, RANKS))
    executables = [first, *(Executable(artifact, threads) for artifact in others)]
    rounds = [[x.time_steps(inputs, 1) for x in executables] for _ in range(_ROUNDS)]
    seconds = np.median(rounds, axis=0)
    seconds[0] /= _LEAST_GAIN

    # Equal layers decide together: that is more evidence, and they go on sharing their code.
    alike = defaultdict(list)
    for number, step in enumerate(steps):
        alike[step.name, step.flops, step.bytes].append(number)
    ranks = np.zeros(len(steps), np.uint8)
    for numbers in alike.values():
        ranks[numbers] = seconds[:, numbers].sum(axis=1).argmin()
    cache.put(key, ranks.tobytes())
    return tuple(ranks.tolist())
