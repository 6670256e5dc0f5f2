"""JSON in and out, and errors in OpenAI's shape."""

import asyncio
import json
import math
import reprlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tensmith.errors import TensmithError
from tensmith.serving import limits
from tensmith.tasks.generator import TooLong

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_NOUNS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_REQUIRED: Any = object()


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @staticmethod
    def of(error: BaseException) -> "ApiError":
        """What the library refuses is the request's fault. Of other failures, nothing is told."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, TensmithError):
            return ApiError(
                str(error), code="context_length_exceeded" if isinstance(error, TooLong) else None
            )
        if isinstance(error, MemoryError):
            return ApiError("the server has too little memory for this request", status=503)
        return ApiError("the server failed: its log has the cause", status=500)

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        return {
            "error": {
                "message": str(self)[:2000],
                "type": kind,
                "param": self.param,
                "code": self.code,
            }
        }

    def response(self, path: str) -> Response:
        """The Open Inference Protocol has only the message."""
        body = {"error": str(self)[:2000]} if path.startswith("/v2") else self.body()
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(dumps(body), self.status, headers, "application/json")


class Fields:
    """A JSON object, read with checks. A null counts as left out."""

    def __init__(self, values: object, place: str = "") -> None:
        if not isinstance(values, dict):
            raise ApiError(f"{place or 'the body'} must be a JSON object", place or None)
        self.values: Mapping[str, Any] = values
        self._place = place

    def name(self, key: str) -> str:
        return f"{self._place}.{key}" if self._place else key

    def get(self, key: str, kinds: Any, default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            if default is _REQUIRED:
                raise self.wrong(key, "is missing")
            return default
        kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            wanted = " or ".join(_NOUNS[kind] for kind in kinds)
            raise self.wrong(key, f"must be {wanted}, got {reprlib.repr(value)}")
        return value

    def need(self, key: str, kinds: Any) -> Any:
        return self.get(key, kinds, _REQUIRED)

    def number(
        self, key: str, kind: type, low: float, high: float = math.inf, default: Any = None
    ) -> Any:
        value = self.get(key, kind, default)
        if value is not None and not low <= value <= high:
            raise self.wrong(
                key, f"must be from {low} " + ("up" if high == math.inf else f"to {high}")
            )
        return value

    def choice(self, key: str, *options: str) -> str:
        """The first by default."""
        if (value := self.get(key, str, options[0])) not in options:
            raise self.wrong(key, f"must be one of {', '.join(options)}, got {reprlib.repr(value)}")
        return str(value)

    def items(self, key: str, most: int) -> list[Any]:
        """A list that is not empty. A string stands for a list of itself."""
        value = self.need(key, (str, list))
        found: list[Any] = [value] if isinstance(value, str) else value
        if not 0 < len(found) <= most:
            raise self.wrong(key, f"must have from 1 to {most} items, got {len(found)}")
        return found

    def inner(self, key: str) -> "Fields":
        return Fields(self.get(key, dict, {}), self.name(key))

    def each(self, key: str) -> list["Fields"]:
        return [Fields(x, f"{self.name(key)}[{n}]") for n, x in enumerate(self.get(key, list, []))]

    def wrong(self, key: str, problem: str) -> ApiError:
        return ApiError(f"{self.name(key)} {problem}", self.name(key))


def parse_json(data: bytes) -> Fields:
    if len(data) > limits.MOST_JSON_BYTES:
        raise ApiError(f"JSON may have {limits.MOST_JSON_BYTES >> 20} MiB at the most", status=413)
    try:
        return Fields(json.loads(data))
    except (RecursionError, ValueError) as error:
        raise ApiError(f"the body is not JSON: {error}") from None


async def read_json(request: Request) -> Fields:
    return parse_json(await request.body())


def dumps(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


async def json_response(value: object) -> Response:
    """Its arrays become lists in a thread, as those of many embeddings take a while."""
    text = await run_in_threadpool(
        json.dumps, value, separators=(",", ":"), default=lambda x: x.tolist()
    )
    return Response(text, media_type="application/json")


def event_stream(events: AsyncIterator[object]) -> Response:
    """Server-sent events. The status has gone out by the time of a failure, so that is one too."""

    async def lines() -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield b"data: " + dumps(event) + b"\n\n"
                # With events at hand nothing waits, so the loop would miss a client's leaving.
                await asyncio.sleep(0)
        except (ApiError, TensmithError, MemoryError) as error:
            yield b"data: " + dumps(ApiError.of(error).body()) + b"\n\n"
        else:
            yield b"data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")
