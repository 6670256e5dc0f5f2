"""`tensmith serve` under load. Its clients run on the same cores.

By default, eight streaming chat clients beside llama.cpp's batched decoding, which has no server,
template or sampling. With --soak, 64 clients of all kinds, of which some misbehave.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.generation import MODELS, PEERS, Subject, best_seconds
from benchmarks.llama_cpp import NEW_TOKENS, SEQUENCES, SHORT_PROMPT, LlamaCpp
from benchmarks.retrieval import MODELS as ENCODERS
from benchmarks.retrieval import QUERY, passages
from tensmith.tasks import Embedder, Generator, Reranker

CHAT = "/v1/chat/completions"


@contextlib.contextmanager
def serving(files: list[Path], threads: int) -> Iterator[tuple[int, int]]:
    """Its port and its process."""
    command = [sys.executable, "-m", "tensmith", "serve", *files, "--port", "0"]
    with subprocess.Popen(
        [*command, "--threads", str(threads)], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            line = next(x for x in server.stderr if x.startswith("Listening"))
            yield int(line.rpartition(":")[2]), server.pid
        finally:
            server.terminate()
            sys.stderr.writelines(server.stderr)


def post(port: int, path: str, body: Any, patience: float | None = None) -> tuple[int, bytes]:
    """With `patience`, it leaves after so many seconds, and the status is 0."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
        if patience is not None:
            time.sleep(patience)
            return 0, b""
        answer = connection.getresponse()
        return answer.status, answer.read()


def chat_of(text: str, tokens: int, **options: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": tokens, "min_tokens": tokens, **options}


def eight_clients(folder: Path, peer: LlamaCpp, sizes: list[str]) -> None:
    print("| Model | Precision | Tokens a second | Ours | llama.cpp | Ratio |\n" + "|---" * 6 + "|")
    for size in sizes:
        subject = Subject(size, folder, peer)
        for precision, kind in PEERS.items():
            ours, theirs = folder / "chat.tsm", subject.folder / f"{precision}.gguf"
            (llm := Generator(MODELS[size], precision=precision)).save(ours)
            peer.quantise(subject.floats, kind, theirs)
            with serving([ours], peer.threads) as (port, _):
                batches = [chats(llm, seed) for seed in range(2)]
                whole = best_seconds(partial(ask_all, port, batches))
                decoding = best_seconds(partial(ask_all, port, batches[1:] * 2))  # now cached
            rates = {
                "New ones": (SEQUENCES * NEW_TOKENS / decoding, peer.batched_rate(theirs)),
                "With the prompts'": (
                    SEQUENCES * (SHORT_PROMPT + NEW_TOKENS) / whole,
                    peer.batched_rate(theirs, "speed"),
                ),
            }
            for label, (a, b) in rates.items():
                print(
                    f"| {size} | {precision} | {label} | {a:.0f} | {b:.0f} | {a / b:.2f} |",
                    flush=True,
                )


def chats(llm: Generator, seed: int) -> list[dict[str, Any]]:
    """Each has a prompt of `SHORT_PROMPT` tokens, and a system message of its own to start it."""
    found = []
    for text in passages(SEQUENCES, seed):
        words = f"{text} ".split() * SHORT_PROMPT
        messages = [{"role": "system", "content": ""}, {"role": "user", "content": "Go on."}]
        while len(llm.start(messages).ids) < SHORT_PROMPT:
            messages[0]["content"] += f" {words.pop(0)}"
        found.append(chat_of("", NEW_TOKENS, stream=True) | {"messages": messages})
    return found


def ask_all(port: int, batches: list[list[dict[str, Any]]], turn: int) -> None:
    with ThreadPoolExecutor(SEQUENCES) as pool:
        for status, data in pool.map(partial(post, port, CHAT), batches[turn]):
            assert status == 200 and data.endswith(b"[DONE]\n\n"), data


def soak(folder: Path, threads: int, seconds: float) -> None:
    tasks = {
        "chat": Generator(MODELS["135M"], precision="int4"),
        "embed": Embedder(ENCODERS["embed"], precision="int8"),
        "rerank": Reranker(ENCODERS["rerank"], precision="int8"),
    }
    for name, task in tasks.items():
        task.save(folder / f"{name}.tsm")
    texts = [x[:300] for x in passages(200)]
    with (
        serving([folder / f"{x}.tsm" for x in tasks], threads) as (port, process),
        ThreadPoolExecutor(64) as pool,
    ):
        first: dict[str, Any] = {}
        clients = pool.map(
            partial(client, port, texts, first, time.monotonic() + seconds), range(64)
        )
        memory = []
        for _ in range(10):
            time.sleep(seconds / 10)
            status = Path(f"/proc/{process}/status").read_text()
            memory.append(int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) >> 10)
        counts = sum(clients, Counter())
    print(f"Requests: {dict(sorted(counts.items()))}\nMiB, after each tenth of the time: {memory}")


def client(
    port: int, texts: list[str], first: dict[str, Any], end: float, seed: int
) -> Counter[str]:
    """A good request fails unless it gets the same answer as each other one like it."""
    draw, counts = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        start, kind = draw.randrange(len(texts)), draw.choice(["chat", "embed", "rerank"])
        some, is_stream = (texts * 2)[start : start + 1 + start % 8], bool(start % 2)
        path, body, key = {
            "chat": (
                CHAT,
                chat_of(texts[start], 16, stream=is_stream, temperature=1, seed=start),
                rb'"content":(".*?")[,}]',
            ),
            "embed": ("/v1/embeddings", {"input": some}, rb'"embedding":(.*?)\]'),
            "rerank": ("/v1/rerank", {"query": QUERY, "documents": some}, rb'score":(.*?),'),
        }[kind]
        if (chance := draw.random()) < 0.1:
            bad = draw.choice(
                [b"{", b"[]", bytes(1 << 20), body | {"model": 7}, dict.fromkeys(body, -1)]
            )
            counts["bad" if post(port, path, bad)[0] == 400 else "FAILED"] += 1
        elif chance < 0.2:
            post(port, path, body | {"max_tokens": 4000, "min_tokens": 4000}, draw.random())
            counts["dropped"] += 1
        else:
            status, data = post(port, path, body)
            found = re.findall(key, data)
            is_right = (
                status == 200 and found and first.setdefault(f"{kind} {start}", found) == found
            )
            counts[kind if is_right else "FAILED"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder with its `source` and `build`")
    parser.add_argument("--models", nargs="+", choices=["135M", "360M"], default=["135M"])
    parser.add_argument("--soak", type=float, metavar="SECONDS")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.soak:
            soak(Path(folder), arguments.threads, arguments.soak)
        else:
            eight_clients(
                Path(folder), LlamaCpp(arguments.llama_cpp, arguments.threads), arguments.models
            )


if __name__ == "__main__":
    main()
