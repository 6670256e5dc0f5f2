"""`InferenceSession`. One that starts from the cache imports neither `onnx` nor the compiler."""

import contextlib
import hashlib
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith.compat.onnxruntime.description import Description, ModelMetadata, NodeArg
from tensmith.compat.onnxruntime.errors import Fail, InvalidArgument, NoSuchFile
from tensmith.compat.onnxruntime.options import RunOptions, SessionOptions
from tensmith.core.extras import require
from tensmith.core.forking import delaying_forks, fork_safe
from tensmith.errors import TensmithError
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.keys import Keys
from tensmith.runtime.state import State, runner
from tensmith.targets.cpu.build_cache import CachedBuild, stamp

if TYPE_CHECKING:
    from tensmith.frontends.onnx.model import CompiledOnnx

PROVIDER = "CPUExecutionProvider"
_ATTACHMENT = "onnx.json"
_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


class InferenceSession:
    """Any number of threads may share one."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TensmithError(f"expected a path or bytes, got {type(path_or_bytes).__name__}")
        self._options = options = sess_options or SessionOptions()
        if options.optimized_model_filepath or options.enable_profiling:
            warnings.warn(
                "Tensmith writes no optimised model, and profiles with tensmith.profiler.",
                stacklevel=2,
            )
        self.set_providers(providers)
        self._threads, self._sizes = options.intra_op_num_threads or None, dict(options.sizes)
        self._source = (
            path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        )
        self._lock, self._identity = fork_safe(threading.Lock()), self._identify()
        self._model: CompiledOnnx | None = None
        self._cached: tuple[Any, list[str]] | None = None  # the first build, and its inputs
        place = CachedBuild([self._identity, repr((self._threads, self._sizes))])
        if (artifact := place.get()) and self._adopt(artifact):
            return
        try:
            model = self._compiled()
            model.prepare()
        except TensmithError as error:
            raise Fail(*error.args) from None
        files = {str(path): text for path, text in model.file.stamps.items()}
        self._description = Description.of(model.file.proto, self._sizes, files)
        if model.is_built and self._identify() == self._identity:
            about = {_ATTACHMENT: self._description.encoded()}
            if self._adopt(place.put(replace(model.compiled.artifact(), attachments=about))):
                model.forget_builds()  # The file's weights take their place.

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[np.ndarray]:
        if run_options and run_options.terminate:
            raise TensmithError("the run was stopped by RunOptions.terminate")
        names = [x.name for x in self._description.outputs]
        if unknown := [name for name in output_names or () if name not in names]:
            raise InvalidArgument(
                f"the model has no output {unknown[0]!r}. Its outputs are {names}"
            )
        try:
            results = self._run({name: self._as_array(name, x) for name, x in input_feed.items()})
        except TensmithError as error:
            raise InvalidArgument(*error.args) from None
        return [results[names.index(name)] for name in output_names] if output_names else results

    def get_inputs(self) -> list[NodeArg]:
        return list(self._description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._description.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Any = None
    ) -> None:
        """As in ONNX Runtime, one that is not available gets a warning."""
        names = (x if isinstance(x, str) else x[0] for x in providers or ())
        if others := [name for name in names if name != PROVIDER]:
            warnings.warn(
                f"{others[0]} is not available, so the model runs on the CPU.", stacklevel=3
            )

    def _as_array(self, name: str, value: Any) -> Any:
        """A list takes the type of its input."""
        if isinstance(value, list):
            for x in (*self._description.inputs, *self._description.defaults):
                if x.name == name:
                    return np.array(value, _DTYPES.get(x.type, x.type[len("tensor(") : -1]))
        return value

    def _run(self, feed: Mapping[str, Any]) -> list[np.ndarray]:
        if self._cached and feed.keys() == set(self._cached[1]):
            # The whole model then finds the fault again, or a build for this call.
            with contextlib.suppress(TensmithError):
                return list(self._cached[0]([feed[name] for name in self._cached[1]]))
        return (self._model or self._compiled()).run(feed)

    def _adopt(self, artifact: Artifact) -> bool:
        self._description = Description.decoded(artifact.attachments[_ATTACHMENT])
        if not self._has_same_data():
            return False
        executable = Executable(artifact, self._threads)
        self._cached = (
            runner(executable, State(artifact), Keys(None)),
            [x.name for x in executable.signature.inputs],
        )
        return True

    def _has_same_data(self) -> bool:
        files = ((Path(name), old) for name, old in self._description.data_files.items())
        return all(path.is_file() and stamp(path) == old for path, old in files)

    def _identify(self) -> str:
        if isinstance(self._source, bytes):
            return hashlib.sha256(self._source).hexdigest()
        if not self._source.is_file():
            raise NoSuchFile(f"there is no file {str(self._source)!r}")
        return stamp(self._source)

    def _compiled(self) -> "CompiledOnnx":
        require("onnx", "onnx", "compiling an ONNX model")
        with delaying_forks():
            from tensmith.frontends.onnx.model import CompiledOnnx
            from tensmith.frontends.onnx.reading import read
            from tensmith.options import read_options

        with self._lock:
            if self._model is None:
                if self._cached and (
                    self._identify() != self._identity or not self._has_same_data()
                ):
                    raise TensmithError(
                        "the model's file has changed, and this call needs it: make a new session"
                    )
                self._model = CompiledOnnx(
                    read(self._source), read_options(threads=self._threads), sizes=self._sizes
                )
            return self._model
