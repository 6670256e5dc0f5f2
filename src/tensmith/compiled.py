"""`tensmith.compile`, and the callable that it returns."""

import os
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from tensmith import hooks, pipeline
from tensmith.describe import Interface
from tensmith.errors import TensmithError
from tensmith.frontend import capture as capturing
from tensmith.frontend.calls import Call, bind, signature_of
from tensmith.frontend.capture import TRACING, Capture
from tensmith.frontend.importer import import_graph
from tensmith.frontend.internals import is_traced
from tensmith.frontend.watch import Change
from tensmith.options import Options
from tensmith.runtime.artifact import write_artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.manifest import Step
from tensmith.runtime.threads import resolve_threads
from tensmith.targets.cpu.isa import native_isa
from tensmith.targets.cpu.toolchain import find_compiler

MANY_BUILDS = 8
KEPT_BUILDS = 32  # each holds its own packed weights


def compile(
    model: Callable[..., Any] | ExportedProgram,
    example_inputs: Sequence[Any] | Tensor | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    target: str = "native",
    threads: int | None = None,
) -> "CompiledModel":
    """Compiles a module, a function or an exported program for this CPU.

    With examples it builds now, and otherwise at the first call.
    """
    if isinstance(model, type) or not (callable(model) or isinstance(model, ExportedProgram)):
        got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TensmithError(
            f"the model must be an nn.Module, a function or an ExportedProgram, got {got}"
        )
    if target != "native":
        raise TensmithError(f"target must be 'native', got {target!r}")
    resolve_threads(threads)
    compiled = CompiledModel(
        model, Options(native_isa(), None if threads is None else int(threads))
    )
    if isinstance(example_inputs, Tensor):
        example_inputs = (example_inputs,)
    if not isinstance(example_inputs, tuple | list | None):
        raise TensmithError(
            f"example_inputs must be a tuple of arguments, got {type(example_inputs).__name__}; "
            "keyword arguments go in example_kwargs"
        )
    if not isinstance(example_kwargs, Mapping | None):
        raise TensmithError(f"example_kwargs must be a dict, got {type(example_kwargs).__name__}")
    if example_inputs is not None or example_kwargs is not None:
        compiled._build_for(bind(compiled._signature, example_inputs or (), example_kwargs or {}))
    return compiled


class _Build:
    """The code for one signature, and the weights that it was packed from."""

    def __init__(self, capture: Capture, call: Call, options: Options) -> None:
        self.capture, self.options = capture, options
        # Enough to trace again, without keeping the caller's data alive.
        shapes = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in call.tensors]
        self.call = Call(call.arguments, call.positional, shapes)
        self.pack()

    def pack(self) -> None:
        capture = self.capture
        versions = capture.watch.read_versions()
        names = [name or "output" for name in capture.results.tensor_names("")]
        names = [f"output.{name}" if name[0].isdigit() else name for name in names]
        interface = Interface(capture.arguments.tree(), capture.results.tree(), names)
        built = pipeline.build(import_graph(capture), interface, self.options)
        self.built, self.executable = built, Executable(built.artifact, self.options.threads)
        capture.watch.accept(versions)

    def run(self, tensors: Sequence[Tensor]) -> Any:
        outputs = self.executable.run([tensor.numpy(force=True) for tensor in tensors])
        return self.capture.results.build(map(torch.from_numpy, outputs))


class CompiledModel:
    """Call it as the model is called. `plan`, `source` and `save` are of the build last used."""

    def __init__(self, model: Callable[..., Any] | ExportedProgram, options: Options) -> None:
        self._model, self._options = model, options
        if isinstance(model, ExportedProgram):
            self._signature = capturing.signature_of_program(model)
        else:
            self._signature = signature_of(model)
        self._builds: dict[Hashable, _Build] = {}
        self._latest: _Build | None = None
        self._signatures_built = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = bind(self._signature, args, kwargs)
        if call.tensors and is_traced(call.tensors[0]) and callable(self._model):
            return self._model(*args, **kwargs)  # It is part of a larger model being compiled.
        return self._build_for(call).run(call.tensors)

    @property
    def plan(self) -> tuple[Step, ...]:
        """The steps of an inference, in launch order."""
        return self._current("plan").built.artifact.manifest.steps

    @property
    def source(self) -> str:
        """The generated C."""
        return self._current("source").built.source

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that `tensmith.load` runs without PyTorch, with the weights of now."""
        write_artifact(self._build_for(self._current("file").call).built.artifact, path)

    def _repack(self) -> None:
        with TRACING:
            for build in self._builds.values():
                if build.capture.watch.change() is not Change.STRUCTURE:
                    build.pack()

    def _current(self, wanted: str) -> _Build:
        if self._latest is None:
            raise TensmithError(
                f"the model has no {wanted} before it is built: "
                "call it once, or pass example inputs to tensmith.compile"
            )
        return self._latest

    def _build_for(self, call: Call) -> _Build:
        key: Hashable = call.arguments
        if not isinstance(self._model, ExportedProgram):  # whose shapes are already decided
            key = key, *[(tensor.shape, tensor.dtype) for tensor in call.tensors]
        build = self._builds.get(key)
        if build is None or build.capture.watch.change():
            with TRACING:  # Another thread may be doing the same, so look again.
                build = self._builds.get(key)
                change = build.capture.watch.change() if build else Change.STRUCTURE
                if build is None or change is Change.STRUCTURE:
                    build = self._add_build(key, call)
                elif change:
                    build.pack()
        self._latest = build
        return build

    def _add_build(self, key: Hashable, call: Call) -> _Build:
        with hooks.around_build():
            find_compiler()  # before the slow part
            pipeline.log.info("Tracing the model")
            if isinstance(self._model, ExportedProgram):
                capture = capturing.capture_program(self._model, call)
            else:
                capture = capturing.capture_model(self._model, call)
            build = _Build(capture, call, self._options)
            self._signatures_built += key not in self._builds
            self._latest = self._builds[key] = build
        if len(self._builds) > KEPT_BUILDS:
            del self._builds[next(iter(self._builds))]
        if self._signatures_built == MANY_BUILDS:
            warnings.warn(
                f"the model has been built {MANY_BUILDS} times, for different input shapes or "
                "Python arguments. To serve many shapes with one build, pass dynamic_shapes= to "
                "tensmith.compile.",
                stacklevel=4,
            )
        return build
