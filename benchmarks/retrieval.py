"""Embedding and reranking, from strings to answers, beside ONNX Runtime and OpenVINO.

A peer gets its texts sorted by length. Its batch size, and whether its threads share a batch or
take one each, are tried on a part of the texts, and the fastest setting is timed.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from benchmarks import quantising
from benchmarks.models import Workload
from tensmith.cli.timing import wait_until_idle
from tensmith.tasks import Embedder, Reranker

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
QUERY = "What happens when an exception is raised inside a finally clause?"
NAMES = ("input_ids", "attention_mask", "token_type_ids")
BATCH_SIZES = (1, 4, 8, 32)

Feed = dict[str, np.ndarray]
RunAll = Callable[[list[Feed]], list[np.ndarray]]


def passages(count: int, seed: int = 0) -> list[str]:
    """Of Python's manual: half have under 50 words, and a few have hundreds."""
    words, random = " ".join(topics.values()).split(), np.random.default_rng(seed)
    words = [x for x in words if any(map(str.isalpha, x))]
    lengths = random.lognormal(np.log(50), 0.8, count).astype(int) + 1
    return [" ".join(words[random.integers(len(words) - n) :][:n]) for n in lengths]


class Network(torch.nn.Module):
    """With its pooling, so that a peer need not hand out every token's vector."""

    def __init__(self, job: str) -> None:
        super().__init__()
        kind = "" if job == "embed" else "ForSequenceClassification"
        loader = getattr(transformers, f"AutoModel{kind}")
        self.model, self.job = loader.from_pretrained(MODELS[job]).eval(), job

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        result = self.model(input_ids, attention_mask, token_type_ids)[0]
        if self.job == "rerank":
            return result[:, 0]
        return torch.nn.functional.normalize((result * attention_mask[..., None]).sum(1))


def batches(tokenizer: Tokenizer, job: str, texts: list[str], size: int) -> tuple[list[Feed], Any]:
    found = tokenizer.encode_batch_fast(texts if job == "embed" else [(QUERY, x) for x in texts])
    order, feeds = np.argsort([-len(x) for x in found], stable=True), []
    for start in range(0, len(order), size):
        rows = [found[n] for n in order[start : start + size]]
        arrays = np.zeros((3, len(rows), len(rows[0])), np.int64)
        for number, x in enumerate(rows):
            arrays[:, number, : len(x)] = x.ids, x.attention_mask, x.type_ids
        feeds.append(dict(zip(NAMES, arrays, strict=True)))
    return feeds, np.argsort(order)


def with_onnxruntime(
    network: Network, samples: list[Feed], precision: str, threads: int, folder: Path
) -> Iterator[tuple[str, RunAll]]:
    import onnxruntime
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    onnxruntime.disable_telemetry_events()
    example, path = tuple(map(torch.tensor, samples[-1].values())), folder / "model.onnx"
    axes = [{0: "batch", 1: "length"}] * 3
    program = torch.onnx.export(network.eval(), example, dynamic_shapes=axes, verbose=False)
    optimize_for_ort(program.model)
    program.save(path)
    if precision == "int8":
        path = quantising.for_onnxruntime(path, Workload(network, example, example, [], []))
    for streams in {1, threads}:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads // streams
        session, pool = onnxruntime.InferenceSession(path, options), ThreadPoolExecutor(streams)
        run = partial(session.run, None)
        yield f"{streams} at once", lambda feeds, p=pool, run=run: [x[0] for x in p.map(run, feeds)]


def with_openvino(
    network: Network, samples: list[Feed], precision: str, threads: int, folder: Path
) -> Iterator[tuple[str, RunAll]]:
    import nncf
    import openvino

    example = {name: torch.tensor(x) for name, x in samples[-1].items()}
    model = openvino.convert_model(network, example_input=example)
    if precision == "int8":
        nncf.set_log_level(logging.ERROR)
        kind = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(samples)}
        model = nncf.quantize(model, nncf.Dataset(samples), **kind)

    def run_all(queue: Any, feeds: list[Feed]) -> list[Any]:
        results: list[Any] = [None] * len(feeds)
        queue.set_callback(
            lambda done, n: results.__setitem__(n, done.output_tensors[0].data.copy())
        )
        for number, feed in enumerate(feeds):
            queue.start_async(feed, number, share_inputs=True)
        queue.wait_all()
        return results

    for streams in {1, threads}:
        options = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": streams}
        options["INFERENCE_PRECISION_HINT"] = openvino.Type.f32
        compiled = openvino.Core().compile_model(model, "CPU", options)
        yield (
            f"{streams} at once",
            partial(run_all, openvino.AsyncInferQueue(compiled, streams + 1)),
        )


PEERS = {"ONNX Runtime": with_onnxruntime, "OpenVINO": with_openvino}


def seconds(call: Callable[[], object]) -> float:
    wait_until_idle()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def at_its_best(
    settings: Iterator[tuple[str, RunAll]], split: Callable[..., Any], texts: list[str]
) -> tuple[str, Callable[[list[str]], np.ndarray]]:
    def answer(run_all: RunAll, size: int, texts: list[str]) -> np.ndarray:
        feeds, places = split(texts, size)
        return np.concatenate(run_all(feeds))[places]

    def trial(run_all: RunAll, size: int) -> float:
        """On a hundred texts or so, in the batches that they have among all the others."""
        feeds = split(texts, size)[0]
        part = feeds[len(texts) // 200 :: max(1, len(texts) // 100)]
        run_all(part[:2])
        useful = sum(int(x["attention_mask"].sum()) for x in part)
        return seconds(partial(run_all, part)) / useful

    trials = [(trial(run, n), name, n, run) for name, run in settings for n in BATCH_SIZES]
    _, name, size, run_all = min(trials, key=lambda x: x[0])
    return f"batches of {size}, {name}", partial(answer, run_all, size)


def compare(job: str, precision: str, threads: int, rounds: int, folder: Path) -> None:
    texts, network = passages(1000 if job == "embed" else 100), Network(job)
    if job == "embed":
        task = Embedder(MODELS[job], precision=precision, threads=threads)
        exact, calls = Embedder(MODELS[job]).embed, {"Tensmith": task.embed}
    else:
        task = Reranker(MODELS[job], precision=precision, threads=threads)
        exact = partial(Reranker(MODELS[job]).score, QUERY)
        calls = {"Tensmith": partial(task.score, QUERY)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[job]).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(task.max_length)
    split = partial(batches, tokenizer, job)
    for name, peer in PEERS.items():
        settings = peer(network, split(passages(64, seed=1), 2)[0], precision, threads, folder)
        setting, call = at_its_best(settings, split, texts)
        calls[f"{name} ({setting})"] = call
    times = [[seconds(partial(x, texts)) for x in calls.values()] for _ in range(rounds)]
    medians, wanted = list(map(statistics.median, zip(*times, strict=True))), exact(texts[:100])
    for (name, call), median in zip(calls.items(), medians, strict=True):
        error = np.linalg.norm(call(texts[:100]) - wanted) / np.linalg.norm(wanted)
        figures = f"{median:.2f} | {median / medians[0]:.2f} | {error:.1e}"
        print(f"| {job} | {precision} | {name} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Job | Precision | Engine | Seconds | Over ours | Error beside our float32 |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for job in arguments.jobs:
            for precision in arguments.precisions:
                compare(job, precision, arguments.threads, arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()
