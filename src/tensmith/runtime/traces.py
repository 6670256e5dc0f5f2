"""Chooses among the traces of an entry point, each of which serves a part of its sizes."""

from collections.abc import Sequence
from typing import Any

from tensmith.core.trees import entry_of
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import MAX_CACHED_SHAPES, Executable
from tensmith.runtime.signature import Shape, as_input, bind_sizes


class Traces:
    def __init__(self, artifact: Artifact, threads: int | None, entry: str) -> None:
        names = [entry, *(name for name in artifact.entries if entry_of(name) == entry != name)]
        self.executables = [Executable(artifact, threads, name) for name in names]
        self.first = self.executables[0]  # It has the ranges that the user declared.
        self._chosen: dict[tuple[Shape, ...], int] = {}

    def choose(self, inputs: Sequence[Any]) -> int:
        """Where none serves the inputs, it is the first, which will say why."""
        if len(self.executables) == 1 or len(inputs) != len(specs := self.first.signature.inputs):
            return 0
        shapes = tuple(as_input(*pair).shape for pair in zip(inputs, specs, strict=True))
        if (number := self._chosen.get(shapes)) is None:
            if len(self._chosen) >= MAX_CACHED_SHAPES:
                self._chosen.clear()
            bind_sizes(self.first.signature, shapes)
            serving = (n for n, x in enumerate(self.executables) if x.serves(shapes))
            number = self._chosen[shapes] = next(serving, 0)
        return number
