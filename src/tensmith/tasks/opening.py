"""Opens a source as whichever task it is for."""

from typing import Any

from tensmith.models.files import is_artifact
from tensmith.runtime.tsm import read_artifact
from tensmith.tasks import Classifier, Embedder, Generator, Reranker, Transcriber
from tensmith.tasks.building import task_of
from tensmith.tasks.descriptions import read_description

TASKS: dict[str, Any] = {
    x.__name__.lower(): x for x in (Classifier, Embedder, Generator, Reranker, Transcriber)
}


def task_for(source: str) -> Any:
    """Its class. None for a saved model of plain tensors."""
    return task_of_file(source) if is_artifact(source) else TASKS[task_of(source)]


def task_of_file(path: str) -> Any:
    about = read_description(read_artifact(path).attachments, repr(path))
    return about and TASKS[about.TASK]
