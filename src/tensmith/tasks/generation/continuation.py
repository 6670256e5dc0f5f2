"""One sequence as it grows: what may come next, and when it ends."""

import math
import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tensmith.errors import TensmithError
from tensmith.tasks.generation.networks import MOST_WANTED
from tensmith.tasks.generation.settings import Settings

if TYPE_CHECKING:
    from tensmith.tasks.generation.constraints import Constraint
    from tensmith.tasks.generation.text import TextStream

_SEEN, BANNED = 1, 2


@dataclass
class Reply:
    text: str = ""
    ids: list[int] = field(default_factory=list)  # the new tokens, with any end token
    logprobs: list[float] = field(default_factory=list)  # of each, by the model's own logits
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # if they were asked for
    finish_reason: str | None = None  # "stop", or "length"


@dataclass(eq=False)
class Continuation:
    """One sequence, as it grows."""

    ids: list[int]
    source: np.ndarray | None  # for an encoder
    settings: Settings
    limit: int  # of `ids`
    text: "TextStream | None"
    constraint: "Constraint | None"
    reply: Reply = field(default_factory=Reply)
    error: TensmithError | None = None  # that has ended it, and no other of its batch

    def __post_init__(self) -> None:
        self.start = len(self.ids)
        self.seed = secrets.randbits(64) if self.settings.seed is None else self.settings.seed
        if self.start >= self.limit:
            self.reply.finish_reason = "length"

    @property
    def has_ended(self) -> bool:
        return bool(self.reply.finish_reason or self.error)

    def draft(self) -> list[int]:
        """What followed the latest tokens when they last came, as a guess at the next ones."""
        count = min(self.settings.prompt_lookup_num_tokens, self.limit - len(self.ids) - 1)
        if count <= 0 or self.constraint or self.source is not None:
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
            marks[banned] = BANNED
        if self.constraint:
            marks[~self.constraint.allowed()] = BANNED
        elif forced := self._forced(length):
            marks[:], marks[forced] = BANNED, 0
        if (banned or self.constraint) and marks.min() >= BANNED:
            raise TensmithError("the options leave no token that may come next")

    def _forced(self, length: int) -> list[int]:
        first, last = self.settings.forced_bos_token_id, self.settings.forced_eos_token_id
        if last and length == self.limit - 1:
            return list(last)
        return [first] if length == 1 and first is not None else []

    def biases(self, ids: list[int]) -> dict[int, float]:
        """What is added to the logits that follow `ids`."""
        settings, biases = self.settings, dict(self.settings.logit_bias)
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in Counter(ids[self.start :]).items():
                penalty = settings.presence_penalty + count * settings.frequency_penalty
                biases[token] = biases.get(token, 0) - penalty
        return biases

    def noise(self, position: int, count: int) -> np.ndarray:
        """By the seed and the position alone, so that neither a batch nor a draft changes it."""
        random = np.random.default_rng([position, self.seed])
        return random.gumbel(size=count).astype(np.float32)

    def take(self, token: int, logprob: float, logits: np.ndarray) -> str:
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
        if count := min(self.settings.top_logprobs, len(logits)):
            best = sorted(np.argpartition(logits, -count)[-count:], key=lambda n: (-logits[n], n))
            shift = logprob - float(logits[token])
            reply.top_logprobs.append({int(n): float(logits[n]) + shift for n in best})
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
