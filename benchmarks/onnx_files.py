"""ONNX files beside ONNX Runtime, through the same interface, and beside our builds from PyTorch.

Each session first gets a call of another size than the one that is timed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import tensmith
from benchmarks import models
from tensmith.cli.timing import median_seconds
from tensmith.compat import onnxruntime as ours

Feed = dict[str, np.ndarray]


def _tokens(length: int, low: int, high: int) -> np.ndarray:
    return np.random.default_rng(length).integers(low, high, (1, length))


def sentence(length: int) -> Feed:
    ids = _tokens(length, 1000, 20_000)
    return {"input_ids": ids, "attention_mask": ids // ids, "token_type_ids": ids * 0}


def phonemes(length: int) -> Feed:
    """With no noise, so that both engines make the same sound."""
    scales = np.array([0, 1, 0], np.float32)
    return {"input": _tokens(length, 1, 100), "input_lengths": np.array([length]), "scales": scales}


def styled_phonemes(length: int) -> Feed:
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10
    return {"input_ids": _tokens(length, 1, 150), "style": style, "speed": np.ones(1, np.float32)}


_MINILM, _LJSPEECH = "Xenova/all-MiniLM-L6-v2", "en/en_US/ljspeech/medium/en_US-ljspeech-medium"
FILES: dict[str, tuple[str, str, Callable[[int], Feed], tuple[int, ...]]] = {
    "minilm": (_MINILM, "onnx/model.onnx", sentence, (24, 128)),
    "minilm-int8": (_MINILM, "onnx/model_quantized.onnx", sentence, (24, 128)),
    "piper": ("rhasspy/piper-voices", f"{_LJSPEECH}.onnx", phonemes, (30, 150)),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", styled_phonemes, (24,)),
}
EXPORTED = ("resnet50", "mobilenetv2")

_START = """
import sys, time, numpy
start = time.perf_counter()
{} onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
onnxruntime.InferenceSession(sys.argv[1], options)
print(time.perf_counter() - start)
"""


def start_seconds(importing: str, path: str, threads: int) -> float:
    command = [sys.executable, "-c", _START.format(importing), path, str(threads)]
    return float(subprocess.check_output(command))


def session(engine: Any, path: str | Path, threads: int) -> Any:
    options = engine.SessionOptions()
    options.intra_op_num_threads = threads
    return engine.InferenceSession(path, options)


def distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def published(name: str, threads: int) -> None:
    repository, file, feed, lengths = FILES[name]
    path = hf_hub_download(repository, file)
    ways = *["from tensmith.compat import"] * 2, "import"
    starts = ", ".join(f"{start_seconds(way, path, threads):.2f}" for way in ways)
    sessions = [session(engine, path, threads) for engine in (ours, onnxruntime)]
    for x in sessions:
        x.run(None, feed(9))
    for length in lengths:
        calls = [partial(x.run, None, feed(length)) for x in sessions]
        error, (own, theirs) = distance(*(call()[0] for call in calls)), median_seconds(calls)
        times = f"{own * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / own:.2f}"
        print(f"| {name} | {length} | {times} | {error:.0e} | {starts} |", flush=True)


def exported(name: str, folder: Path, threads: int) -> None:
    module, example, unseen, *_ = models.load(name)
    path, saved = folder / f"{name}.onnx", folder / f"{name}.tsm"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, path, input_names=["x"], verbose=False)
    tensmith.compile(module, example, threads=threads).save(saved)
    feed = {"x": unseen[0].numpy()}
    calls = [partial(session(x, path, threads).run, None, feed) for x in (ours, onnxruntime)]
    error = distance(*(call()[0] for call in calls))
    own, theirs, direct = median_seconds([*calls, partial(tensmith.load(saved), feed["x"])])
    times = f"{own * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / own:.2f}"
    print(f"| {name} | | {times} | {error:.0e} | {own / direct:.3f} of our time from PyTorch |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_files", description=__doc__)
    names = [*FILES, *EXPORTED]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    starts = "A start when cold, when cached, and theirs, s"
    print(f"| File | Tokens | Ours, ms | ONNX Runtime, ms | Ratio | Difference | {starts} |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENSMITH_CACHE_DIR"] = folder
        for name in arguments.models:
            if name in FILES:
                published(name, arguments.threads)
            else:
                exported(name, Path(folder), arguments.threads)


if __name__ == "__main__":
    main()
