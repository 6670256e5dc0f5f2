"""`tensmith.compile`, and the callable that it returns."""

import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from tensmith.core.forking import fork_safe
from tensmith.core.origin import Problem
from tensmith.errors import TensmithError
from tensmith.frontends.torch import dynamic
from tensmith.frontends.torch.calling import gradients, layouts, overrides
from tensmith.frontends.torch.calling.accuracy import Report
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calling.builds import Builds, Model
from tensmith.frontends.torch.calling.call_cache import Shortcuts, outline
from tensmith.frontends.torch.calling.effects import overwrite
from tensmith.frontends.torch.calling.exporting import export
from tensmith.frontends.torch.calling.precision import Calibrator, recipe_from
from tensmith.frontends.torch.calls import Call, bind, signature_of
from tensmith.frontends.torch.capture import capture_model, signature_of_program
from tensmith.frontends.torch.internals import is_traced
from tensmith.frontends.torch.tracing import TRACING
from tensmith.options import Options
from tensmith.runtime.artifact import Artifact, write_artifact
from tensmith.runtime.manifest import Assumption, Step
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
from tensmith.targets.npu.report import NpuReport
from tensmith.targets.npu.vendor import Settings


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
    range_check: bool = True,
    delegate: bool = False,
    require_full_delegation: bool = False,
    dynamic_shapes: Any = None,
    passes: Sequence[Callable[[fx.Graph], fx.Graph | None]] | None = None,
    fallback: bool = False,
    freeze: bool = False,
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
        range_check=bool(range_check),
    )
    calibrator = Calibrator(recipe, calibration, max_error)
    compiled = CompiledModel(model, options, dynamic_shapes, calibrator, bool(freeze))
    if example_inputs is not None or example_kwargs is not None:
        call = bind(compiled._signature, *examples(example_inputs, example_kwargs))
        overrides.check_dispatch(call)
        overrides.check_arguments(call, compiled._build_for(call).capture.watch.reach.uses)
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
        self,
        model: Model,
        options: Options,
        dynamic_shapes: Any,
        calibrator: Calibrator,
        freeze: bool,
    ) -> None:
        self.__wrapped__, self._options, self._dynamic_shapes = model, options, dynamic_shapes
        is_exported = isinstance(model, ExportedProgram)
        self._signature = signature_of_program(model) if is_exported else signature_of(model)  # type: ignore[arg-type]
        self._turn = fork_safe(threading.RLock())
        self._builds = Builds(model, options, calibrator, freeze, self._turn, self._adopt)
        self._axes: dict[Hashable, dynamic.Axes] = {}
        self._shortcuts = Shortcuts()
        self._latest: Build | None = None  # for separate, contiguous tensors
        self._latest_layout: Call | None = None  # if the last call's were not
        self._first_state: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key, addresses = outline(args, kwargs)
        if (shortcut := self._shortcuts.get(key)) and not shortcut.build.capture.watch.change():
            self._latest, self._latest_layout = shortcut.build, None
            return shortcut.run(addresses)
        call = bind(self._signature, args, kwargs)
        if call.tensors and is_traced(call.tensors[0]) and callable(self.__wrapped__):
            if self._builds.is_frozen:
                raise TensmithError("to freeze a part of a compiled model, freeze the whole")
            return self.__wrapped__(*args, **kwargs)  # It is part of a larger model being compiled.
        overrides.check_dispatch(call)
        sources = gradients.sources_among(call.tensors)
        build = self._serving(call)
        overrides.check_arguments(call, build.capture.watch.reach.uses)
        result = self._run(build, call, sources)  # first, for it may refuse the arguments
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
        write_artifact(self._artifact(), path)
        if Path(os.fsdecode(path)).suffix in (".c", ".so"):
            self._builds.warn(
                "save() writes a .tsm file under any name. For C programs, use export()."
            )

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
            build = self._build_for(self._current("report").call)
            with self._builds.as_built():
                return build.without_replay().report(data)

    def reset_state(self) -> None:
        """Gives the buffers that the model updates the values that they had when it was built."""
        with self._turn:
            pairs = list(self._first_state.values())
            overwrite([tensor for tensor, _ in pairs], [value for _, value in pairs])

    def _run(self, build: Build, call: Call, sources: Sequence[Tensor] = ()) -> Any:
        if not build.capture.boundary.state:
            return build.run(call.tensors, sources)
        with self._turn:
            return build.run(call.tensors, sources)

    def _adopt(self, build: Build) -> None:
        self._shortcuts.clear()  # They would keep the builds that this one puts out.
        self._latest = self._latest or build
        for tensor in build.capture.boundary.state:
            self._first_state.setdefault(id(tensor), (tensor, tensor.detach().clone()))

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
        special = self._latest_layout
        with TRACING, unobserved():
            build = self._build_for(self._current("file").call)
            self._latest_layout = special
            if special and not self._agrees(build, special, with_updates=False):
                raise layouts.unlike_file(special)
            return build.without_replay()

    def _artifact(self) -> Artifact:
        build = self._build_to_write()
        assumptions = list(self._assumptions_of(build))
        with self._turn, unobserved():
            return build.artifact(assumptions)

    def _assumptions_of(self, build: Build) -> Iterator[Assumption]:
        """A file cannot trace again, so it refuses the arguments that would need that."""
        capture, call = build.capture, build.call
        if capture.depends_on_strides and (
            isinstance(self.__wrapped__, ExportedProgram)
            or not self._agrees(build, layouts.column_major(call), with_updates=True)
        ):
            yield "contiguous"
        repeats = layouts.with_repeats(call) if capture.watch.reach.tests_identity else ()
        if not all(self._agrees(build, x, with_updates=False) for x in repeats):
            yield "distinct"

    def _agrees(self, build: Build, special: Call, with_updates: bool) -> bool:
        assert callable(self.__wrapped__)
        with TRACING, self._turn, unobserved(), self._builds.as_built():
            try:
                trace = capture_model(self.__wrapped__, special)
            except TensmithError:
                return False
            return layouts.agree(build.traced, trace, special, with_updates)

    def _serving(self, call: Call) -> Build:
        """Sizes and layouts that the usual build was not traced for get builds of their own."""
        find = functools.partial(self._builds.find, before_call=True)
        axes, shapes = self._axes_of(call), tuple([tensor.shape for tensor in call.tensors])
        build = self._build_for(call, before_call=True)
        if axes and build.sizes_for(shapes) is None:
            dynamic.check_extents(axes, shapes)
            build, axes = find(self._key(call, {}), call, {}), {}
        build.check_memory(call.tensors)
        if special := self._layout_of(call, build):
            dynamic.check_extents(axes, shapes)
            usual, axes = build, {} if special.strides else axes
            build = find(self._key(special, axes), special, axes, usual)
            if build.sizes_for(shapes) is None:
                build = find(self._key(special, {}), special, {}, usual)
            build.check_memory(call.tensors)
        return build

    def _build_for(self, call: Call, before_call: bool = False) -> Build:
        axes = self._axes_of(call)
        build = self._builds.find(self._key(call, axes), call, axes, before_call=before_call)
        self._latest, self._latest_layout = build, self._layout_of(call, build)
        return build

    def _layout_of(self, call: Call, build: Build) -> Call | None:
        is_exported = isinstance(self.__wrapped__, ExportedProgram)
        return None if is_exported else layouts.as_laid_out(call, build.capture)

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
        if isinstance(self.__wrapped__, ExportedProgram):  # whose shapes are already decided
            return call.arguments, call.device
        shapes: list[Any] = [tensor.shape for tensor in call.tensors]
        for number, axis in axes:
            shapes[number] = (*shapes[number][:axis], None, *shapes[number][axis + 1 :])
        layout = call.device, call.strides, *call.aliases.items()
        return call.arguments, layout, *shapes, *[tensor.dtype for tensor in call.tensors]
