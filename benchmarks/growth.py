"""Each family of operators beside eager PyTorch, at its usual size and at ten times that.

To add a case, give it a row in `families.py`. One that is over twice as slow as eager, or that
grows faster than both its job and eager do, is marked. What an empty call takes on each side is
subtracted from the ratios: that is a few microseconds for a whole model, not for each operator.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import tensmith
from benchmarks.families import FAMILIES, SCALE, Case, fixed
from tensmith.frontends.torch.calling.comparison import peak_error
from tensmith.frontends.torch.internals import tree_leaves

TURNS = 3
BURST_SECONDS = 0.02
FLOOR = 2e-6  # seconds, below which a difference of two times is noise
SLOW = 2  # our time over eager's
STEEP = 2  # our growth over the job's: a tensor that outgrows a cache accounts for that much


def best_seconds(calls: Sequence[Callable[[], Any]], clock: Callable[[], float]) -> list[float]:
    """The calls take turns, so that noise affects all alike."""
    best = [float("inf")] * len(calls)
    for _ in range(TURNS):
        for number, call in enumerate(calls):
            end = clock() + BURST_SECONDS
            while (start := clock()) < end:
                call()
                best[number] = min(best[number], clock() - start)
    return best


def measure(case: Case, scale: int, threads: int) -> list[float]:
    """Our seconds, and eager's."""
    inputs = case.inputs(scale)
    inputs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    model = case.model.eval() if isinstance(case.model, nn.Module) else lambda *x: case.model(*x)
    calls = [partial(f, *inputs) for f in (tensmith.compile(model, inputs, threads=threads), model)]
    error = max(map(peak_error, *(tree_leaves(call()) for call in calls)))
    assert case.draws or error < 1e-3, f"the result is off by {error:.0e}"
    # On one thread, CPU time leaves out what else the machine is running.
    return best_seconds(calls, time.process_time if threads == 1 else time.perf_counter)


@cache
def overheads(threads: int) -> list[float]:
    return measure(Case(torch.neg, fixed(1)), 1, threads)


def show(label: str, case: Case, threads: int) -> None:
    (ours, eager), (more, more_eager) = (
        [
            max(a - b, FLOOR)
            for a, b in zip(measure(case, n, threads), overheads(threads), strict=True)
        ]
        for n in (1, SCALE)
    )
    is_slow = max(ours / eager, more / more_eager) > SLOW
    is_steep = more / ours > max(STEEP * case.job, more_eager / eager)
    print(
        f"| {label} | {ours * 1e3:.3f} | {ours / eager:.2f} | {more / more_eager:.2f} "
        f"| {more / ours:.1f} | {case.job} | {'slow ' * is_slow}{'steep ' * is_steep}|",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--cases", nargs="+", default=[""], help="only labels with these words")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    print(f"| Case | Ours, ms | Ours / eager | At {SCALE}x | Our growth | The job's | |")
    print("|---" * 7 + "|")
    with torch.no_grad():
        for family in arguments.families:
            for name, case in FAMILIES[family].items():
                if any(words in f"{family}: {name}" for words in arguments.cases):
                    show(f"{family}: {name}", case, arguments.threads)


if __name__ == "__main__":
    main()
