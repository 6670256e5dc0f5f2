"""Continuous batching: sequences come and go, and one native call gives a token of each."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tensmith.errors import TensmithError
from tensmith.tasks.generation.continuation import Continuation
from tensmith.tasks.generation.networks import Choosing, Network, Request, Slot

MOST_ACTIVE = 16


class Batch:
    def __init__(self, network: Network) -> None:
        self._network, self._waiting = network, deque[Continuation]()
        self._active: dict[Continuation, Slot] = {}  # the oldest first

    def __len__(self) -> int:
        return len(self._waiting) + len(self._active)

    def add(self, sequence: Continuation) -> None:
        if not sequence.has_ended:
            self._waiting.append(sequence)

    def drop(self, sequence: Continuation) -> None:
        if slot := self._active.pop(sequence, None):
            self._network.release(slot)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def clear(self) -> None:
        self._waiting.clear()
        for sequence in list(self._active):
            self.drop(sequence)

    def step(self) -> list[tuple[Continuation, str]]:
        """Each sequence that has grown or ended, with its new text."""
        requests, news = self._requests(), list[tuple[Continuation, str]]()
        choosing = _choosing(requests, self._network.vocabulary)
        tokens, logprobs, logits = self._network.step(list(requests.values()), choosing)
        rows = iter(zip(tokens.tolist(), logprobs.tolist(), logits, strict=True))
        for sequence, request in requests.items():
            if request.wanted:
                guesses = [*request.ids[len(sequence.ids) :], None]
                news.append((sequence, _take(sequence, [*zip(guesses, rows, strict=False)])))
            if sequence.has_ended:
                self.drop(sequence)
        return news

    def _requests(self) -> dict[Continuation, Request]:
        """A long prompt is read a part at a time, in what room the older sequences leave."""
        requests, room = {}, self._network.most_tokens
        for sequence, slot in self._admitted():
            draft = sequence.draft()
            request = Request(slot, sequence.ids + draft, len(draft) + 1, sequence.source)
            first = request.first_new
            if len(request.ids) - first > room:
                stop = min(first + room, len(sequence.ids) - 1)
                if stop > first:
                    requests[sequence] = Request(slot, request.ids[:stop], 0)
                break
            requests[sequence] = request
            if not (room := room - (len(request.ids) - first)):
                break
        return requests

    def _admitted(self) -> Iterator[tuple[Continuation, Slot]]:
        """One is let in only when there is room to read it, and so may find its prefix cached."""
        yield from list(self._active.items())
        while self._waiting and len(self._active) < MOST_ACTIVE:
            slot = self._active[self._waiting[0]] = self._network.lease(self._waiting[0].ids)
            yield self._waiting.popleft(), slot


def decode(network: Network, sequences: Iterable[Continuation]) -> Iterator[str]:
    """Runs them all to their ends, and gives each new piece of text."""
    batch = Batch(network)
    try:
        for sequence in sequences:
            batch.add(sequence)
        while batch:
            for sequence, piece in batch.step():
                if sequence.error:
                    raise sequence.error
                if piece:
                    yield piece
    finally:
        batch.clear()


def _take(
    sequence: Continuation, chosen: Sequence[tuple[int | None, tuple[int, float, np.ndarray]]]
) -> str:
    """The next token, and one more for each guess that it confirms."""
    text = ""
    try:
        for guess, row in () if sequence.error else chosen:
            text += sequence.take(*row)
            if sequence.has_ended or sequence.ids[-1] != guess:
                break
    except TensmithError as error:
        sequence.error = error
    return text


def _choosing(requests: dict[Continuation, Request], vocabulary: int) -> Choosing:
    rows = [
        (sequence, x.ids[: len(x.ids) - n])
        for sequence, x in requests.items()
        for n in range(x.wanted)[::-1]
    ]
    settings = [x.settings.for_sampling(vocabulary) for x, _ in rows]
    marks = np.zeros((len(rows), vocabulary), np.uint8)
    noise = np.zeros((len(rows), max((x[-1] for x in settings), default=1)), np.float32)
    biases = {0: 0.0}  # There must be one.
    for number, (sequence, ids) in enumerate(rows):
        try:
            sequence.mark(marks[number], ids)
        except TensmithError as error:
            sequence.error = error
        if (top_k := settings[number][-1]) > 1:
            noise[number, :top_k] = sequence.noise(len(ids), top_k)
        biases |= {number * vocabulary + token: x for token, x in sequence.biases(ids).items()}
    sparse = np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32)
    return Choosing(marks, np.array(settings, np.float32), noise, *sparse)
