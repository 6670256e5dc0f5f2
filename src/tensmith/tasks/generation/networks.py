"""Runs a Generator's compiled entries, and keeps their KV caches.

A request names all of a sequence's tokens, and what its slot of the cache already holds of them is
not computed again. So conversations, rejected drafts and interrupted calls need nothing more.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable

MOST_SLOTS = 16
MOST_WANTED = 16  # tokens of one request, so that those of all slots fit one call


class Request(NamedTuple):
    slot: int
    ids: list[int]
    wanted: int  # of the last ones, after each of which a token is to be chosen
    source: Sequence[int] = ()  # for an encoder


class Choosing(NamedTuple):
    """As `graph/sampling.py` takes them, with a row for each wanted token."""

    marks: np.ndarray
    settings: np.ndarray
    noise: np.ndarray

    @staticmethod
    def greedy(rows: int, vocabulary: int) -> "Choosing":
        marks, noise = np.zeros((rows, vocabulary), np.uint8), np.zeros((rows, 1), np.float32)
        return Choosing(marks, np.array([1, 1, 1, 0], np.float32), noise)


class Network(ABC):
    has_encoder = False

    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        self._step, self._lock = Executable(artifact, threads, "step"), threading.Lock()
        self.vocabulary = int(self._step.signature.outputs[2].shape[1])

    def step(self, requests: Sequence[Request], choosing: Choosing) -> list[np.ndarray]:
        """For each wanted token: the next one, its log-probability, and the logits."""
        with self._lock:
            return self._run(requests, choosing)

    @abstractmethod
    def _run(self, requests: Sequence[Request], choosing: Choosing) -> list[np.ndarray]: ...


def _keep_common(held: list[int], request: Request) -> None:
    del held[len(request.ids) - request.wanted :]
    if request.ids[: len(held)] != held:
        del held[next(n for n, token in enumerate(held) if token != request.ids[n]) :]


class Decoder(Network):
    def __init__(self, artifact: Artifact, threads: int | None, context: int, page: int) -> None:
        super().__init__(artifact, threads)
        signature = self._step.signature
        spec = next(x for x in signature.inputs if x.name == "cache")
        self._cache = np.zeros((0, int(spec.shape[1])), spec.dtype)
        self._page, self._pages_each = page, -(-context // page)
        self._most_tokens = next(x.high for x in signature.sizes if x.name == "tokens")
        self._held: list[list[int]] = []

    def _run(self, requests: Sequence[Request], choosing: Choosing) -> list[np.ndarray]:
        if (slots := max(x.slot for x in requests) + 1) > len(self._held):
            self._held = []  # The system gives the new cache memory as it is written.
            shape = slots * self._pages_each, self._cache.shape[1]
            self._cache = np.zeros(shape, self._cache.dtype)
            self._held = [[] for _ in range(slots)]
        for request in requests:
            held, share = self._held[request.slot], self._most_tokens // len(requests)
            _keep_common(held, request)
            while len(request.ids) - len(held) > share:
                stop = min(len(held) + self._most_tokens, len(request.ids) - request.wanted)
                part = Request(request.slot, request.ids[:stop], 1)
                self._feed([part], Choosing.greedy(1, self.vocabulary))
        return self._feed(requests, choosing)

    def _feed(self, requests: Sequence[Request], choosing: Choosing) -> list[np.ndarray]:
        tokens, positions, wanted, firsts = (list[int]() for _ in range(4))
        for slot, ids, count, _ in requests:
            start = len(self._held[slot])
            tokens += ids[start:]
            positions += range(start, len(ids))
            wanted += range(len(tokens) - count, len(tokens))
            firsts += [slot * self._pages_each] * (len(ids) - start)
        pages = np.add.outer(firsts, np.arange(max(positions) // self._page + 1))
        numbers = (np.array(x, np.int64) for x in (tokens, positions, wanted))
        results = self._step.run([*numbers, pages, self._cache, *choosing])
        for slot, ids, *_ in requests:
            self._held[slot] += ids[len(self._held[slot]) :]
        return results


@dataclass
class _Translation:
    source: Sequence[int]
    encoded: np.ndarray
    past: np.ndarray
    held: list[int]


class EncoderDecoder(Network):
    """Its step takes one token, so sequences take turns."""

    has_encoder = True

    def __init__(self, artifact: Artifact, threads: int | None, context: int) -> None:
        super().__init__(artifact, threads)
        self._encode, self._context = Executable(artifact, threads, "encode"), context
        self._slots: dict[int, _Translation] = {}

    def _run(self, requests: Sequence[Request], choosing: Choosing) -> list[np.ndarray]:
        (marks, settings, noise), rows = choosing, list[list[np.ndarray]]()
        for request in requests:
            own, ids = self._translation(request), request.ids
            _keep_common(own.held, request)
            for n in range(len(own.held), len(ids)):
                row = slice(len(rows), len(rows) + 1)
                given = np.array(ids[n : n + 1], np.int64), own.past[:n], own.encoded
                *results, own.past[n] = self._step.run([*given, marks[row], settings, noise[row]])
                own.held.append(ids[n])
                rows += [results] * (n >= len(ids) - request.wanted)
        return [np.concatenate(parts) for parts in zip(*rows, strict=True)]

    def _translation(self, request: Request) -> _Translation:
        if (own := self._slots.get(request.slot)) is None or own.source != request.source:
            (encoded,) = self._encode.run([np.array(request.source, np.int64)])
            past = np.zeros((self._context, *encoded.shape[1:]), encoded.dtype)
            own = self._slots[request.slot] = _Translation(request.source, encoded, past, [])
        return own
