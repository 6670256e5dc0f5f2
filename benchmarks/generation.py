"""Generating text beside llama.cpp, which `make bench` builds.

The two take turns at each figure. Ours are whole calls of `generate`, with the choice of each token
and its text; llama.cpp's benchmarks leave those out. A rate of new tokens leaves out the prompt.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import tensmith
from benchmarks.llama_cpp import (
    CHUNKS,
    DEPTH,
    NEW_TOKENS,
    PROMPT,
    SEQUENCES,
    SHORT_PROMPT,
    LlamaCpp,
)
from tensmith.tasks import Generator

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1B": None,  # Llama-3.2-1B's shapes, with random weights
}
LLAMA_1B = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192}
LLAMA_1B |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B |= {"max_position_embeddings": 8192, "tie_word_embeddings": True}
PEERS = {"int4": "Q4_0", "int8": "Q8_0"}
TEXT = "\n".join(topics[name] for name in sorted(topics))[:40_000]  # Python's manual

_FIRST_TOKEN = """
import json, re, sys, time
start = time.perf_counter()
from tensmith.tasks import Generator
llm = Generator(sys.argv[1], threads=int(sys.argv[2]))
llm.generate("Once upon a time", max_new_tokens=1)
seconds = time.perf_counter() - start
llm.generate(list(range(512)), max_new_tokens=64)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([seconds, 1024 * int(peak)]))
"""


def best_seconds(call: Callable[[int], object], turns: int = 2) -> float:
    times = []
    for turn in range(turns):
        start = time.perf_counter()
        call(turn)
        times.append(time.perf_counter() - start)
    return min(times)


def bandwidth(threads: int) -> float:
    """Bytes a second, by our own sum of four streams on huge pages, which no cache holds."""
    x = torch.from_numpy(np.ones((4, 1 << 16, 1024), np.float32))
    total = tensmith.compile(lambda x: sum(x).sum(1), (x,), threads=threads)
    return x.nbytes / best_seconds(lambda _: total(x), 8)


class Subject:
    """A model in a folder, and llama.cpp's float32 file of it. What is there already is kept."""

    def __init__(self, size: str, folder: Path, peer: LlamaCpp) -> None:
        self.name, self.folder, self.peer = MODELS[size], folder / size, peer
        self.floats = self.folder / "f32.gguf"
        if not self.floats.exists():
            transformers.AutoTokenizer.from_pretrained(MODELS["135M"]).save_pretrained(self.own)
            self._network().save_pretrained(self.own)
            peer.convert(self.own, self.floats)

    @property
    def own(self) -> Path:
        return self.folder / "model"

    def _network(self) -> transformers.PreTrainedModel:
        if self.name:
            return transformers.AutoModelForCausalLM.from_pretrained(self.name)
        config = transformers.LlamaConfig(**LLAMA_1B)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def build(self, precision: str) -> tuple[Path, Path, float]:
        """Our file, llama.cpp's, and the seconds of our whole command with an empty cache."""
        ours, theirs = (self.folder / f"{precision}.{x}" for x in ("tsm", "gguf"))
        if not theirs.exists():
            self.peer.quantise(self.floats, PEERS[precision], theirs)
        command = [sys.executable, "-m", "tensmith", "generate", self.own, "-o", ours]
        with tempfile.TemporaryDirectory() as cache:
            options = {"env": os.environ | {"TENSMITH_CACHE_DIR": cache}, "capture_output": True}
            command += ["--precision", precision]
            seconds = best_seconds(lambda _: subprocess.run(command, check=True, **options), 1)
        return ours, theirs, seconds

    @cached_property
    def chunks(self) -> list[list[int]]:
        ids = transformers.AutoTokenizer.from_pretrained(self.own)(TEXT).input_ids
        return [ids[n * PROMPT :][:PROMPT] for n in range(CHUNKS)]

    @cached_property
    def exact(self) -> list[torch.Tensor]:
        model = transformers.AutoModelForCausalLM.from_pretrained(self.own, dtype=torch.float32)
        with torch.no_grad():
            return [_judged(model(torch.tensor([x])).logits[0]) for x in self.chunks]

    def divergences(self, llm: Generator, theirs: Path) -> tuple[float, float]:
        """Each from its own side's float32, on the tokens that llama-perplexity takes."""
        text, logits = self.folder / "text.txt", self.folder / "logits.bin"
        if not logits.exists():
            text.write_text(TEXT)
            self.peer.record_logits(self.floats, text, logits)
        pairs = zip(
            self.exact, (_judged(torch.tensor(llm.logits(x))) for x in self.chunks), strict=True
        )
        ours = np.mean([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs])
        return float(ours), self.peer.divergence(theirs, logits)


