"""`tensmith generate`: one reply, or a chat in the terminal."""

import argparse
import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.cli.tasks import add_precision
from tensmith.cli.terminal import note, print_error, progress, say, write
from tensmith.errors import TensmithError
from tensmith.runtime.files import check_writable

if TYPE_CHECKING:
    from tensmith.tasks import Generator

# Those of `Generator.generate`, each with its type and its meaning.
_OPTIONS = {
    "max_new_tokens": (int, "by default, as many as the context has room for"),
    "temperature": (float, "0 is greedy. This and the next four default to the model's own"),
    "top_k": (int, "sample among so many tokens; 0 for all"),
    "top_p": (float, "sample among the likeliest tokens that have this probability together"),
    "min_p": (float, "leave out tokens with less than this share of the best one's probability"),
    "repetition_penalty": (float, "1 is none"),
    "num_beams": (int, "only 1, for a model that asks for more"),
    "seed": (int, "by default a new one"),
    "prompt_lookup_num_tokens": (int, "guess so many tokens from the text so far"),
}


def add_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="ORG/NAME[@REVISION], a folder, FILE.gguf or FILE.tsm")
    prompt = add("prompt", metavar="[PROMPT]", help="without one, each line of input is a turn")
    prompt.required = False  # With nargs="?", it could not follow an option.
    add_precision(command)
    add("--context", type=int, metavar="N", help="in tokens; by default the model's, up to 8192")
    add("-o", "--output", type=Path, metavar="FILE.tsm", help="save the model, and start no chat")
    add("--target", default="native", help="the CPUs that the saved file is for, as x86_64")
    add("--system", metavar="TEXT", help="a first message, for a chat")
    add("--raw", action="store_true", help="continue the text, with no chat template")
    for name, (kind, meaning) in _OPTIONS.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=meaning)
    add("--stop", dest="stop_strings", action="append", metavar="TEXT", help="end before this")
    add("--json-schema", type=Path, metavar="FILE", help="hold the reply to this schema")
    add("--regex", metavar="PATTERN", help="hold the reply to this regular expression")


def main(arguments: argparse.Namespace) -> None:
    from tensmith.tasks import Generator

    given = {x: getattr(arguments, x) for x in (*_OPTIONS, "stop_strings", "regex")}
    options = {name: value for name, value in given.items() if value is not None}
    if arguments.json_schema:
        options["json_schema"] = arguments.json_schema.read_bytes()
    if arguments.output:
        check_writable(arguments.output, ".tsm")
    with progress("Opening the model"):
        settings = {x: getattr(arguments, x) for x in ("precision", "threads", "context", "target")}
        model = Generator(arguments.model, **settings)
    is_chat = model.has_chat_template and not arguments.raw
    if arguments.system and not is_chat:
        raise TensmithError("--system is for a model with a chat template, and not for --raw")
    history = [{"role": "system", "content": arguments.system}] * bool(arguments.system)
    if arguments.output:
        model.save(arguments.output)
        note(f"Wrote {arguments.output}.")
    if arguments.prompt is not None:
        _answer(model, history if is_chat else None, arguments.prompt, options)
    elif not arguments.output:
        _chat(model, history if is_chat else None, options)


def _answer(
    model: "Generator", history: list[dict[str, str]] | None, text: str, options: dict[str, Any]
) -> None:
    question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
    pieces = model.stream(text if history is None else [*history, question], **options)
    if history is not None:
        history += question, answer
    try:
        for piece in pieces:
            answer["content"] += piece
            write(piece)
    finally:
        say()


def _chat(
    model: "Generator", history: list[dict[str, str]] | None, options: dict[str, Any]
) -> None:
    if not sys.stdin.isatty():
        lines = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "surrogateescape")
        for line in filter(None, map(str.strip, lines)):
            _answer(model, history, line, options)
        return
    note("Ctrl-C stops a reply, /clear starts again, and Ctrl-D ends the chat.")
    first = len(history or ())
    for line in filter(None, _typed_lines()):
        if line == "/clear":
            del (history or [])[first:]
            continue
        try:
            with contextlib.suppress(KeyboardInterrupt):
                _answer(model, history, line, options)
        except TensmithError as error:
            print_error(str(error))


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` editing and a history)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ").strip()
    say()
