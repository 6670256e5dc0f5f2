"""`Transcriber`: text from speech. docs/tasks.md is its manual."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.tasks.descriptions import TranscriberDescription
from tensmith.tasks.encoding.tokens import as_text
from tensmith.tasks.speech.audio import Recording
from tensmith.tasks.speech.ctc import CtcListener, CtcSettings
from tensmith.tasks.speech.transcript import Segment, Transcript
from tensmith.tasks.speech.whisper import TEMPERATURES, WhisperListener, WhisperSettings, Wishes
from tensmith.tasks.task import Task


class Transcriber(Task[TranscriberDescription, WhisperListener | CtcListener]):
    """`source` is a Hugging Face name, a folder or a .tsm file, of Whisper or of a CTC model."""

    _KIND = TranscriberDescription

    def __init__(
        self,
        source: Any,
        *,
        precision: str | None = None,
        threads: int | None = None,
        target: str = "native",
    ) -> None:
        super().__init__(source, precision, threads, target)
        self._load_if_native(target)
        self.rate, self.times_words = self._description.rate, not self._description.whisper

    def _load(self, threads: int | None) -> WhisperListener | CtcListener:
        artifact, about = self._artifact, self._description
        if not about.whisper:
            return CtcListener(artifact, threads, CtcSettings(**about.ctc or {}))
        require("tokenizers", "text", "Whisper")
        settings = WhisperSettings(**about.whisper)
        return WhisperListener(artifact, threads, settings, about.tokenizer or "")

    def transcribe(self, audio: Any, **options: Any) -> Transcript:
        """Of a path, a file's bytes or samples. It takes the options of `progress`."""
        *_, transcript = self.progress(audio, **options)
        return transcript

    def stream(self, audio: Any, **options: Any) -> Iterator[Segment]:
        """The segments, as they come."""
        return _new_segments(self.progress(audio, **options))

    def progress(
        self,
        audio: Any,
        *,
        rate: float | None = None,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str | None = None,
        temperature: float | None = None,
        most_seconds: float | None = None,
    ) -> Iterator[Transcript]:
        """The one transcript, each time that a further part of the recording is in it."""
        if temperature is not None and not (
            isinstance(temperature, Real) and 0 <= temperature <= 2
        ):
            raise TensmithError(f"temperature must be a number from 0 to 2, got {temperature!r}")
        wishes = Wishes(
            None if language is None else as_text(language, "language"),
            as_text(task, "task"),
            "" if prompt is None else as_text(prompt, "prompt"),
            TEMPERATURES if temperature is None else [temperature],
        )
        recording, transcript = Recording(audio, rate, self.rate, most_seconds), Transcript()
        if isinstance(self._engine, WhisperListener):
            self._engine.check(wishes)
            parts = self._engine.listen(recording, transcript, wishes)
        elif wishes.task != "transcribe" or wishes.prompt or temperature:
            raise TensmithError("a CTC model takes no task, prompt or temperature")
        else:
            parts = self._engine.listen(recording, transcript)
        return _growing(transcript, recording, parts)


def _growing(
    transcript: Transcript, recording: Recording, parts: Iterator[None]
) -> Iterator[Transcript]:
    for _ in parts:
        transcript.duration = recording.position / recording.rate
        yield transcript
    transcript.duration = recording.position / recording.rate
    yield transcript


def _new_segments(stages: Iterator[Transcript]) -> Iterator[Segment]:
    count = 0
    for transcript in stages:
        yield from transcript.segments[count:]
        count = len(transcript.segments)
