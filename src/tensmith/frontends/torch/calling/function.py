"""One entry point as a callable: it finds or makes the build for each call, and runs it."""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from tensmith.core.trees import FORWARD
from tensmith.errors import TensmithError
from tensmith.frontends.torch import dynamic
from tensmith.frontends.torch.autograd import pullback
from tensmith.frontends.torch.calling import gradients, layouts, overrides
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calling.builds import Builds, Shared
from tensmith.frontends.torch.calling.call_cache import CallCache, call_key
from tensmith.frontends.torch.calling.further import FurtherBuilds, SeenShapes
from tensmith.frontends.torch.calling.model import CompiledModel
from tensmith.frontends.torch.calling.ranges import cover_ranges
from tensmith.frontends.torch.calls import Call, bind, signature_of
from tensmith.frontends.torch.capture import Capture, capture_model, signature_of_program
from tensmith.frontends.torch.internals import is_traced
from tensmith.frontends.torch.program import Model
from tensmith.runtime.artifact import Entries
from tensmith.runtime.manifest import Assumption


def examples(args: object, kwargs: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if not isinstance(args, Tensor | tuple | list | None):
        raise TensmithError(
            f"example_inputs must be a tuple of arguments, got {type(args).__name__}; "
            "keyword arguments go in example_kwargs"
        )
    if not isinstance(kwargs, Mapping | None):
        raise TensmithError(f"example_kwargs must be a dict, got {type(kwargs).__name__}")
    return (args,) if isinstance(args, Tensor) else args or (), kwargs or {}


def _kind_of(call: Call) -> Hashable:
    return call.arguments, *[(x.dtype, x.ndim) for x in call.tensors]


class CompiledFunction(CompiledModel):
    """Call it as the model is called."""

    def __init__(
        self, model: Model, shared: Shared, dynamic_shapes: Any = None, name: str = FORWARD
    ) -> None:
        if isinstance(model, type) or not (callable(model) or isinstance(model, ExportedProgram)):
            got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
            raise TensmithError(
                "the model must be an nn.Module, a function, an ExportedProgram or an ONNX file, "
                f"got {got}"
            )
        if (is_exported := isinstance(model, ExportedProgram)) and dynamic_shapes is not None:
            raise TensmithError(
                "an exported program has its shapes: pass dynamic_shapes to torch.export"
            )
        self.__wrapped__, self._name = model, name
        self._shared, self._dynamic_shapes = shared, dynamic_shapes
        self._signature = signature_of_program(model) if is_exported else signature_of(model)  # type: ignore[arg-type]
        self._builds = Builds(name, model, shared, self._adopt)
        self._axes: dict[Hashable, dynamic.Axes] = {}
        self._calls = CallCache()
        self._latest: Build | None = None  # for separate, contiguous tensors
        self._latest_call: Call | None = None  # the one that it was found for, without its data
        self._latest_layout: Call | None = None  # if the last call's were not
        self._further: dict[Hashable, FurtherBuilds] = {}
        self._seen: dict[Hashable, SeenShapes] = {}

    @property
    def entries(self) -> Mapping[str, "CompiledFunction"]:
        return Entries({self._name: self})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key, addresses = call_key(args, kwargs)
        if (cached := self._calls.get(key)) and not cached.build.capture.watch.change():
            self._latest, self._latest_call, self._latest_layout = cached.build, cached.call, None
            return cached.run(addresses)
        call = bind(self._signature, args, kwargs)
        if call.tensors and is_traced(call.tensors[0]) and callable(self.__wrapped__):
            if self._shared.snapshot:
                raise TensmithError("to freeze a part of a compiled model, freeze the whole")
            return self.__wrapped__(*args, **kwargs)  # It is part of a larger model being compiled.
        overrides.check_dispatch(call)
        is_tracked = gradients.is_wanted(call.tensors)
        build = self._serving(call)
        overrides.check_arguments(call, build.capture.watch.reach.uses)
        flow = pullback.flow_of(build, call, lambda: self._pullback) if is_tracked else None
        result = self._run(build, call, flow)  # first, for it may refuse the arguments
        if build is self._latest:
            self._calls.add(key, build, (*args, *kwargs.values()), call)
        return result

    @functools.cached_property
    def _pullback(self) -> "CompiledFunction":
        assert callable(self.__wrapped__)
        shared = pullback.shared_for_pullback(self._shared)
        return CompiledFunction(pullback.Pullback(self.__wrapped__), shared)

    def _build_example(self, call: Call) -> None:
        overrides.check_dispatch(call)
        self._varying(call)
        overrides.check_arguments(call, self._build_for(call).capture.watch.reach.uses)

    def _trace(self, call: Call) -> Capture:
        return self._builds.trace(call, self._axes_of(call))

    def _run(self, build: Build, call: Call, flow: gradients.Flow | None = None) -> Any:
        if not build.capture.boundary.state:
            return build.run(call.tensors, flow)
        with self._shared.lock:
            return build.run(call.tensors, flow)

    def _adopt(self, build: Build) -> None:
        self._calls.clear()  # They would keep the builds that this one puts out.
        self._latest = self._latest or build
        for tensor in build.capture.boundary.state:
            if id(tensor) not in self._shared.first_state:
                self._shared.first_state[id(tensor)] = tensor, tensor.detach().clone()

    def _current(self, wanted: str) -> Build:
        if self._latest is None:
            raise TensmithError(
                f"the model has no {wanted} before it is built: "
                "call it once, or pass example inputs to tensmith.compile"
            )
        return self._latest

    def _refreshed(self, for_file: bool) -> list[Build]:
        """The builds for the latest call and the sizes declared, for the model as it is now."""
        latest = self._current("file" if for_file else "report")
        special, call = self._latest_layout, self._latest_call or latest.call
        build = self._build_for(call)
        self._latest_layout = special
        if for_file and special and not self._agrees(build, special, with_updates=False):
            raise layouts.unlike_file(special)
        axes = self._axes_of(call) if for_file and build.can_be_saved else {}
        if not (axes and build.domain.dimensions):
            return [build]
        further = self._further_for(self._key(call, axes))
        return [build, *cover_ranges(build, lambda x: further.serving(x, axes), self._shared.warn)]

    def _assumptions(self, build: Build) -> Iterator[Assumption]:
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
        with self._shared.as_built():
            try:
                trace = self._shared.with_state(
                    capture_model(self.__wrapped__, special, make_tracer=self._shared.make_tracer)
                )
            except TensmithError:
                return False
            return layouts.agree(build.traced, trace, special, with_updates)

    def _serving(self, call: Call) -> Build:
        """Sizes and layouts that the usual build was not traced for get builds of their own."""
        find = functools.partial(self._builds.find, before_call=True)
        axes, shapes = self._axes_of(call), tuple([tensor.shape for tensor in call.tensors])
        if (varying := self._varying(call)) and self._key(call, {}) not in self._builds:
            build = self._further_for(_kind_of(call)).serving(call, varying, before_call=True)
            self._note(build, call)
        else:
            build = self._build_for(call, before_call=True)
        if axes and build.sizes_for(shapes) is None:
            dynamic.check_extents(axes, shapes)
            further = self._further_for(self._key(call, axes))
            build, axes = further.serving(call, axes, before_call=True), {}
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
        self._note(build, call)
        return build

    def _note(self, build: Build, call: Call) -> None:
        is_own = build.entry.name == self._name  # Such a one is found again by its own call.
        self._latest, self._latest_layout = build, self._layout_of(call, build)
        self._latest_call = None if is_own else call.without_data()

    def _further_for(self, key: Hashable) -> FurtherBuilds:
        retunes = self._dynamic_shapes is None
        if key not in self._further:
            self._further[key] = FurtherBuilds(self._name, key, self._builds, retunes)
        return self._further[key]

    def _varying(self, call: Call) -> dynamic.Axes:
        """With no sizes declared, those that have changed from call to call become dynamic."""
        options = self._shared.options
        is_specific = options.passes or options.tune or call.device.type != "cpu"
        is_declared = self._dynamic_shapes is not None or isinstance(
            self.__wrapped__, ExportedProgram
        )
        if is_specific or is_declared or options.target.name != "native":
            return {}
        if (kind := _kind_of(call)) not in self._seen:
            self._seen[kind] = SeenShapes(call)
        return self._seen[kind].varying(call)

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
