"""How a compiled model goes into files, whichever front end it came through."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from tensmith.core.dtypes import Array
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.tsm import write_artifact
from tensmith.targets.npu.pipeline import NpuTarget
from tensmith.targets.npu.vendor import Settings
from tensmith.targets.target import Export, Target


class Writable:
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that `tensmith.load` runs, or an NPU's, with the weights of now."""
        if isinstance(self._target, NpuTarget):
            self.export(path)
        else:
            write_artifact(self._artifact(), path)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        ram: int | None = None,
        flash: int | None = None,
        test_vector: Sequence[Any] | None = None,
        deferred: bool = False,
        vela_config: str | os.PathLike[str] | None = None,
        system_config: str | None = None,
        memory_mode: str | None = None,
        fetch_constants_to_sram: bool = False,
    ) -> Any:
        """Writes a `.c`, `.so`, `.pte` or `.tflite` file. It tells what a small part needs."""
        arrays = None if test_vector is None else self._as_arrays(test_vector)
        settings = Settings(vela_config, system_config, memory_mode, bool(fetch_constants_to_sram))
        return self._export(Export(path, ram, flash, arrays, bool(deferred), settings))

    def _as_arrays(self, test_vector: Sequence[Any]) -> Sequence[Array]:
        return test_vector

    @property
    @abstractmethod
    def _target(self) -> Target: ...

    @abstractmethod
    def _artifact(self) -> Artifact: ...

    @abstractmethod
    def _export(self, request: Export) -> object: ...
