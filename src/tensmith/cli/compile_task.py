"""How `tensmith compile` gives a file its task, so that it takes texts, images or sounds."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.cli.precision import is_exact, sets_more_than_precision
from tensmith.cli.terminal import progress, say, warnings_as_notes
from tensmith.errors import TensmithError
from tensmith.models.blame import blaming
from tensmith.models.sources import ModelSource
from tensmith.runtime.artifact import Artifact

if TYPE_CHECKING:
    from tensmith.models.repository import Repository
    from tensmith.models.subject import Subject


def as_task(source: ModelSource, arguments: argparse.Namespace) -> Any:
    """For a model that has little use as a function of tensors: of speech, or an ONNX export."""
    others = arguments.shapes or arguments.kept or arguments.verify or arguments.dump
    wants_tensors = others or arguments.prompt is not None or sets_more_than_precision(arguments)
    if source.kind != "transformers" or wants_tensors:
        return None
    from tensmith.models.kinds import kind_of
    from tensmith.tasks.opening import TASKS

    name = kind_of(_repository(source))
    if name is None or not (name == "transcriber" or (name != "generator" and only_onnx(source))):
        return None
    with progress("Loading the model"), warnings_as_notes():
        task = TASKS[name](arguments.model, precision=arguments.precision, target=arguments.target)
    say(f"Compiled for tensmith.tasks.{name.title()}.")
    return task


def only_onnx(source: ModelSource) -> Path | None:
    """A repository's ONNX file, if it has no weights for PyTorch."""
    repository = _repository(source)
    return None if repository.has_weights() else repository.onnx_file()


def with_task(
    artifact: Artifact, subject: "Subject | None", arguments: argparse.Namespace
) -> Artifact:
    """With its optional inputs, and with what a task needs if the model is for one."""
    if subject is None:
        return artifact
    artifact = artifact.with_signatures(lambda _, x: x.with_defaults(subject.defaults))
    if subject.files is None or arguments.shapes:
        return artifact
    from tensmith.tasks.compiling.encoders import describe_plain

    try:
        about = describe_plain(
            subject.files, "fp32" if is_exact(arguments) else arguments.precision or "int8"
        )
    except TensmithError as error:
        say(f"The file takes only tensors: {str(error).splitlines()[0]}")
        return artifact
    return replace(artifact, attachments=about.attachments()) if about else artifact


def _repository(source: ModelSource) -> "Repository":
    from tensmith.models.repository import Repository

    with blaming(f"cannot load {source.location}"):
        return Repository(source.location, source.revision)
