"""What all tasks share: they open from a name or a file, save as one file, and pickle."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from tensmith.errors import TensmithError
from tensmith.runtime.memory import aligned_copy
from tensmith.runtime.threads import resolve_threads
from tensmith.runtime.tsm import artifact_bytes, parse_artifact, write_artifact
from tensmith.tasks.building import Order, artifact_for
from tensmith.tasks.descriptions import Description, read_description

About = TypeVar("About", bound=Description)
Engine = TypeVar("Engine")  # what runs the native code


class Task(Generic[About, Engine]):
    _KIND: ClassVar[type[Description]]

    def __init__(
        self, source: Any, precision: str | None, threads: int | None, target: str, **others: Any
    ) -> None:
        """`others` are the options of this task's builds."""
        resolve_threads(threads)
        given = {name: x for name, x in others.items() if x is not None}
        self._artifact = artifact_for(source, Order(self._KIND.TASK, precision, target, given))
        name = repr(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else "the file"
        about: Any = read_description(self._artifact.attachments, name)
        if not isinstance(about, self._KIND):
            opener = f"tensmith.tasks.{about.TASK.title()}" if about else "tensmith.load"
            raise TensmithError(f"{name} holds no {self._KIND.TASK.title()}: open it with {opener}")
        if precision not in (None, about.precision):
            raise TensmithError(f"the file was compiled in {about.precision}, not in {precision}")
        self._description: About = about  # type: ignore[assignment]
        self._opened_with: dict[str, Any] = {"threads": threads}
        self.precision = about.precision

    def _load(self, threads: int | None) -> Engine:
        raise NotImplementedError

    @cached_property
    def _engine(self) -> Engine:
        return self._load(self._opened_with["threads"])

    def _load_if_native(self, target: str) -> None:
        """A build for other CPUs can be saved, even if it cannot run on this one."""
        if target == "native":
            self._engine = self._load(self._opened_with["threads"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """One file, with the tokenizer, the settings and the labels."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path).lower().endswith(".tsm"):
            raise TensmithError(f"expected a path that ends in .tsm, got {path!r}")
        if (file := self._artifact.file) is None:
            write_artifact(self._artifact, path)
        else:  # which may be overwritten meanwhile
            file.reading(lambda artifact: write_artifact(artifact, path), self._artifact)

    def __reduce__(self) -> tuple[Any, ...]:
        artifact, file = self._artifact, self._artifact.file
        data = artifact_bytes(artifact) if file is None else file.reading(artifact_bytes, artifact)
        return unpickle, (type(self), data, self._opened_with)

    def __repr__(self) -> str:
        return f"<tensmith {type(self).__name__}, {self.precision}>"


def unpickle(kind: Any, file: bytes, options: Mapping[str, Any]) -> Any:
    """Stored pickles call this, so its module, its name and its arguments must not change."""
    return kind(parse_artifact(aligned_copy(file), "the pickled task"), **options)
