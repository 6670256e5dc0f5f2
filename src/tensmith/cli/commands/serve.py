"""`tensmith serve`."""

import argparse
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.cli.tasks import SOURCES, add_precision
from tensmith.cli.terminal import note, progress, warnings_as_notes
from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.models.files import is_artifact
from tensmith.models.sources import locate

if TYPE_CHECKING:
    from tensmith.serving.models import Models

_KEY = "TENSMITH_API_KEY"


def add_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("models", nargs="+", metavar="MODEL", help=f"{SOURCES}, or FILE.gguf")
    add("--host", default="127.0.0.1", help="by default only this machine can connect")
    add("--port", type=int, default=8000, help="by default 8000; 0 takes any that is free")
    keys = command.add_mutually_exclusive_group().add_argument
    keys("--api-key", metavar="KEY", help=f"for clients to send. {_KEY} keeps it out of `ps`")
    keys("--no-api-key", action="store_true", help="let in anyone who can connect, on any host")
    add_precision(command)
    add("--context", type=int, metavar="N", help="in tokens; by default a model's own, up to 8192")


def main(arguments: argparse.Namespace) -> None:
    for package in ("starlette", "uvicorn", "python_multipart", "prometheus_client"):
        require(package, "serving", "serving")
    from tensmith.serving.app import make_app, run
    from tensmith.serving.gate import Access, is_loopback

    key = None if arguments.no_api_key else _key(arguments.api_key)
    family, address = _resolve(arguments.host, arguments.port)
    if not (key or arguments.no_api_key or is_loopback(address[0])):
        raise TensmithError(
            f"on {arguments.host}, other machines can connect: give --api-key or set {_KEY}, "
            "or let anyone in with --no-api-key"
        )
    names = _names(arguments.models)
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)  # now, and not after minutes of compiling
        except OSError as error:
            raise TensmithError(
                f"cannot listen on {arguments.host}:{arguments.port}: {error.strerror}"
            ) from None
        models = _open(names, arguments)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

        def announce() -> None:
            for name, served in models.by_name.items():
                note(f"{name}: {served.route.replace('NAME', name)}")
            note(f"Listening on {url}")

        run(make_app(models, Access(key, not key and not arguments.no_api_key)), listener, announce)


def _key(given: str | None) -> str | None:
    key = os.environ.get(_KEY) if given is None else given
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise TensmithError(
            "the API key must be printable ASCII, not empty, and with no space around it"
        )
    return key


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    if not 0 <= port < 1 << 16:
        raise TensmithError(f"a port is a number from 0 to 65535, got {port}")
    try:
        found = socket.getaddrinfo(
            host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
    except (OSError, UnicodeError) as error:
        raise TensmithError(f"cannot listen on {host!r}: {error}") from None
    family, *_, address = min(found, key=lambda x: x[0] != socket.AF_INET)
    return family, address


def _names(sources: Sequence[str]) -> dict[str, str]:
    """Each source, by the name that clients ask for."""
    named: dict[str, str] = {}
    for source in sources:
        is_file = is_artifact(source) or source.lower().endswith(".gguf")
        if (name := Path(source).stem if is_file else locate(source)[0].name) in named:
            raise TensmithError(f"{named[name]} and {source} would both be the model {name!r}")
        named[name] = source
    return named


def _open(sources: dict[str, str], arguments: argparse.Namespace) -> "Models":
    from tensmith.runtime.model import load
    from tensmith.serving.models import Models, Served
    from tensmith.tasks import Generator, Transcriber
    from tensmith.tasks.opening import task_for

    tasks, plain = {}, {}
    for name, source in sources.items():
        with progress(f"Opening {name}"), warnings_as_notes():
            if kind := task_for(source):
                options = {"context": arguments.context} if kind is Generator else {}
                options |= {} if is_artifact(source) else {"precision": arguments.precision}
                tasks[name] = Served(name, kind(source, threads=arguments.threads, **options))
            if is_artifact(source) and kind not in (Generator, Transcriber):
                plain[name] = Served(name, load(source, threads=arguments.threads))
        if name in tasks and kind is Generator and not tasks[name].model.has_tokenizer:
            raise TensmithError(f"{source} has no tokenizer, and so cannot be served")
    return Models(tasks, plain)
