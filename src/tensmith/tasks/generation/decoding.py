"""The loop that extends several sequences, with one native call for a token of each."""

import math
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tensmith.errors import TensmithError
from tensmith.tasks.generation.networks import MOST_SLOTS, MOST_WANTED, Choosing, Network, Request
from tensmith.tasks.generation.settings import Settings

if TYPE_CHECKING:
    from tensmith.tasks.generation.constraints import Constraint
    from tensmith.tasks.generation.text import TextStream

_SEEN, _BANNED = 1, 2


@dataclass
class Reply:
    text: str = ""
    ids: list[int] = field(default_factory=list)  # the new tokens, with any end token
    logprobs: list[float] = field(default_factory=list)  # of each, by the model's own logits
    finish_reason: str | None = None  # "stop", or "length"


@dataclass(eq=False)
class Continuation:
    """One sequence, as it grows."""

    ids: list[int]
    source: Sequence[int]
    settings: Settings
    limit: int  # of `ids`
    text: "TextStream | None"
    constraint: "Constraint | None"
    reply: Reply = field(default_factory=Reply)

    def __post_init__(self) -> None:
        self.start = len(self.ids)
        self.seed = secrets.randbits(64) if self.settings.seed is None else self.settings.seed
        if self.start >= self.limit:
            self.reply.finish_reason = "length"

    def draft(self) -> list[int]:
        """What followed the latest tokens when they last came, as a guess at the next ones."""
        count = min(self.settings.prompt_lookup_num_tokens, self.limit - len(self.ids) - 1)
        if count <= 0 or self.constraint or self.source:
            return []
        ids = np.array(self.ids)
        for size in range(min(self.settings.max_matching_ngram_size, len(ids) - 1), 0, -1):
            if len(ends := _after_matches(ids, size)):
                return self.ids[ends[-1] :][: min(count, MOST_WANTED - 1)]
        return []

    def mark(self, marks: np.ndarray, ids: list[int]) -> None:
        """Which tokens are penalised, and which may not follow `ids`."""
        settings, length = self.settings, len(ids)
        if settings.repetition_penalty != 1:
            marks[ids] = _SEEN
        ends = settings.eos_token_id
        banned = list(settings.suppress_tokens)
        if length == self.start:
            banned += settings.begin_suppress_tokens
        if length < max(self.start + settings.min_new_tokens, settings.min_length):
            banned += ends
        if size := settings.no_repeat_ngram_size:
            banned += (ids[n] for n in _after_matches(np.array(ids), size - 1))
        for *before, last in settings.bad_words_ids:
            if ids[length - len(before) :] == before and (before or last not in ends):
                banned.append(last)
        if banned:
            marks[banned] = _BANNED
        if self.constraint:
            marks[~self.constraint.allowed()] = _BANNED
        elif forced := self._forced(length):
            marks[:], marks[forced] = _BANNED, 0
        if (banned or self.constraint) and marks.min() >= _BANNED:
            raise TensmithError("the options leave no token that may come next")

    def _forced(self, length: int) -> list[int]:
        first, last = self.settings.forced_bos_token_id, self.settings.forced_eos_token_id
        if last and length == self.limit - 1:
            return list(last)
        return [first] if length == 1 and first is not None else []

    def noise(self, position: int, count: int) -> np.ndarray:
        """By the seed and the position alone, so that neither a batch nor a draft changes it."""
        random = np.random.default_rng([position, self.seed])
        return random.gumbel(size=count).astype(np.float32)

    def take(self, token: int, logprob: float) -> str:
        """Gives any new text."""
        if math.isnan(logprob):
            raise TensmithError(
                "the model's logits are not finite. In a lower precision, its keys or values may "
                "have outgrown float16"
            )
        reply, is_end = self.reply, token in self.settings.eos_token_id
        self.ids.append(token)
        reply.ids.append(token)
        reply.logprobs.append(logprob)
        if self.constraint and not is_end:
            self.constraint.take(token)
        is_last = is_end or len(self.ids) == self.limit
        piece = self.text.add(None if is_end else token, is_last) if self.text else ""
        reply.text += piece
        if is_end or (self.text and self.text.has_stopped):
            reply.finish_reason = "stop"
        elif is_last:
            reply.finish_reason = "length"
        return piece


def _after_matches(ids: np.ndarray, size: int) -> np.ndarray:
    """The places that follow an earlier run of the same tokens as the last `size`."""
    if len(ids) <= size:
        return ids[:0]
    runs = np.lib.stride_tricks.sliding_window_view(ids[:-1], size)
    return np.flatnonzero((runs == ids[len(ids) - size :]).all(1)) + size


def decode(
    network: Network, sequences: Iterable[Continuation], settings: Settings
) -> Iterator[str]:
    """Runs them all to their ends, and gives each new piece of text."""
    waiting = deque(x for x in sequences if not x.reply.finish_reason)
    active: dict[int, Continuation] = {}  # by slot
    top_k = 1 if settings.is_greedy else min(settings.top_k or math.inf, network.vocabulary)
    temperature = 1 if settings.is_greedy else settings.temperature
    numbers = settings.repetition_penalty, temperature, settings.top_p, settings.min_p
    while waiting or active:
        while waiting and len(active) < MOST_SLOTS:
            active[min(set(range(MOST_SLOTS)) - active.keys())] = waiting.popleft()
        drafts = {slot: x.draft() for slot, x in active.items()}
        requests = [
            Request(slot, x.ids + drafts[slot], len(drafts[slot]) + 1, x.source)
            for slot, x in active.items()
        ]
        choosing = _choosing(active, requests, numbers, int(top_k), network.vocabulary)
        tokens, logprobs, _ = network.step(requests, choosing)
        chosen = iter(zip(tokens.tolist(), logprobs.tolist(), strict=True))
        for slot, draft in drafts.items():
            sequence = active[slot]
            for guess, (token, logprob) in [*zip([*draft, None], chosen, strict=False)]:
                if piece := sequence.take(token, logprob):
                    yield piece
                if sequence.reply.finish_reason:
                    del active[slot]
                if sequence.reply.finish_reason or token != guess:
                    break


def _choosing(
    active: dict[int, Continuation],
    requests: Sequence[Request],
    numbers: Sequence[float],
    top_k: int,
    vocabulary: int,
) -> Choosing:
    rows = [
        (active[x.slot], x.ids[: len(x.ids) - n]) for x in requests for n in range(x.wanted)[::-1]
    ]
    marks, noise = (
        np.zeros((len(rows), vocabulary), np.uint8),
        np.zeros((len(rows), top_k), np.float32),
    )
    for number, (sequence, ids) in enumerate(rows):
        sequence.mark(marks[number], ids)
        if top_k > 1:
            noise[number] = sequence.noise(len(ids), top_k)
    return Choosing(marks, np.array(numbers, np.float32), noise)