def _judged(logits: torch.Tensor) -> torch.Tensor:
    return logits[PROMPT // 2 : -1].log_softmax(-1)


def prompts(count: int, length: int, seed: int) -> list[list[int]]:
    return np.random.default_rng(seed).integers(100, 40_000, (count, length)).tolist()


def decoding_rate(llm: Generator, count: int, depth: int) -> float:
    """The first call leaves the prompts in the cache."""
    batch = prompts(count, depth, 0)
    llm.generate(batch, max_new_tokens=1)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "temperature": 0}
    return count * NEW_TOKENS / best_seconds(lambda _: llm.generate(batch, **options))


def rows(
    subject: Subject, precision: str, limit: float
) -> Iterator[tuple[str, float, float | None]]:
    peer, (ours, theirs, seconds) = subject.peer, subject.build(precision)
    llm, size = Generator(ours, threads=peer.threads), ours.stat().st_size
    config = transformers.AutoConfig.from_pretrained(subject.own)
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    for label, depth in (("New tokens a second", 0), (f"After {DEPTH} tokens", DEPTH)):
        rates = decoding_rate(llm, 1, max(depth, 1)), peer.rate(theirs, 0, NEW_TOKENS, depth)
        yield label, *rates
        read = (x.stat().st_size + depth * token_bytes for x in (ours, theirs))
        yield (
            "  % of the bandwidth",
            *(100 * a * b / limit for a, b in zip(rates, read, strict=True)),
        )
    reading = best_seconds(lambda n: llm.generate(prompts(1, PROMPT, n + 1), max_new_tokens=1))
    yield f"A prompt of {PROMPT}", PROMPT / reading, peer.rate(theirs, PROMPT, 0)
    together = decoding_rate(llm, SEQUENCES, SHORT_PROMPT)
    yield f"{SEQUENCES} sequences", together, peer.batched_rate(theirs)
    if subject.name:
        yield "KL from float32", *subject.divergences(llm, theirs)
    yield "File, MB", size / 1e6, theirs.stat().st_size / 1e6
    yield "Cold build, s", seconds, None
    command = [sys.executable, "-c", _FIRST_TOKEN, ours, str(peer.threads)]
    seconds, peak = json.loads(subprocess.check_output(command))
    yield "First token from the file, s", seconds, None
    yield (
        "Peak memory past the file and the cache, MB",
        (peak - size - 576 * token_bytes) / 1e6,
        None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("folder", type=Path, help="llama.cpp's. The models' files are kept there")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    peer, limit = LlamaCpp(arguments.folder, arguments.threads), bandwidth(arguments.threads)
    print(f"Memory is read at {limit / 1e9:.1f} GB/s.")
    for size in arguments.models:
        subject = Subject(size, arguments.folder / "models", peer)
        for precision in arguments.precisions:
            print(f"\n| {size} | {precision} | {PEERS[precision]} | Ratio |\n|---|---|---|---|")
            for label, ours, theirs in rows(subject, precision, limit):
                others = f"{theirs:.4g} | {ours / theirs:.2f}" if theirs else "|"
                print(f"| {label} | {ours:.4g} | {others} |", flush=True)


if __name__ == "__main__":
    main()
