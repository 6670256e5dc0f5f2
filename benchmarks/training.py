"""A step of training beside eager and Inductor, both with a fused optimiser.

Each engine has a process of its own, and they take turns. Memory is the most that is resident
during a step, over what was before the model was made. Freed memory is given back first.
"""

import argparse
import ctypes
import gc
import multiprocessing
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

import tensmith
from tensmith.cli.timing import wait_until_idle

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAST = 20  # steps, whose mean loss is shown
Job = tuple[nn.Module, Callable[..., torch.optim.Optimizer], Iterator[tuple[Tensor, ...]]]


class WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.network(x, labels=labels).loss


def resnet() -> Job:
    """ResNet-18, on noise that has a pattern for each class."""
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    network = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=10, **sizes)
    )
    random = torch.Generator().manual_seed(0)
    patterns = torch.randn(10, 3, 64, 64, generator=random) / 4

    def batches() -> Iterator[tuple[Tensor, ...]]:
        while True:
            labels = torch.randint(10, (32,), generator=random)
            yield patterns[labels] + torch.randn(32, 3, 64, 64, generator=random), labels

    return (
        network,
        lambda x, **more: torch.optim.SGD(x, 0.003, momentum=0.9, weight_decay=1e-4, **more),
        batches(),
    )


def llama() -> Job:
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(
        vocab_size=8192, num_attention_heads=8, use_cache=False, **sizes
    )
    return (
        transformers.LlamaForCausalLM(config),
        lambda x, **more: torch.optim.AdamW(x, 3e-4, **more),
        _tokens(8, 8192),
    )


def lora() -> Job:
    base = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32, use_cache=False
    )
    network = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    return network, lambda x, **more: torch.optim.AdamW(x, 3e-4, **more), _tokens(4, 1 << 20)


def _tokens(rows: int, vocabulary: int) -> Iterator[tuple[Tensor, ...]]:
    """Of Python's manual."""
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(SMOL)(
            " ".join(topics.values())[:300_000]
        ).input_ids
    )
    random = torch.Generator().manual_seed(0)
    while True:
        batch = (
            ids[torch.randint(len(ids) - 128, (rows, 1), generator=random) + torch.arange(128)]
            % vocabulary
        )
        yield batch, batch.clone()


JOBS = {"resnet": resnet, "llama": llama, "lora": lora}
ENGINES = ("Tensmith", "eager", "Inductor")


def prepare(job: str, engine: str, threads: int) -> Callable[[], float]:
    torch.manual_seed(0)
    network, make_optimizer, batches = JOBS[job]()
    model, trained = WithLoss(network).train(), [x for x in network.parameters() if x.requires_grad]
    if engine == "Tensmith":
        compiled = tensmith.train_step(model, make_optimizer(trained), threads=threads)
        return lambda: float(compiled(*next(batches)))
    optimizer, forward = (
        make_optimizer(trained, fused=True),
        torch.compile(model) if engine == "Inductor" else model,
    )

    def step() -> float:
        (loss := forward(*next(batches))).backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def resident(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def give_back() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def work(job: str, engine: str, threads: int, pipe: Any) -> None:
    """Answers each number of steps with their losses, their seconds and their peak memory."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    before, step = resident("VmRSS"), prepare(job, engine, threads)
    while count := pipe.recv():
        give_back()
        Path("/proc/self/clear_refs").write_text("5")  # which starts the peak anew
        losses, seconds = [], []
        for _ in range(count):
            start = time.perf_counter()
            losses.append(step())
            seconds.append(time.perf_counter() - start)
        wait_until_idle()
        pipe.send((losses, seconds, resident("VmHWM") - before))


def compare(job: str, engines: list[str], threads: int, rounds: int, steps: int) -> None:
    context, pipes = multiprocessing.get_context("spawn"), {}

    def ask(engine: str, count: int) -> Any:
        pipes[engine].send(count)
        return pipes[engine].recv()

    first = {}
    for engine in engines:
        pipes[engine], theirs = context.Pipe()
        context.Process(target=work, args=(job, engine, threads, theirs)).start()
        theirs.close()
        first[engine] = ask(engine, 2)
    turns = [{engine: ask(engine, steps) for engine in engines} for _ in range(rounds)]
    times = {x: statistics.median(t for turn in turns for t in turn[x][1][1:]) for x in engines}
    losses = {x: torch.tensor([y for turn in (first, *turns) for y in turn[x][0]]) for x in engines}
    for engine in engines:
        pipes[engine].send(0)
        apart = (losses[engine] - losses.get("eager", losses[engine])).abs().max()
        speed = f"{times[engine] * 1e3:.0f} | {times[engine] / times[engines[0]]:.2f}"
        course = f"{losses[engine][0]:.3f} to {losses[engine][-LAST:].mean():.3f} | {apart:.1e}"
        memory = max(turn[engine][2] for turn in turns)
        print(
            f"| {job} | {engine} | {speed} | {memory:.0f} | {first[engine][1][0]:.0f} | {course} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="in each round")
    given = parser.parse_args()
    print("| Job | Engine | ms | Over ours | MiB | First step, s | Loss | Most off eager's |")
    print("|---" * 8 + "|")
    for job in given.jobs:
        compare(job, given.engines, given.threads, given.rounds, given.steps)


if __name__ == "__main__":
    main()
