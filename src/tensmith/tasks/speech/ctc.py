"""Transcribes with a CTC model, which gives a symbol or a blank for each frame.

A long recording is cut into chunks that overlap. Each gives only the frames of its middle, for
which it has heard both sides.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tensmith.runtime.artifact import Artifact, choose_entry
from tensmith.runtime.traces import Traces
from tensmith.tasks.speech.activity import Activity
from tensmith.tasks.speech.audio import Recording
from tensmith.tasks.speech.transcript import Segment, Transcript, Word

CHUNK_SECONDS, _MARGIN_SECONDS = 30, 3
_PAUSE, _LONGEST_SEGMENT = 0.5, 8  # seconds


@dataclass(frozen=True)
class CtcSettings:
    LEAST_FRAMES: ClassVar[int] = 8  # of a call. A shorter recording is padded.

    symbols: Sequence[str]  # the blank is empty, and a space ends a word
    step: int  # samples in a frame


class CtcListener:
    def __init__(self, artifact: Artifact, threads: int | None, settings: CtcSettings) -> None:
        self._traces = Traces(artifact, threads, choose_entry(artifact.entries))
        self._settings = settings

    def listen(self, recording: Recording, transcript: Transcript) -> Iterator[None]:
        """Adds to the transcript, and pauses after each chunk."""
        seconds, frames = self._settings.step / recording.rate, list[int]()
        words: list[Word] = []  # that are in no segment yet
        first = 0  # the number of the first of `frames`
        for new, is_last in self._frames(recording):
            frames += new
            is_gap = [self._settings.symbols[x] == " " for x in frames[::-1]]
            is_whole = is_last or not any(self._settings.symbols[x] for x in new)
            stop = (
                len(frames) if is_whole or True not in is_gap else len(frames) - is_gap.index(True)
            )
            words += self._words(frames[:stop], first, seconds)
            first, frames = first + stop, frames[stop:]
            groups = _grouped(words)
            words = groups.pop() if groups and not is_last else []
            transcript.segments += map(_segment, groups)
            yield

    def _frames(self, recording: Recording) -> Iterator[tuple[list[int], bool]]:
        step, skipped = self._settings.step, 0
        size, margin = (x * recording.rate // step for x in (CHUNK_SECONDS, _MARGIN_SECONDS))
        while True:
            is_last = len(recording.ahead(size * step + 1)) <= size * step
            samples = recording.ahead(size * step)
            symbols = self._symbols(samples, recording.rate)
            yield symbols[skipped : None if is_last else size - margin], is_last
            recording.advance(len(samples) if is_last else (size - 2 * margin) * step)
            if is_last:
                return
            skipped = margin

    def _symbols(self, samples: np.ndarray, rate: int) -> list[int]:
        step, activity = self._settings.step, Activity(samples, rate)
        blank = self._settings.symbols.index("")
        if activity.first is None:
            return [blank] * (len(samples) // step)
        inputs = [np.pad(samples, (0, max(self._settings.LEAST_FRAMES * step - len(samples), 0)))]
        found = self._traces.executables[self._traces.choose(inputs)].run(inputs)[0].tolist()
        is_gap = [not x.strip() for x in self._settings.symbols]
        near = (is_gap[x] or activity.is_near(n * step, n * step, 1) for n, x in enumerate(found))
        return [x if is_near else blank for x, is_near in zip(found, near, strict=True)]

    def _words(self, frames: Sequence[int], first: int, seconds: float) -> Iterator[Word]:
        runs = []  # of one symbol: its text, its first frame and the one after its last
        for symbol, run in itertools.groupby(frames):
            stop = first + len(list(run))
            if text := self._settings.symbols[symbol]:
                runs.append((text, first, stop))
            first = stop
        for is_gap, letters in itertools.groupby(runs, lambda x: x[0] == " "):
            if not is_gap:
                texts, starts, stops = zip(*letters, strict=True)
                yield Word(
                    round(starts[0] * seconds, 3), round(stops[-1] * seconds, 3), "".join(texts)
                )


def _grouped(words: Iterable[Word]) -> list[list[Word]]:
    groups: list[list[Word]] = []
    for x in words:
        if (
            not groups
            or x.start - groups[-1][-1].end >= _PAUSE
            or x.end - groups[-1][0].start > _LONGEST_SEGMENT
        ):
            groups.append([])
        groups[-1].append(x)
    return groups


def _segment(words: Sequence[Word]) -> Segment:
    return Segment(
        words[0].start, words[-1].end, "".join(f" {x.text}" for x in words), tuple(words)
    )
