"""This checkout beside an earlier commit, on the benchmark's models, in one run."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import tensmith
from benchmarks import models
from tensmith.cli.timing import burst

ROOT = Path(__file__).parents[1]
TURNS = 30

# It uses only what every release offers.
BUILD = """
import sys, time, tensmith
from benchmarks import models
name, precision, path = sys.argv[1:]
workload, build = models.load(name), tensmith.compile
data = workload.calibration[:8] if precision == "int8" else None
start = time.perf_counter()
fast = build(workload.module, workload.example, threads=2, precision=precision, calibration=data)
print(time.perf_counter() - start)
fast.save(path)
"""


def build(source: Path, name: str, precision: str, path: Path) -> float:
    """The seconds that it took, with an empty cache."""
    search = os.pathsep.join(map(str, (source, *sys.path)))
    environment = os.environ | {"PYTHONPATH": search, "TENSMITH_CACHE_DIR": f"{path}.cache"}
    command = [sys.executable, "-c", BUILD, name, precision, str(path)]
    return float(subprocess.check_output(command, env=environment, cwd=ROOT))


def compare(old_source: Path, name: str, precision: str, folder: Path) -> None:
    """Both files run in this process, and take turns, so that a slow spell falls on both."""
    paths = [folder / f"{name}-{precision}-{age}.tsm" for age in ("old", "new")]
    sources = old_source, ROOT / "src"
    seconds = [build(x, name, precision, path) for x, path in zip(sources, paths, strict=True)]
    arrays = [tensor.numpy() for tensor in models.load(name).held_out[0]]
    calls = [partial(tensmith.load(path), *arrays) for path in paths]
    turns = [[statistics.median(burst(call)) for call in calls] for _ in range(TURNS)]
    ratio = statistics.median(new / old for old, new in turns)
    old, new = (statistics.median(times) * 1e3 for times in zip(*turns, strict=True))
    sizes = " -> ".join(f"{path.stat().st_size / 1e6:.0f}" for path in paths)
    print(
        f"{name:12} {precision:5} {old:7.2f} -> {new:7.2f} ms, {ratio:.3f}x the time; "
        f"file {sizes} MB; build {seconds[0]:.1f} -> {seconds[1]:.1f} s",
        flush=True,
    )
    for path in paths:
        path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regression", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", arguments.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        for name in arguments.models:
            for precision in arguments.precisions:
                compare(Path(folder, "src"), name, precision, Path(folder))


if __name__ == "__main__":
    main()
