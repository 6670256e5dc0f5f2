"""What every compiled PyTorch model offers, whether it has one entry point or several."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from tensmith import pipeline
from tensmith.core.dtypes import Array
from tensmith.core.origin import Problem
from tensmith.core.trees import entry_of
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calling.builds import Shared
from tensmith.frontends.torch.calling.effects import overwrite
from tensmith.frontends.torch.calls import is_ordinary
from tensmith.frontends.torch.dtypes import to_array
from tensmith.frontends.torch.tracing import tracing_lock
from tensmith.frontends.writing import Writable
from tensmith.quant.accuracy import Report
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.manifest import Assumption, Step
from tensmith.runtime.observing import unobserved
from tensmith.targets.npu.pipeline import NpuCompiled, NpuTarget
from tensmith.targets.target import Compiled, Export, Target


class Method(Protocol):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def _current(self, wanted: str) -> Build: ...
    def _refreshed(self, for_file: bool) -> list[Build]: ...
    def _assumptions(self, build: Build) -> Iterator[Assumption]: ...


class CompiledModel(Writable):
    """`plan` and `source` are of the build last used, and a file has each entry's last."""

    _shared: Shared

    @property
    def entries(self) -> Mapping[str, Method]:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def plan(self) -> tuple[Step, ...]:
        """The steps of an inference, in launch order."""
        return sum((x._current("plan").plan for x in self.entries.values()), ())

    @property
    def source(self) -> str:
        """The generated C, or for a GPU the generated Python."""
        return "\n".join(x._current("source").source for x in self.entries.values())

    @property
    def left_on_cpu(self) -> tuple[Problem, ...]:
        """The operations that the NPU does not take, each with the rule that it breaks."""
        if not isinstance(self._target, NpuTarget):
            raise TensmithError("left_on_cpu is for a model with delegate=True")
        with self._whole() as compiled:
            assert isinstance(compiled, NpuCompiled)
            return compiled.delegated.partition.left_on_cpu

    def save(self, path: str | os.PathLike[str]) -> None:
        super().save(path)
        if Path(os.fsdecode(path)).suffix in (".c", ".so") and not isinstance(
            self._target, NpuTarget
        ):
            self._shared.warn(
                "save() writes a .tsm file under any name. For C programs, use export()."
            )

    def report(self, data: Iterable[Any] | None = None) -> Report:
        """The error that the lower precision makes, on `data` or on what calibration held out."""
        if self._shared.options.calibrator.asked.precision == "fp32":
            raise TensmithError("a report needs a model in a lower precision")
        with self._whole() as compiled, self._shared.as_built():
            return pipeline.report(compiled, self._shared.options, data)

    def reset_state(self) -> None:
        """Gives the buffers that the model updates the values that they had when it was built."""
        with self._shared.lock:
            pairs = list(self._shared.first_state.values())
            overwrite([tensor for tensor, _ in pairs], [value for _, value in pairs])

    @property
    def _target(self) -> Target:
        return self._shared.options.target

    def _as_arrays(self, test_vector: Sequence[Any]) -> Sequence[Array]:
        if not isinstance(test_vector, tuple | list) or not all(
            isinstance(x, Tensor) and is_ordinary(x) for x in test_vector
        ):
            raise TensmithError("test_vector must be a tuple of the model's input tensors")
        return list(map(to_array, test_vector))

    def _export(self, request: Export) -> object:
        with self._whole(for_file=True) as compiled:
            return compiled.export(request)

    def _artifact(self) -> Artifact:
        with self._builds_of_now(for_file=True) as builds:
            artifact, entries = _joined(builds).artifact(), self.entries
            assumed = {
                name: tuple(entries[entry_of(name)]._assumptions(x)) for name, x in builds.items()
            }
            # No call may change the state while it is being written.
            state = {name: array.copy() for name, array in artifact.state.items()}
        artifact = replace(artifact, state=state)
        return artifact.with_signatures(lambda name, x: replace(x, assumptions=assumed[name]))

    @contextmanager
    def _whole(self, for_file: bool = False) -> Iterator[Compiled]:
        with self._builds_of_now(for_file) as builds:
            yield _joined(builds)

    @contextmanager
    def _builds_of_now(self, for_file: bool) -> Iterator[dict[str, Build]]:
        """The model as it is now. Meanwhile no call changes its state."""
        with tracing_lock(), self._shared.lock, unobserved():
            generation = None
            while generation != self._shared.generation:
                generation = self._shared.generation
                builds = [x for entry in self.entries.values() for x in entry._refreshed(for_file)]
            yield {build.entry.name: build for build in builds}


def _joined(builds: Mapping[str, Build]) -> Compiled:
    state = {
        k: x for build in builds.values() for k, x in build.capture.boundary.named_state.items()
    }
    return functools.reduce(lambda a, b: a.joined(b), (x.whole(state) for x in builds.values()))
