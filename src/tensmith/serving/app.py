"""The routes, and the server around them."""

import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tensmith.errors import TensmithError
from tensmith.serving import audio, completions, encoders, limits, tensors
from tensmith.serving.gate import Access, Gate
from tensmith.serving.metrics import Metrics
from tensmith.serving.models import Models, Served
from tensmith.serving.protocol import ApiError, json_response

_KEEP_ALIVE = 75  # seconds: longer than a balancer's own, so that it is the one to close


def make_app(models: Models, access: Access) -> ASGIApp:
    metrics = Metrics(models)

    async def show_metrics(request: Request) -> Response:
        return Response(metrics.text(), media_type="text/plain; version=0.0.4")

    posts = {
        "/v1/chat/completions": completions.chat,
        "/v1/completions": completions.complete,
        "/v1/embeddings": encoders.embed,
        "/v1/rerank": encoders.rerank,
        "/v1/classify": encoders.classify,
        "/v1/audio/transcriptions": audio.transcribe,
        "/v1/audio/translations": audio.transcribe,
    }
    gets = {
        "/health": _health,
        "/metrics": show_metrics,
        "/v1/models": _list_models,
        "/v1/models/{name:path}": _show_model,
    }
    gets |= {
        "/v2": tensors.describe_server,
        "/v2/health/live": _health,
        "/v2/health/ready": _health,
    }
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/1"):
        gets |= {model: tensors.describe_model, f"{model}/ready": tensors.is_ready}
        posts[f"{model}/infer"] = tensors.infer
    routes = [
        Route(path, x, methods=[method])
        for method, table in (("GET", gets), ("POST", posts))
        for path, x in table.items()
    ]
    kinds = (ApiError, TensmithError, HTTPException, MemoryError, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _refuse))
    app.router.redirect_slashes, app.state.models = False, models
    return Gate(app, access, metrics)


def run(app: ASGIApp, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests in progress have ended."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=limits.SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped, and a clean stop is no failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    listener.listen(config.backlog)
    announce()
    server.run([listener])


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            f"{error.detail}: {request.method} {request.scope['path'][:200]}",
            status=error.status_code,
        )
    return ApiError.of(error).response(request.scope["path"])


async def _health(request: Request) -> Response:
    return Response('{"status":"ok","live":true,"ready":true}', media_type="application/json")


async def _list_models(request: Request) -> Response:
    return await json_response(
        {"object": "list", "data": list(map(_listed, request.app.state.models.by_name.values()))}
    )


async def _show_model(request: Request) -> Response:
    if served := request.app.state.models.by_name.get(name := request.path_params["name"]):
        return await json_response(_listed(served))
    raise ApiError(f"there is no model {name[:200]!r}", "model", 404, "model_not_found")


def _listed(served: Served) -> dict[str, Any]:
    return {"id": served.name, "object": "model", "created": served.created, "owned_by": "tensmith"}
