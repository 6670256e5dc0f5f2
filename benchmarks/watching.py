"""What it costs to look for changed weights and Python state before each call."""

import argparse
import statistics
import time

import tensmith
from benchmarks import models
from tensmith.cli.timing import wait_until_idle
from tensmith.frontends.torch.calling.model import CompiledModel

SECONDS = 15


def measure(watched: CompiledModel, frozen: CompiledModel, inputs: models.Inputs) -> str:
    """Each check follows an inference, which has pushed what it reads out of the cache."""
    check = watched._current("watch").capture.watch.change
    checks, calls, ratios = [], [], []
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        seconds = []
        for model in watched, frozen, frozen, watched:
            model(*inputs)  # The other's weights are in the cache.
            start = time.perf_counter()
            model(*inputs)
            seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
        change = check()
        checks.append(time.perf_counter() - start)
        assert change is None
        calls += seconds[1:3]
        ratios.append((seconds[0] + seconds[3]) / (seconds[1] + seconds[2]))
    cost, call, ratio = map(statistics.median, (checks, calls, ratios))
    return (
        f"call {call * 1e3:7.2f} ms   check {cost * 1e6:4.0f} µs, {cost / call:5.1%}   "
        f"watched / frozen {ratio:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.watching", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=models.MODELS)
    parser.add_argument("--precision", choices=("fp32", "int8"), default="fp32")
    arguments = parser.parse_args()
    for name in arguments.models:
        workload = models.load(name)
        data = workload.calibration[:4] if arguments.precision == "int8" else None
        watched, frozen = (
            tensmith.compile(
                workload.module,
                workload.example,
                precision=arguments.precision,
                calibration=data,
                freeze=freeze,
            )
            for freeze in (False, True)
        )
        wait_until_idle()
        print(f"{name:12} {measure(watched, frozen, workload.example)}", flush=True)


if __name__ == "__main__":
    main()
