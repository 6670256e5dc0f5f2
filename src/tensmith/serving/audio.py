"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from collections.abc import AsyncIterator, Iterator
from typing import Any

from python_multipart.exceptions import FormParserError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response

from tensmith.serving import limits
from tensmith.serving.models import admit
from tensmith.serving.protocol import ApiError, Fields, event_stream, json_response
from tensmith.tasks import Segment, Transcriber, Transcript

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")


class _InMemory(MultiPartParser):
    spool_max_size = limits.MOST_BODY_BYTES  # Sound is not written to a disk, if there is one.


async def transcribe(request: Request) -> Response:
    sound, body = await _read_form(request)
    served = admit(request, body.get("model", str), Transcriber)
    kind = body.choice("response_format", *_FORMATS)
    task = "translate" if request.url.path.endswith("translations") else "transcribe"
    has_words = "word" in body.get("timestamp_granularities[]", str, "")
    if has_words and not served.model.times_words:
        raise body.wrong("timestamp_granularities[]", "cannot be word: Whisper times its segments")
    try:
        temperature = float(body.get("temperature", str) or 0)
    except ValueError:
        temperature = math.nan
    options = {x: body.get(x, str) or None for x in ("language", "prompt")}
    options["temperature"] = temperature or None  # To OpenAI, one of 0 may rise.
    # Here, so that a bad file or option is refused at once, and before a stream's status goes out.
    stages = await run_in_threadpool(
        served.model.progress, sound, task=task, most_seconds=limits.MOST_AUDIO_SECONDS, **options
    )
    transcript = Transcript()

    def steps() -> Iterator[list[Segment]]:
        nonlocal transcript
        count = 0
        for transcript in stages:
            yield transcript.segments[count:]
            count = len(transcript.segments)

    async def deltas() -> AsyncIterator[Any]:
        is_first = True
        async for segments in job.events():
            for x in segments:
                yield {
                    "type": "transcript.text.delta",
                    "delta": x.text.lstrip() if is_first else x.text,
                }
                is_first = False
        yield {"type": "transcript.text.done", "text": transcript.text}

    job = served.submit(request, steps())
    if body.get("stream", str, "").lower() == "true":
        return event_stream(deltas())
    await job.results()
    if kind in ("text", "srt", "vtt"):
        text = f"{transcript.text}\n" if kind == "text" else transcript.format(kind)
        return Response(text, media_type="text/vtt" if kind == "vtt" else "text/plain")
    answer = {
        "text": transcript.text,
        "usage": {"type": "duration", "seconds": math.ceil(transcript.duration)},
    }
    return await json_response(
        answer | (_details(transcript, task, has_words) if kind == "verbose_json" else {})
    )


async def _read_form(request: Request) -> tuple[bytes, Fields]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError("send the recording as the `file` of a multipart/form-data body", "file")
    try:
        form = await _InMemory(
            request.headers, request.stream(), max_files=1, max_fields=64
        ).parse()
    except (MultiPartException, FormParserError, LookupError, ValueError) as error:
        raise ApiError(f"the form cannot be read: {error}") from None
    if not isinstance(file := form.get("file"), UploadFile):
        raise ApiError("file must be an upload, and not a name or a URL", "file")
    sound = await file.read()
    await form.close()
    return sound, Fields({key: " ".join(map(str, form.getlist(key))) for key in form})


def _details(transcript: Transcript, task: str, has_words: bool) -> dict[str, Any]:
    names = ("start", "end", "text")
    scores = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
    segments = [
        {"id": n, "seek": 0, "tokens": x.ids} | {name: getattr(x, name) for name in names + scores}
        for n, x in enumerate(transcript.segments)
    ]
    words = [
        {"word": w.text, "start": w.start, "end": w.end}
        for x in transcript.segments
        for w in x.words
    ]
    details = {"task": task, "language": transcript.language or "", "duration": transcript.duration}
    return details | {"segments": segments} | ({"words": words} if has_words else {})
