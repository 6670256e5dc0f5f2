"""What every request passes: the key, the limits on bodies, and a watch on its client."""

import asyncio
import contextlib
import hmac
import ipaddress
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensmith.serving import limits
from tensmith.serving.metrics import Metrics
from tensmith.serving.protocol import ApiError

_OPEN = ("/health", "/v2/health/live", "/v2/health/ready")  # to a balancer, which has no key
_LEFT = 499  # as nginx logs a client that did not wait


@dataclass(frozen=True)
class Access:
    key: str | None = None
    is_local: bool = False  # With no key, a web page must not reach it through the user's browser.


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class _Left(Exception):
    """The client has gone."""


class Gate:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics
        self._held = 0  # bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), _LEFT

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self._metrics.in_progress += 1
        try:
            with contextlib.ExitStack() as cleanup, contextlib.suppress(_Left):
                scope["state"] = {"cleanup": cleanup}
                try:
                    self._check(scope)
                    body = await self._body(Headers(scope=scope), receive, cleanup)
                except ApiError as error:
                    await error.response(scope["path"])(scope, receive, noting)
                else:
                    await self._answer(scope, body, receive, noting)
        finally:
            self._metrics.in_progress -= 1
            route, model = getattr(scope.get("route"), "path", ""), scope["state"].get("model", "")
            self._metrics.add(route, model, status, time.perf_counter() - start)

    def _check(self, scope: Scope) -> None:
        headers, key = Headers(scope=scope), self._access.key
        if scope["path"] in _OPEN and scope["method"] in ("GET", "HEAD"):
            return
        scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
        if key and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), key.encode())
        ):
            raise ApiError(
                "send the server's key, as `Authorization: Bearer KEY`",
                status=401,
                code="invalid_api_key",
            )
        places = "//" + headers.get("host", "localhost"), headers.get("origin", "//localhost")
        if self._access.is_local and not all(map(_names_this_machine, places)):
            raise ApiError("the server has no key, and so answers only to localhost", status=403)
        if self._metrics.in_progress > limits.MOST_REQUESTS:
            raise ApiError(
                f"the server has {limits.MOST_REQUESTS} requests in progress",
                status=429,
                code="queue_full",
            )

    async def _body(
        self, headers: Headers, receive: Receive, cleanup: contextlib.ExitStack
    ) -> bytes:
        parts, size = list[bytes](), 0

        def free() -> None:
            self._held -= size

        cleanup.callback(free)
        _check_size(int(headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(limits.BODY_SECONDS) as timeout:
                while True:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise _Left
                    parts.append(part := message.get("body", b""))
                    size, self._held = size + len(part), self._held + len(part)
                    _check_size(size)
                    if self._held > limits.MOST_HELD_BYTES and part:
                        raise ApiError(
                            "the server holds too many large requests",
                            status=429,
                            code="queue_full",
                        )
                    if not message.get("more_body"):
                        return b"".join(parts)
                    timeout.reschedule(
                        (timeout.when() or 0) + len(part) / limits.BODY_BYTES_PER_SECOND
                    )
        except TimeoutError:
            raise ApiError("the body arrives too slowly", status=408) from None

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """After the body, all that can come is the end of the response or of the connection."""
        inbox = asyncio.Queue[Message]()
        inbox.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.ensure_future(self._app(scope, inbox.get, send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()


def _check_size(size: int) -> None:
    if size > limits.MOST_BODY_BYTES:
        raise ApiError(
            f"a body may have {limits.MOST_BODY_BYTES >> 20} MiB at the most", status=413
        )


def _names_this_machine(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False
