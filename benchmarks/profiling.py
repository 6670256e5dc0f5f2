"""What the profiler costs on MobileNetV2, and how much of a call its steps account for."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tensmith
from benchmarks import models
from benchmarks.engines import Settings, with_tensmith
from tensmith import profiler
from tensmith.cli.timing import wait_until_idle
from tensmith.profiler import tree
from tensmith.profiler.hatchet import read_hatchet
from tensmith.quant.recipe import PRECISIONS
from tensmith.runtime.threads import default_threads

PAIRS, CALLS = 200, 10


def timed(call: Callable[[], object]) -> list[float]:
    """The seconds of each of a few calls in a row."""
    seconds = []
    for _ in range(CALLS):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def show_cost(label: str, call: Callable[[], object], name: Path, data: str) -> None:
    """Neighbouring bursts meet the same noise, so the ratio is taken pair by pair."""
    ratios, shares = [], []
    for _ in range(PAIRS):
        timed(call)
        off = timed(call)
        profiler.start(name, data=data)
        call()  # The first pays for the profile's start.
        with profiler.scope("timed"):
            on = timed(call)
        profiler.finalize()
        ratios.append(statistics.median(on) / statistics.median(off))
        if data == "tree":
            nodes = read_hatchet(name.with_suffix(".hatchet")).root.children["timed"].walk()
            steps = sum(x.number(tree.TIME) for x in nodes if tree.OPERATORS in x.metrics)
            shares.append(steps / 1e9 / sum(on))
    share = f"   steps / call {statistics.median(shares):.3f}" if shares else ""
    print(f"{label:26} on / off {statistics.median(ratios):.3f}{share}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profiling", description=__doc__)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["fp32", "int8"])
    workload = models.load("mobilenetv2")
    (x,) = workload.example
    for precision in parser.parse_args().precisions:
        with tempfile.TemporaryDirectory() as folder:
            name = Path(folder, "model")
            fast = with_tensmith(workload, Settings(default_threads(), precision), name.parent)
            fast.save(name)
            loaded, array = tensmith.load(name), x.numpy()
            wait_until_idle()
            show_cost(f"{precision}, file", partial(loaded, array), name, "tree")
            show_cost(f"{precision}, file, trace", partial(loaded, array), name, "trace")
            show_cost(f"{precision}, in process", partial(fast, x), name, "tree")


if __name__ == "__main__":
    main()
