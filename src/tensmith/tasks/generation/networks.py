"""Runs a model's compiled entries, and keeps their KV caches.

A sequence leases a slot of the cache. Its requests name all its tokens, and what the slot already
holds of them is not computed again. So conversations, rejected drafts and interrupted calls need
nothing more. A cached token is, to the bit, what computing it again would give.
"""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable

MOST_WANTED = 16  # tokens of one request, so that those of a whole batch fit one call
_WORTH_A_COPY = 32  # tokens that another slot holds


@dataclass(eq=False)
class Slot:
    number: int
    held: list[int] = field(default_factory=list)
    freed: int | None = None  # when its last lease ended, or None during one

    def shared_with(self, ids: list[int]) -> int:
        count = min(len(ids), len(self.held))
        if self.held[:count] == ids[:count]:
            return count
        return next(n for n, token in enumerate(self.held) if token != ids[n])


class Request(NamedTuple):
    slot: Slot
    ids: list[int]
    wanted: int  # of the last ones, after each of which a token is to be chosen
    source: np.ndarray | None = None  # for an encoder

    @property
    def first_new(self) -> int:
        return min(self.slot.shared_with(self.ids), len(self.ids) - self.wanted)


class Choosing(NamedTuple):
    """As `graph/sampling.py` takes them, with a row for each wanted token."""

    marks: np.ndarray
    settings: np.ndarray
    noise: np.ndarray
    biased: np.ndarray = np.zeros(1, np.int64)
    biases: np.ndarray = np.zeros(1, np.float32)

    @staticmethod
    def greedy(rows: int, vocabulary: int) -> "Choosing":
        marks, noise = np.zeros((rows, vocabulary), np.uint8), np.zeros((rows, 1), np.float32)
        return Choosing(marks, np.full((rows, 5), (1, 1, 1, 0, 1), np.float32), noise)

    def row(self, number: int) -> "Choosing":
        owners, columns = np.divmod(self.biased, self.marks.shape[1])
        marks, settings, noise = (x[number : number + 1] for x in self[:3])
        return Choosing(marks, settings, noise, columns, self.biases * (owners == number))


class Network(ABC):
    has_encoder = False
    most_tokens = 1 << 30  # new ones, in a step

    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        self._step, self._lock = Executable(artifact, threads, "step"), threading.Lock()
        self.vocabulary = int(self._step.signature.outputs[2].shape[1])
        self._slots: list[Slot] = []
        self._clock = itertools.count()

    def lease(self, ids: list[int]) -> Slot:
        """A free slot that these tokens go on from, or else the one that has been free longest."""

        def merit(slot: Slot) -> tuple[int, int]:
            shared = slot.shared_with(ids)
            return shared * (2 * shared >= len(slot.held)), -(slot.freed or 0)

        with self._lock:
            slot = max((x for x in self._slots if x.freed is not None), key=merit, default=None)
            if slot is None:
                self._slots.append(slot := Slot(len(self._slots), freed=0))
            self._prepare(slot, ids)
            slot.freed = None
            return slot

    def release(self, slot: Slot) -> None:
        """It takes no lock, as the garbage collector may call it for an abandoned stream."""
        slot.freed = next(self._clock)

    def step(self, requests: Sequence[Request], choosing: Choosing) -> list[np.ndarray]:
        """For each wanted token: the next one, its log-probability, and the logits."""
        with self._lock:
            for request in requests:
                del request.slot.held[request.first_new :]
            return self._run(requests, choosing)

    def _prepare(self, slot: Slot, ids: list[int]) -> None:  # noqa: B027
        """Before its lease begins."""

    @abstractmethod
    def _run(self, requests: Sequence[Request], choosing: Choosing) -> list[np.ndarray]: ...


class Decoder(Network):
    def __init__(self, artifact: Artifact, threads: int | None, context: int, page: int) -> None:
        super().__init__(artifact, threads)
        signature = self._step.signature
        spec = next(x for x in signature.inputs if x.name == "cache")
        self._page, self._pages_each = page, -(-context // page)
        self._cache = np.zeros((0, self._pages_each, int(spec.shape[1])), spec.dtype)
        self.most_tokens = next(x.high for x in signature.sizes if x.name == "tokens")

    def _prepare(self, slot: Slot, ids: list[int]) -> None:
        if slot.number >= len(old := self._cache):
            # The system gives the new cache memory only as it is written.
            new = np.zeros((1 << slot.number.bit_length(), *old.shape[1:]), old.dtype)
            for x in self._slots[: len(old)]:
                pages = self._pages_of(len(x.held))
                new[x.number, pages] = old[x.number, pages]
            self._cache = new
        donor = max(self._slots, key=lambda x: x.shared_with(ids))
        if (count := donor.shared_with(ids)) >= slot.shared_with(ids) + _WORTH_A_COPY:
            slot.held, pages = [], self._pages_of(count)
            self._cache[slot.number, pages] = self._cache[donor.number, pages]
            slot.held = ids[:count]

    def _pages_of(self, tokens: int) -> slice:
        return slice(-(-tokens // self._page))

    def _run(self, requests: Sequence[Request], choosing: Choosing) -> list[np.ndarray]:
        tokens, positions, wanted, firsts = (list[int]() for _ in range(4))
        for slot, ids, count, _ in requests:
            start = len(slot.held)
            tokens += ids[start:]
            positions += range(start, len(ids))
            wanted += range(len(tokens) - count, len(tokens))
            firsts += [slot.number * self._pages_each] * (len(ids) - start)
        if not wanted:  # A call has to choose something.
            wanted, choosing = [0], Choosing.greedy(1, self.vocabulary)
        pages = np.add.outer(firsts, np.arange(max(positions) // self._page + 1))
        numbers = (np.array(x, np.int64) for x in (tokens, positions, wanted))
        cache = self._cache.reshape(-1, self._cache.shape[2])
        results = self._step.run([*numbers, pages, cache, *choosing])
        for slot, ids, *_ in requests:
            slot.held += ids[len(slot.held) :]
        return results


class _Translation(NamedTuple):
    source: np.ndarray
    encoded: np.ndarray
    past: np.ndarray


class EncoderDecoder(Network):
    """Its step takes one token, so sequences take turns."""

    has_encoder = True

    def __init__(self, artifact: Artifact, threads: int | None, context: int) -> None:
        super().__init__(artifact, threads)
        self._encode, past = Executable(artifact, threads, "encode"), self._step.signature.inputs[1]
        self._past: Any = (context, *past.shape[1:]), past.dtype
        self._translations: dict[Slot, _Translation] = {}

    def _run(self, requests: Sequence[Request], choosing: Choosing) -> list[np.ndarray]:
        rows: list[list[np.ndarray]] = []
        for slot, ids, wanted, source in requests:
            assert source is not None
            _, encoded, past = self._translation(slot, source)
            for n in range(len(slot.held), len(ids)):
                given = np.array(ids[n : n + 1], np.int64), past[:n], encoded
                *results, past[n] = self._step.run([*given, *choosing.row(len(rows))])
                slot.held.append(ids[n])
                rows += [results] * (n >= len(ids) - wanted)
        return [np.concatenate(parts) for parts in zip(*rows, strict=True)]

    def _translation(self, slot: Slot, source: np.ndarray) -> _Translation:
        own = self._translations.get(slot)
        if own is None or not (own.source is source or np.array_equal(own.source, source)):
            slot.held = []
            own = _Translation(source, self._encode.run([source])[0], np.zeros(*self._past))
        self._translations[slot] = own = own._replace(source=source)
        return own
