"""Transcribes with Whisper, a window of 30 seconds at a time.

A window ends in a pause if it can, since the model's timestamps may fall within a word. The model
writes each segment between two of those. If one was cut short all the same, the next window has it.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith.errors import TensmithError
from tensmith.runtime.artifact import Artifact
from tensmith.tasks.generation.continuation import BANNED, Continuation
from tensmith.tasks.generation.decoding import decode
from tensmith.tasks.generation.networks import Choosing, EncoderDecoder, Request
from tensmith.tasks.generation.settings import Settings
from tensmith.tasks.speech.activity import Activity
from tensmith.tasks.speech.audio import Recording
from tensmith.tasks.speech.transcript import Segment, Transcript

# These are the settings of Whisper's paper.
TEMPERATURES = (0, 0.2, 0.4, 0.6, 0.8, 1)
_MOST_COMPRESSION, _LEAST_LOGPROB, _NO_SPEECH = 2.4, -1, 0.6
_LATEST_START = 50  # of a window's first segment, in steps
_LEAD, _LONG_LEAD = 1, 3  # seconds of silence: what a window keeps, and from when it skips the rest


@dataclass(frozen=True)
class WhisperSettings:
    window: int  # in samples, like the next
    step: int  # from one timestamp to the next
    context: int  # in tokens
    start: int  # These five are special tokens.
    end: int
    previous: int
    no_speech: int
    first_time: int
    languages: Mapping[str, int]  # by their codes. A model for English alone has none.
    language_names: Mapping[str, str]
    tasks: Mapping[str, int]
    suppressed: Sequence[int]
    suppressed_first: Sequence[int]


@dataclass(frozen=True)
class Wishes:
    language: str | None = None
    task: str = "transcribe"
    prompt: str = ""
    temperatures: Sequence[float] = TEMPERATURES


class TimedContinuation(Continuation):
    """Timestamps come in pairs, never go back, and are taken if they are likeliest together."""

    special: WhisperSettings

    def mark(self, marks: np.ndarray, ids: list[int]) -> None:
        super().mark(marks, ids)
        new, first = ids[self.start :], self.special.first_time
        marks[self.special.end + 1 : first] = BANNED
        is_time, was_time = bool(new) and new[-1] >= first, len(new) < 2 or new[-2] >= first
        if not new:
            marks[:first] = marks[first + _LATEST_START + 1 :] = BANNED
        elif is_time:
            marks[slice(first, None) if was_time else slice(self.special.end)] = BANNED
        if times := [x for x in new if x >= first]:
            marks[first : times[-1] + (was_time or not is_time)] = BANNED
        self._banned = marks == BANNED

    def take(self, token: int, logprob: float, logits: np.ndarray) -> str:
        if not math.isnan(logprob):
            first, scores = self.special.first_time, np.where(self._banned, -np.inf, logits)
            shares = np.exp(scores - (peak := scores.max()))
            if shares[first:].sum() > shares[:first].max():
                shares = shares[first:]
                token = token if token >= first else first + int(shares.argmax())
            logprob = float(scores[token] - peak) - math.log(shares.sum())
        return super().take(token, logprob, logits)


@dataclass(frozen=True)
class _Attempt:
    ids: list[int]  # without the end token
    temperature: float
    logprob: float  # on average
    compression: float  # of the text, which repeats if this is high


class WhisperListener:
    def __init__(
        self, artifact: Artifact, threads: int | None, settings: WhisperSettings, tokenizer: str
    ) -> None:
        import tokenizers

        self._network, self._special = EncoderDecoder(artifact, threads, settings.context), settings
        self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer)
        self._tokenizer.encode_special_tokens = True  # In a prompt they are text.

    def check(self, wishes: Wishes) -> str | None:
        """Gives the code of the language."""
        special, name = self._special, (wishes.language or "").lower()
        if wishes.task not in (special.tasks or ["transcribe"]):
            raise TensmithError(f"the model cannot do the task {wishes.task!r}")
        without_region = name.replace("_", "-").split("-")[0]
        code = {"english": "en", **special.language_names}.get(name, without_region)
        if code and code not in (known := special.languages or ["en"]):
            raise TensmithError(
                f"the model has no language {wishes.language!r}. These are: {', '.join(known)}"
            )
        return code or (None if special.languages else "en")

    def listen(
        self, recording: Recording, transcript: Transcript, wishes: Wishes
    ) -> Iterator[None]:
        """Adds to the transcript, and pauses after each window."""
        special, rate, language = self._special, recording.rate, self.check(wishes)
        before = self._prompt(wishes.prompt)
        while len(samples := recording.ahead(special.window)):
            activity, is_whole = Activity(samples, rate), len(samples) == special.window
            onset = len(samples) if activity.first is None else activity.first
            if activity.first is None or onset > _LONG_LEAD * rate:
                recording.advance(onset - _LEAD * rate * (is_whole or activity.first is not None))
                yield
                continue
            if is_whole and len(recording.ahead(special.window + 1)) > special.window:
                samples = samples[: activity.last_pause(special.window * 2 // 3, special.window)]
            sound = np.pad(samples, (0, special.window - len(samples)))
            no_speech, heard = self._first_impression(sound, before)
            head = (
                [special.languages[language or heard], special.tasks[wishes.task]]
                if special.tasks
                else []
            )
            attempt = self._best(sound, [*before, special.start, *head], wishes, no_speech)
            spans, done = spans_of(attempt.ids, len(samples), special)
            for start, stop, ids in () if _is_silent(attempt, no_speech) else spans:
                if (text := self._text(ids)).strip() and activity.is_near(start, stop):
                    times = (round((recording.position + x) / rate, 3) for x in (start, stop))
                    scores = attempt.temperature, attempt.logprob, attempt.compression, no_speech
                    transcript.segments.append(
                        Segment(next(times), next(times), text, (), tuple(ids), *scores)
                    )
                    transcript.language = language = language or heard
            recording.advance(len(samples) if _is_silent(attempt, no_speech) else done)
            yield

    def _prompt(self, text: str) -> list[int]:
        if not text.strip():
            return []
        ids = self._tokenizer.encode(f" {text.strip()}", add_special_tokens=False).ids
        return [self._special.previous, *ids[-(self._special.context // 2 - 4) :]]

    def _text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([x for x in ids if x < self._special.end]))

    def _first_impression(self, sound: np.ndarray, before: list[int]) -> tuple[float, str]:
        """The probability that there is no speech, and the likeliest language."""
        network, special = self._network, self._special
        slot = network.lease(ids := [*before, special.start])
        try:
            choosing = Choosing.greedy(1, network.vocabulary)
            (logits,) = network.step([Request(slot, ids, 1, sound)], choosing)[2]
        finally:
            network.release(slot)
        shares = np.exp(logits - logits.max())
        language = max(special.languages, key=lambda x: logits[special.languages[x]], default="en")
        return float(shares[special.no_speech] / shares.sum()), language

    def _best(
        self, sound: np.ndarray, ids: list[int], wishes: Wishes, no_speech: float
    ) -> _Attempt:
        """One that repeats itself, or is unlikely, is tried again at a higher temperature."""
        attempts = []
        for temperature in wishes.temperatures:
            attempts.append(x := self._attempt(sound, ids, temperature))
            is_good = x.compression <= _MOST_COMPRESSION and x.logprob >= _LEAST_LOGPROB
            if is_good or _is_silent(x, no_speech):
                return x
        return max(attempts, key=lambda x: (x.compression <= _MOST_COMPRESSION, x.logprob))

    def _attempt(self, sound: np.ndarray, ids: list[int], temperature: float) -> _Attempt:
        special = self._special
        settings = Settings(
            do_sample=True,
            temperature=temperature,
            seed=0,  # A recording has one transcript.
            eos_token_id=[special.end],
            suppress_tokens=special.suppressed,
            begin_suppress_tokens=special.suppressed_first,
        )
        limit = min(len(ids) + special.context // 2, special.context)
        sequence = TimedContinuation(list(ids), sound, settings, limit, None, None)
        sequence.special = special
        for _ in decode(self._network, [sequence]):
            pass
        reply, text = sequence.reply, self._text(sequence.reply.ids).encode()
        new, logprob = [x for x in reply.ids if x != special.end], float(np.mean(reply.logprobs))
        return _Attempt(new, temperature, logprob, len(text) / len(zlib.compress(text)))


def spans_of(
    ids: list[int], length: int, special: WhisperSettings
) -> tuple[list[tuple[int, int, list[int]]], int]:
    """Each whole segment's start, stop and tokens, and how many samples are done with."""
    first, spans, start, text = special.first_time, [], 0, list[int]()
    for is_time, run in itertools.groupby(ids, lambda x: x >= first):
        if not is_time:
            text = list(run)
            continue
        times = [(x - first) * special.step for x in run]
        if text and start < length:
            spans.append((start, min(times[0], length), text))
        start, text = times[-1], []
    is_finished = not text and (len(ids) < 2 or ids[-2] < first)
    if spans and not is_finished:
        return spans, spans[-1][1]
    return spans + [(start, length, text)] * bool(text and start < length), length


def _is_silent(attempt: _Attempt, no_speech: float) -> bool:
    return no_speech > _NO_SPEECH and attempt.logprob < _LEAST_LOGPROB
