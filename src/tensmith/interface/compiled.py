"""`tensmith.compile`, and the callable that it returns."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from tensmith import hooks, pipeline
from tensmith.core.origin import Problem, tabulate
from tensmith.core.symbolic import evaluate
from tensmith.errors import TensmithError
from tensmith.frontend import dynamic
from tensmith.frontend.calls import Call, bind, signature_of
from tensmith.frontend.capture import signature_of_program
from tensmith.frontend.internals import is_traced
from tensmith.frontend.tracing import TRACING
from tensmith.frontend.watch import Change
from tensmith.interface.accuracy import Report
from tensmith.interface.build import Build
from tensmith.interface.effects import overwrite
from tensmith.interface.exporting import export
from tensmith.interface.gpu import options_on
from tensmith.interface.precision import Calibrator, recipe_from
from tensmith.interface.remarks import warn_caller
from tensmith.interface.shortcuts import Shortcuts, outline
from tensmith.options import Options
from tensmith.runtime.artifact import write_artifact
from tensmith.runtime.manifest import Step
from tensmith.runtime.observing import unobserved
from tensmith.runtime.threads import resolve_threads
from tensmith.targets.c.footprint import Footprint
from tensmith.targets.choice import (
    GPU,
    GPU_HAS_NO_FILE,
    check_for_gpu,
    check_for_npu,
    choose_target,
)
from tensmith.targets.cpu.compilers import compiler_for, find_compiler
from tensmith.targets.npu.report import Report as NpuReport
from tensmith.targets.npu.vendor import Settings

MANY_BUILDS = 8
KEPT_BUILDS = 32  # each holds its own packed weights

Model = Callable[..., Any] | ExportedProgram


def compile(
    model: Model,
    example_inputs: Sequence[Any] | Tensor | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    target: str = "native",
    threads: int | None = None,
    precision: str | None = None,
    calibration: Iterable[Any] | None = None,
    keep_float: Sequence[str] | None = None,
    max_error: float | None = None,
    io: str | None = None,
    delegate: bool = False,
    require_full_delegation: bool = False,
    dynamic_shapes: Any = None,
    passes: Sequence[Callable[[fx.Graph], fx.Graph | None]] | None = None,
    fallback: bool = False,
    tune: bool = False,
    dump: str | os.PathLike[str] | None = None,
) -> "CompiledModel":
    """Compiles a module, a function or an exported program, by default for where its tensors are.

    With examples it builds now, and otherwise at the first call.
    """
    if isinstance(model, type) or not (callable(model) or isinstance(model, ExportedProgram)):
        got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TensmithError(
            f"the model must be an nn.Module, a function or an ExportedProgram, got {got}"
        )
    if isinstance(model, ExportedProgram) and dynamic_shapes is not None:
        raise TensmithError(
            "an exported program has its shapes: pass dynamic_shapes to torch.export"
        )
    if not isinstance(dump, str | os.PathLike | None):
        raise TensmithError(f"dump must be the path of a folder, got {type(dump).__name__}")
    threads = None if threads is None else resolve_threads(threads)
    folder = None if dump is None else Path(dump)
    recipe = recipe_from(precision, keep_float, max_error, io)
    cpu, npu = choose_target(target, bool(delegate))
    if npu:
        check_for_npu(recipe.precision, calibration is not None, bool(fallback))
    elif require_full_delegation:
        raise TensmithError("require_full_delegation needs delegate=True")
    if tune and (target != "native" or npu):
        raise TensmithError(f"tune=True times code on this CPU, and so is not for {target}")
    if target == GPU:
        check_for_gpu(recipe.precision, recipe.int8_ends)
    options = Options(
        cpu,
        threads,
        bool(fallback),
        folder,
        _checked_passes(passes),
        recipe,
        npu,
        bool(require_full_delegation),
        target == GPU,
        bool(tune),
    )
    compiled = CompiledModel(
        model, options, dynamic_shapes, Calibrator(recipe, calibration, max_error)
    )
    if example_inputs is not None or example_kwargs is not None:
        compiled._build_for(bind(compiled._signature, *examples(example_inputs, example_kwargs)))
    return compiled


def _checked_passes(passes: object) -> tuple[Callable[[Any], Any], ...]:
    if not isinstance(passes, list | tuple | None):
        raise TensmithError(f"passes must be a list of functions, got {type(passes).__name__}")
    for number, function in enumerate(passes or (), 1):
        if not callable(function):
            raise TensmithError(f"pass {number} must be a function, got {type(function).__name__}")
    return tuple(passes or ())


def examples(args: object, kwargs: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if not isinstance(args, Tensor | tuple | list | None):
        raise TensmithError(
            f"example_inputs must be a tuple of arguments, got {type(args).__name__}; "
            "keyword arguments go in example_kwargs"
        )
    if not isinstance(kwargs, Mapping | None):
        raise TensmithError(f"example_kwargs must be a dict, got {type(kwargs).__name__}")
    return (args,) if isinstance(args, Tensor) else args or (), kwargs or {}


class CompiledModel:
    """Call it as the model is called. `plan`, `source` and `save` are of the build last used."""

    def __init__(
        self, model: Model, options: Options, dynamic_shapes: Any, calibrator: Calibrator
    ) -> None:
        self._calibrator = calibrator
        self._model, self._options, self._dynamic_shapes = model, options, dynamic_shapes
        is_exported = isinstance(model, ExportedProgram)
        self._signature = signature_of_program(model) if is_exported else signature_of(model)  # type: ignore[arg-type]
        self._builds: dict[Hashable, Build] = {}
        self._axes: dict[Hashable, dynamic.Axes] = {}
        self._shortcuts = Shortcuts()
        self._latest: Build | None = None
        self._signatures_built = 0
        self._warned: set[str] = set()
        self._first_state: dict[int, tuple[Tensor, Tensor]] = {}
        self._turn = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key, addresses = outline(args, kwargs)
        if (shortcut := self._shortcuts.get(key)) and not shortcut.build.capture.watch.change():
            self._latest = shortcut.build
            return shortcut.run(addresses)
        call = bind(self._signature, args, kwargs)
        if call.tensors and is_traced(call.tensors[0]) and callable(self._model):
            return self._model(*args, **kwargs)  # It is part of a larger model being compiled.
        build = self._serving(call)
        result = self._run(build, call)  # first, for it may refuse the arguments
        if build is self._latest:
            self._shortcuts.add(key, build, (*args, *kwargs.values()), call.tensors)
        return result

    @property
    def plan(self) -> tuple[Step, ...]:
        """The steps of an inference, in launch order."""
        return self._current("plan").plan

    @property
    def source(self) -> str:
        """The generated C, or for a GPU the generated Python."""
        return self._current("source").source

    @property
    def left_on_cpu(self) -> tuple[Problem, ...]:
        """The operations that the NPU does not take, each with the rule that it breaks."""
        if not self._options.npu:
            raise TensmithError("left_on_cpu is for a model with delegate=True")
        delegated = self._current("partition").whole().delegated
        assert delegated is not None
        return delegated.partition.left_on_cpu

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that `tensmith.load` runs, or an NPU's, with the weights of now."""
        if self._options.npu:
            self.export(path)
            return
        if (target := self._options.target).part:
            raise TensmithError(f"{target.name} cannot load a .tsm file: use export('model.c')")
        build = self._build_to_write()
        with self._turn, unobserved():
            artifact = build.artifact()
        write_artifact(artifact, path)
        if Path(os.fsdecode(path)).suffix in (".c", ".so"):
            self._warn("save() writes a .tsm file under any name. For C programs, use export().")

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        ram: int | None = None,
        flash: int | None = None,
        test_vector: Sequence[Tensor] | None = None,
        deferred: bool = False,
        vela_config: str | os.PathLike[str] | None = None,
        system_config: str | None = None,
        memory_mode: str | None = None,
    ) -> Footprint | NpuReport | None:
        """Writes a `.c`, `.so`, `.pte` or `.tflite` file. It tells what a small part needs."""
        settings = Settings(vela_config, system_config, memory_mode)
        build = self._build_to_write()
        with TRACING, self._turn, unobserved():
            return export(build, path, ram, flash, test_vector, bool(deferred), settings)

    def report(self, data: Iterable[Any] | None = None) -> Report:
        """The error that the lower precision makes, on `data` or on what calibration held out."""
        with TRACING, self._turn, unobserved():
            return self._build_for(self._current("report").call).report(data)

    def reset_state(self) -> None:
        """Gives the buffers that the model updates the values that they had when it was built."""
        with self._turn:
            for tensor, value in list(self._first_state.values()):
                overwrite([tensor], [value])

    def _run(self, build: Build, call: Call) -> Any:
        if not build.capture.boundary.state:
            return build.run(call.tensors)
        with self._turn:
            return build.run(call.tensors)

    def _repack(self) -> None:
        with TRACING, unobserved():
            for build in self._builds.values():
                if build.capture.watch.change() is not Change.STRUCTURE:
                    build.pack()

    def _current(self, wanted: str) -> Build:
        if self._latest is None:
            raise TensmithError(
                f"the model has no {wanted} before it is built: "
                "call it once, or pass example inputs to tensmith.compile"
            )
        return self._latest

    def _build_to_write(self) -> Build:
        if self._options.gpu or self._current("file").options.gpu:
            raise TensmithError(GPU_HAS_NO_FILE)
        return self._build_for(self._current("file").call)

    def _serving(self, call: Call) -> Build:
        """Sizes that a dynamic build was not traced for get a static build of their own."""
        build = self._build_for(call)
        if self._dynamic_shapes is not None:
            shapes = tuple([tensor.shape for tensor in call.tensors])
            if build.sizes_for(shapes) is None:
                dynamic.check_extents(self._axes_of(call), shapes)
                build = self._find(("variant", *self._key(call, {})), call, {})
        build.check_memory(call.tensors)
        return build

    def _build_for(self, call: Call) -> Build:
        axes = self._axes_of(call)
        build = self._latest = self._find(self._key(call, axes), call, axes)
        return build

    def _axes_of(self, call: Call) -> dynamic.Axes:
        if self._dynamic_shapes is None:
            return {}
        key = call.arguments, *[tensor.ndim for tensor in call.tensors]
        if key not in self._axes:
            self._axes[key] = dynamic.read_axes(self._dynamic_shapes, call, self._signature)
        # Export takes an optional axis of 0 or 1 for a static one.
        return {
            (number, position): axis
            for (number, position), axis in self._axes[key].items()
            if not axis.is_optional or call.tensors[number].shape[position] > 1
        }

    def _key(self, call: Call, axes: dynamic.Axes) -> tuple[Hashable, ...]:
        if isinstance(self._model, ExportedProgram):  # whose shapes are already decided
            return call.arguments, call.device
        shapes: list[Any] = [tensor.shape for tensor in call.tensors]
        for number, axis in axes:
            shapes[number] = (*shapes[number][:axis], None, *shapes[number][axis + 1 :])
        return call.arguments, call.device, *shapes, *[tensor.dtype for tensor in call.tensors]

    def _find(self, key: Hashable, call: Call, axes: dynamic.Axes) -> Build:
        build = self._builds.get(key)
        if build is None or build.capture.watch.change():
            with TRACING, unobserved():  # Another thread may be doing the same, so look again.
                build = self._builds.get(key)
                change = build.capture.watch.change() if build else Change.STRUCTURE
                if build and change and build.calibration is self._calibrator.calibration:
                    self._calibrator.weights_changed()
                if build is None or change is Change.STRUCTURE:
                    build = self._add_build(key, call, axes)
                elif change:
                    build.pack()
        return build

    def _add_build(self, key: Hashable, call: Call, axes: dynamic.Axes) -> Build:
        dynamic.check_extents(axes, [tensor.shape for tensor in call.tensors])
        with hooks.around_build(), self._turn:
            options = options_on(call.device, self._options)
            if not options.gpu:
                find_compiler()  # before the slow part, like the next
                compiler_for(options.target)
            pipeline.log.info("Tracing the model")
            build = Build(self._model, call, axes, options, self._calibrator)
            self._signatures_built += key not in self._builds
            self._builds[key] = build
            self._shortcuts.clear()  # They would keep the builds that this one puts out.
            self._latest = self._latest or build
            for tensor in build.capture.boundary.state:
                self._first_state.setdefault(id(tensor), (tensor, tensor.detach().clone()))
        if len(self._builds) > KEPT_BUILDS:
            del self._builds[next(iter(self._builds))]
        self._remark_on(build, axes)
        return build

    def _remark_on(self, build: Build, axes: dynamic.Axes) -> None:
        if self._signatures_built == MANY_BUILDS:
            self._warn(
                f"the model has been built {MANY_BUILDS} times, for different input shapes or "
                "Python arguments. To serve many shapes with one build, pass dynamic_shapes= to "
                "tensmith.compile."
            )
        if build.left_to_pytorch:
            count, lines = tabulate(build.left_to_pytorch)
            self._warn("\n".join([f"{count} cannot be compiled, and will run in PyTorch", *lines]))
        sizes = build.capture.sizes
        if not any(axis.is_optional for axis in axes.values()) and axes:
            ends = sizes.lowest()
            ends.append({d: min(d.high, 1 << 20) for d in sizes.dimensions})
            broken = [
                c.message for c in build.conditions if any(evaluate(c.slack, x) < 0 for x in ends)
            ]
            if broken:
                self._warn(
                    f"one build does not serve the whole range of sizes: {'; '.join(broken[:3])}. "
                    "Other sizes get a build each, and a saved file refuses them."
                )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn_caller(message)
