"""Times a cold build beside a bare `torch.export`, and a warm start, each in a new process."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import time

import torch

import tensmith
from benchmarks import models


def timed(name: str, job: str) -> float:
    """From a loaded model to its first result. Imports are not counted."""
    workload = models.load(name)
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    importlib.import_module("tensmith.frontends.torch.calling.warm_start")
    start = time.perf_counter()
    if job == "export":
        torch.export.export(workload.module, workload.example)
    else:
        data = workload.calibration if job == "int8" else None
        tensmith.compile(workload.module, precision=job, calibration=data)(*workload.example)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.builds", description=__doc__)
    everything = models.MODELS | models.UNTUNED
    parser.add_argument("--models", nargs="+", choices=everything, default=list(models.MODELS))
    parser.add_argument("--job", choices=("export", "fp32", "int8"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(timed(*arguments.models, arguments.job))
        return
    print(
        "| Model | torch.export, s | float32: cold, warm | int8: cold, warm |\n" + "|---" * 4 + "|"
    )
    for name in arguments.models:
        seconds = []
        for job, runs in (("export", 1), ("fp32", 2), ("int8", 2)):
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, "-m", __spec__.name, "--models", name, "--job", job]
                environment = os.environ | {"TENSMITH_CACHE_DIR": cache}
                times = (subprocess.check_output(command, env=environment) for _ in range(runs))
                seconds.append(", ".join(f"{float(x):.2f}" for x in times))
        print(f"| {name} | {' | '.join(seconds)} |", flush=True)


if __name__ == "__main__":
    main()
