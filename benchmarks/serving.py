"""What a server sees: start-up, a long run on many threads, idling, and a busy neighbour."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import venv
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import tensmith
from tensmith.cli.timing import burst, wait_until_idle

ROOT = Path(__file__).parents[1]
STARTS, TURNS = 15, 12
CALLERS, CALLS = 8, 100_000
IDLE_SECONDS = 2
IMAGE, ROWS = (1, 3, 224, 224), (24, 128)

# Each prints the time at which it is done, and the most memory that it has had resident.
_REPORT = """
import time
print(time.monotonic(), open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
ONLY_NUMPY = "import numpy" + _REPORT
FIRST_RESULT = (
    f"import numpy, sys, tensmith; tensmith.load(sys.argv[1])(numpy.ones({IMAGE}, 'float32'))"
    + _REPORT
)
SMALL_MODEL = f"""
import sys, tensmith, torch
layers = torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, 16)
tensmith.compile(torch.nn.Sequential(*layers), (torch.ones{ROWS},), threads=2).save(sys.argv[1])
"""


def base_install(folder: Path) -> Path:
    """The Python of a new virtual environment that has Tensmith without any extra."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    install = ["--python", python, "install", "--quiet", "-c", ROOT / "constraints.txt", ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return python


def start(python: Path, script: str, model: Path) -> tuple[float, float]:
    """The seconds and the megabytes of a process with nothing in its environment."""
    before = time.monotonic()
    output = subprocess.check_output([python, "-I", "-c", script, model], env={"PATH": ""})
    end, kilobytes = map(float, output.split())
    return end - before, kilobytes * 1024 / 1e6


def show_start_up(python: Path, model: Path) -> None:
    runs = [[start(python, x, model) for x in (ONLY_NUMPY, FIRST_RESULT)] for _ in range(STARTS)]
    (bare_seconds, bare_memory), (seconds, memory) = np.median(runs, 0)
    best = min(ours[0] for _, ours in runs)
    print(
        f"first result     {seconds:.3f} s (best {best:.3f}); Python and NumPy {bare_seconds:.3f} s"
    )
    print(f"peak memory      {memory - bare_memory:.1f} MB above NumPy's {bare_memory:.1f} MB")


def resident_bytes() -> int:
    return int(Path("/proc/self/smaps_rollup").read_text().partition("Rss:")[2].split()[0]) * 1024


def show_long_run(path: Path) -> None:
    model, serial = (tensmith.load(path, threads=threads) for threads in (2, 1))
    inputs = np.random.default_rng(0).standard_normal((CALLERS, *ROWS), np.float32)
    same, memory = [0] * CALLERS, []
    tenth = threading.Barrier(CALLERS, lambda: memory.append(resident_bytes()))

    def call(number: int) -> None:
        expected = serial(inputs[number]).tobytes()
        for _ in range(10):
            for _ in range(CALLS // CALLERS // 10):
                same[number] += model(inputs[number]).tobytes() == expected
            tenth.wait()

    callers = [threading.Thread(target=call, args=(number,)) for number in range(CALLERS)]
    before = time.perf_counter()
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    print(
        f"{CALLERS} callers        {sum(same):,} of {CALLS:,} results identical, in "
        f"{time.perf_counter() - before:.1f} s; memory {memory[-1] - memory[0]:+,} bytes after the "
        "first tenth"
    )


def show_idle(path: Path) -> None:
    model = tensmith.load(path, threads=2)
    wait_until_idle()
    model(np.ones(IMAGE, np.float32))
    time.sleep(0.01)
    before = time.process_time()
    time.sleep(IDLE_SECONDS)
    print(
        f"idle             {(time.process_time() - before) * 1e3:.2f} ms of CPU in {IDLE_SECONDS} s"
    )


@contextlib.contextmanager
def busy_neighbour() -> Iterator[None]:
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            yield
        finally:
            neighbour.kill()


def show_latency(label: str, path: Path) -> None:
    """One thread and two take turns, so that a slow spell falls on both."""
    x = np.ones(IMAGE, np.float32)
    calls = [partial(tensmith.load(path, threads=threads), x) for threads in (1, 2)]
    turns = [[burst(call) for call in calls] for _ in range(TURNS)]
    samples = [np.concatenate(bursts) * 1e3 for bursts in zip(*turns, strict=True)]
    for name, statistic in (
        ("median", statistics.median),
        ("mean", statistics.fmean),
        ("99th percentile", partial(np.percentile, q=99)),
    ):
        one, two = map(statistic, samples)
        print(f"{label:16} {name}: 1 thread {one:.2f} ms, 2 threads {two:.2f} ms, {two / one:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--model", type=Path, help="MobileNetV2, if it is compiled already")
    given = parser.parse_args().model
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Children inherit these cores.
    with tempfile.TemporaryDirectory() as folder:
        # Other processes compile, so that none of PyTorch's threads is in this one.
        mobilenet, small = given or Path(folder, "mobilenetv2.tsm"), Path(folder, "small.tsm")
        if not given:
            command = ["-m", "tensmith", "compile", "example:mobilenetv2", "-o", mobilenet]
            subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
        subprocess.run([sys.executable, "-c", SMALL_MODEL, small], check=True)
        show_start_up(base_install(Path(folder, "base")), mobilenet)
        show_long_run(small)
        show_idle(mobilenet)
        show_latency("alone", mobilenet)
        with busy_neighbour():
            show_latency("busy neighbour", mobilenet)


if __name__ == "__main__":
    main()
