"""Times each step of Tensmith's plan for one model, against the machine's peak."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from rich.console import Console

import tensmith
from benchmarks import models, report
from benchmarks.engines import Settings, with_tensmith
from benchmarks.peak import peak_multiply_adds
from tensmith.cli.timing import wait_until_idle
from tensmith.quant.recipe import PRECISIONS
from tensmith.runtime.threads import default_threads

TRIALS = 30


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("model", choices=models.MODELS | models.UNTUNED)
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--threads", type=int, default=default_threads())
    arguments = parser.parse_args()

    workload = models.load(arguments.model)
    settings = Settings(arguments.threads, arguments.precision)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tsm")
        with_tensmith(workload, settings, path.parent).save(path)
        loaded = tensmith.load(path)
    wait_until_idle()
    peak_flops = 2 * peak_multiply_adds(arguments.threads)
    arrays = [tensor.numpy() for tensor in workload.example]
    trials = [loaded.entries["forward"]._executable.time_steps(arrays) for _ in range(TRIALS)]
    medians = [statistics.median(step) for step in zip(*trials, strict=True)]
    total = sum(medians)

    title = f"{arguments.model}, {arguments.threads} threads, peak {peak_flops / 1e9:.0f} GFLOP/s"
    table = report.new_table(title, "step", "µs", "of time", "GFLOP/s", "of peak", "GB/s")
    table.add_column("last module")

    def add_row(name: str, seconds: float, flops: int, size: int, module: str = "") -> None:
        seconds = max(seconds, 1e-9)  # the clock's resolution
        table.add_row(
            name,
            f"{seconds * 1e6:,.0f}",
            f"{seconds / total:.1%}",
            f"{flops / seconds / 1e9:.1f}",
            f"{flops / seconds / peak_flops:.0%}",
            f"{size / seconds / 1e9:.1f}",
            module,
        )

    plan = loaded.plan
    for step, seconds in zip(plan, medians, strict=True):
        add_row(step.name, seconds, step.flops, step.bytes, *step.modules[-1:])
    table.add_section()
    add_row("all", total, sum(step.flops for step in plan), sum(step.bytes for step in plan))
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)


if __name__ == "__main__":
    main()
