"""What was said and when, and its spelling as text, subtitles or JSON."""

import html
import json
from dataclasses import asdict, dataclass, field

from tensmith.errors import TensmithError

FORMATS = ("txt", "srt", "vtt", "json")


@dataclass(frozen=True)
class Word:
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Segment:
    start: float  # in seconds
    end: float
    text: str  # with the space before it, in a language that has spaces
    words: tuple[Word, ...] = ()  # from a CTC model
    ids: tuple[int, ...] = ()  # These are Whisper's, and the last four are of its whole window.
    temperature: float = 0
    avg_logprob: float = 0
    compression_ratio: float = 0
    no_speech_prob: float = 0


@dataclass
class Transcript:
    segments: list[Segment] = field(default_factory=list)
    language: str | None = None  # as "en". None without speech, and for a CTC model
    duration: float = 0  # in seconds

    @property
    def text(self) -> str:
        return "".join(x.text for x in self.segments).strip()

    def format(self, kind: str) -> str:
        """The contents of a file with this suffix."""
        if kind == "txt":
            return "".join(f"{_one_line(x.text)}\n" for x in self.segments)
        if kind == "json":
            return json.dumps({"text": self.text, **asdict(self)}, ensure_ascii=False) + "\n"
        if kind == "srt":  # It has no escapes, and an arrow would start another cue.
            cues = (
                f"{_span(x, ',')}\n{_one_line(x.text).replace('-->', '->')}" for x in self.segments
            )
            return "".join(f"{number}\n{cue}\n\n" for number, cue in enumerate(cues, 1))
        if kind == "vtt":
            cues = (
                f"{_span(x, '.')}\n{html.escape(_one_line(x.text), False)}" for x in self.segments
            )
            return "".join(f"{part}\n\n" for part in ("WEBVTT", *cues))
        raise TensmithError(f"a transcript's format is one of {', '.join(FORMATS)}, got {kind!r}")


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _span(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        minutes, rest = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{point}{rest % 1000:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
