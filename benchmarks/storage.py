"""What weights and state cost: in a file, in a build's memory, and when they change."""

import argparse
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import tensmith
from benchmarks import models
from tensmith.cli.timing import median_seconds

MEGABYTE = 1e6
ROW = 1024  # floats
# A Llama's width, layers and vocabulary, for float32 weights of about so many megabytes.
LLAMAS = {100: (512, 3, 32_000), 1000: (1536, 7, 32_000)}


def memory(field: str = "VmRSS") -> float:
    """In megabytes. VmHWM is the most that has been resident."""
    text = Path("/proc/self/status").read_text()
    return int(text.partition(f"{field}:")[2].split()[0]) * 1024 / MEGABYTE


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Cache(nn.Module):
    def __init__(self, megabytes: int) -> None:
        super().__init__()
        self.rows = nn.Buffer(torch.zeros((megabytes << 20) // (4 * ROW), ROW))

    def forward(self, row: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        self.rows[position] = row
        return self.rows[position - 1]


def show_state(folder: Path) -> None:
    inputs, calls = (torch.ones(1, ROW), torch.tensor([100])), dict[str, list[Any]]()
    for megabytes in (1, 256):
        fast = tensmith.compile(Cache(megabytes), inputs)
        fast.save(path := folder / f"cache{megabytes}.tsm")
        calls.setdefault("compiled", []).append(partial(fast, *inputs))
        arrays = [x.numpy() for x in inputs]
        calls.setdefault("from a file", []).append(partial(tensmith.load(path), *arrays))
    for label, pair in calls.items():
        small, large = (seconds * 1e6 for seconds in median_seconds(pair))
        print(
            f"one row, {label}: {small:.1f} µs in 1 MB, {large:.1f} in 256 MB, {large / small:.2f}x"
        )


def show_shapes(folder: Path) -> None:
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    tensmith.compile(nn.Linear(1, 1), (torch.ones(1),))  # for the imports
    warnings.filterwarnings("ignore", "the model has been built")
    fast, before = tensmith.compile(model), memory()
    for rows in range(1, 11):
        fast(torch.ones(rows, 1024))
    gc.collect()
    size = sum(x.nbytes for x in model.parameters()) / MEGABYTE
    print(f"ten shapes of {size:.0f} MB of weights: {memory() - before:.0f} MB")


def show_new_values(folder: Path) -> None:
    os.environ["TENSMITH_CACHE_DIR"] = str(folder / "empty")
    workload, built = models.load("minilm"), []
    tensmith.compile(nn.Linear(1, 1), (torch.ones(1),))  # for the imports
    cold = seconds_of(lambda: built.append(tensmith.compile(workload.module, workload.example)))
    call, changes = partial(built[0], *workload.example), []
    (usual,) = median_seconds([call])
    for weight in [x for x in workload.module.parameters() if x.ndim == 2]:
        weight.mul_(1.01)
        changes.append(seconds_of(call) - usual)
    typical, worst = statistics.median(changes), max(changes)
    print(
        f"one changed matrix of MiniLM: {typical * 1e3:.0f} ms, at worst {worst * 1e3:.0f}; "
        f"{typical / cold:.1%} and {worst / cold:.1%} of a cold build's {cold:.1f} s"
    )


def show_build(megabytes: int, dtype: torch.dtype, precision: str, folder: Path) -> None:
    """Of a model with tied embeddings, as transformers loads it."""
    width, layers, words = LLAMAS[megabytes]
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=8 * width // 3 // 64 * 64,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        tie_word_embeddings=True,
    )
    model = models.Decoder(
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    )
    ids, path = torch.zeros(1, 16, dtype=torch.int64), folder / "llama.tsm"
    Path("/proc/self/clear_refs").write_text("5")  # which starts the peak anew
    before, weights = memory(), sum(x.nbytes for x in model.parameters()) / MEGABYTE
    fast = tensmith.compile(model, (ids,), precision=precision)
    fast(ids)
    fast.save(path)
    peak, size = memory("VmHWM") - before, path.stat().st_size / MEGABYTE
    loading = min(seconds_of(partial(tensmith.load, path)) for _ in range(3))
    print(
        f"{weights:.0f} MB in {dtype} as {precision}: file {size:.0f} MB, "
        f"peak {peak:.0f} MB of {1.3 * size + 500:.0f} allowed, loads in {loading:.2f} s"
    )


PARTS = {
    "state": [show_state],
    "shapes": [show_shapes],
    "values": [show_new_values],
    "memory": [
        partial(show_build, 100, torch.float32, "fp32"),
        partial(show_build, 1000, torch.float32, "fp32"),
        partial(show_build, 1000, torch.bfloat16, "fp32"),
        partial(show_build, 1000, torch.float32, "int8"),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storage", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for name in parser.parse_args().parts:
        for show in PARTS[name]:
            # Each has a new process, whose memory no other has touched.
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with tempfile.TemporaryDirectory() as folder, pool:
                pool.submit(show, Path(folder)).result()


if __name__ == "__main__":
    main()
