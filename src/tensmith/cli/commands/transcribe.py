"""`tensmith transcribe`: text or subtitles from recordings."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from tensmith.cli.tasks import SOURCES, add_building, open_task
from tensmith.cli.terminal import note, progress_bar, write
from tensmith.errors import TensmithError
from tensmith.runtime.files import check_writable, replacing
from tensmith.tasks.speech.transcript import FORMATS

if TYPE_CHECKING:
    from tensmith.tasks import Transcriber, Transcript


def add_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help=SOURCES)
    files = add(
        "files", nargs="+", default=[], type=Path, metavar="SOUND", help="WAV, FLAC, MP3 or Ogg"
    )
    files.required = False  # With nargs="*", they could not follow an option.
    add(
        "-o",
        "--output",
        type=Path,
        help="a file whose suffix is a format, or a folder; by default stdout",
    )
    add(
        "--format",
        type=lambda x: "txt" if x == "text" else x,
        choices=FORMATS,
        help="by default txt",
    )
    add("--language", metavar="CODE", help="such as en or German; by default it is detected")
    add("--translate", action="store_true", help="into English")
    add("--prompt", metavar="TEXT", help="names and spellings to expect")
    add_building(command)


def main(arguments: argparse.Namespace) -> None:
    from tensmith.tasks import Transcriber

    if not arguments.files and (arguments.output or not arguments.save):
        raise TensmithError("name a recording")
    for path in arguments.files:
        if not path.is_file():
            raise TensmithError(f"there is no file {str(path)!r}")
    kind, outputs = _outputs(arguments)
    model = open_task(Transcriber, arguments)
    for path, output in zip(arguments.files, outputs, strict=True):
        transcript = _transcribe(model, path, arguments)
        if not transcript.segments:
            note(f"{path} has no speech.")
        if output is None:
            write(transcript.format(kind))
            continue
        with replacing(output) as file:
            file.write(transcript.format(kind).encode())
        note(f"Wrote {output}.")


def _outputs(arguments: argparse.Namespace) -> tuple[str, list[Path | None]]:
    """The format, and where each recording's transcript goes."""
    output, files, kind = arguments.output, arguments.files, arguments.format
    if output and output.is_dir():
        paths = [output / f"{x.stem}.{kind or 'txt'}" for x in files]
        if len(set(paths)) < len(paths):
            raise TensmithError("two recordings have one name, and would get the same transcript")
    elif len(files) > 1 and (output or kind not in (None, "txt", "json")):
        raise TensmithError("for several recordings, give -o a folder that exists")
    elif output:
        paths = [output]
    else:
        return kind or "txt", [None] * len(files)
    for path in paths:
        check_writable(path, *(f".{x}" for x in ([kind] if kind else FORMATS)))
    return paths[0].suffix[1:].lower(), [*paths]


def _transcribe(model: "Transcriber", path: Path, arguments: argparse.Namespace) -> "Transcript":
    task = "translate" if arguments.translate else "transcribe"
    stages = model.progress(path, language=arguments.language, task=task, prompt=arguments.prompt)
    import soundfile

    with (
        path.open("rb") as file,
        progress_bar(path.name, int(soundfile.info(file).duration)) as show,
    ):
        for transcript in stages:
            show(transcript.duration)
    return transcript
