"""A compiled ONNX model: its builds, and the choice among them for each call."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tensmith import pipeline
from tensmith.core.dtypes import Array
from tensmith.core.forking import fork_safe
from tensmith.core.shapes import LARGEST_EXTENT, sizes_for
from tensmith.core.trees import FORWARD
from tensmith.errors import CompilerBug, TensmithError
from tensmith.frontends.onnx.builder import ASSUMED, NeedsValues
from tensmith.frontends.onnx.importer import Imported, NeedsShapes, import_program
from tensmith.frontends.onnx.inputs import (
    Extent,
    Request,
    bind,
    declared_inputs,
    mistake,
    required_inputs,
)
from tensmith.frontends.onnx.reading import OnnxFile, Source, read
from tensmith.frontends.writing import Writable
from tensmith.graph.safety import NOT_TRACED
from tensmith.options import Options
from tensmith.quant.accuracy import Report
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.keys import Keys
from tensmith.runtime.manifest import SizeRange, Step
from tensmith.runtime.signature import as_input, fits, wrong_shape
from tensmith.runtime.state import Runner, State, runner
from tensmith.targets.gpu.pipeline import GpuTarget
from tensmith.targets.target import Compiled, Export, Target

_MOST_BUILDS = 16

Feed = Mapping[str, Array]


@dataclass(frozen=True)
class Build:
    request: Request
    executable: Executable
    keys: Keys
    is_fixed: bool
    compiled: Compiled

    def run(self, feed: Feed) -> list[Array]:
        return self._run([feed[x.name] for x in self.executable.signature.inputs])

    @cached_property
    def _run(self) -> Runner:
        return runner(self.executable, State(Artifact({})), self.keys)

    def is_for(self, request: Request) -> bool:
        own, values = self.request, request.values
        has_values = own.values.keys() == values.keys() and self._has_values(values)
        return has_values and own.examples == request.examples

    def _has_values(self, feed: Feed) -> bool:
        return all(_are_same(feed[name], x) for name, x in self.request.values.items())

    def serves(self, feed: Feed) -> bool:
        inputs = self.executable.signature.inputs
        return (
            len(inputs) == len(feed)
            and all(x.name in feed for x in inputs)
            and self._has_values(feed)
            and self.executable.serves(tuple(feed[x.name].shape for x in inputs))
        )


class CompiledOnnx(Writable):
    """Call it with NumPy arrays, in the order of the file's inputs or by their names.

    Its first build is for all sizes. A call that this one does not serve gets a build of its own.
    """

    def __init__(
        self,
        file: OnnxFile,
        options: Options,
        shapes: Mapping[str, Sequence[Extent]] | None = None,
        outputs: Sequence[str] = (),
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        if (
            isinstance(options.target, GpuTarget)
            or options.passes
            or options.fallback
            or options.tune
        ):
            raise TensmithError("passes, fallback, tune and the GPU target are for PyTorch models")
        self.file, self.options = file, options
        self._declared = declared_inputs(file.proto)
        self.inputs = required_inputs(file.proto)
        self.output_names = tuple(outputs or (x.name for x in file.proto.graph.output))
        self._first = Request(self.output_names, dict(shapes or {}), sizes or {})
        for name, shape in self._first.shapes.items():
            self._check_shape(name, [n if isinstance(n, int) else "?" for n in shape])
        self._builds: tuple[Build, ...] = ()  # the latest first
        self._lack = "the shapes of its inputs"  # while there is no build
        self._lock, self._keys = fork_safe(threading.Lock()), Keys(None)

    def prepare(self, example: Mapping[str, Any] | None = None) -> None:
        """Builds now, unless that takes the values or the ranks of a call."""
        self.options.target.check_tools()
        if example is not None:
            next(self._candidates(self._checked(example)))
        elif all(
            self._declared[x.name].has_rank or x.name in self._first.shapes for x in self.inputs
        ):
            try:
                imported = import_program(self.file, self._first, self.options.target)
                self._builds = (self._build(self._first, imported),)
            except NeedsValues as need:
                self._lack = f"the values of {', '.join(map(repr, sorted(need.names)))}"
            except NeedsShapes as need:
                self._lack = f"fixed shapes, for otherwise {need}"

    def forget_builds(self) -> None:
        self._builds = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self.run(self.bind(args, kwargs))
        return tuple(results) if len(results) > 1 else results[0]

    def bind(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return bind(self.inputs, args, kwargs)

    def run(self, given: Mapping[str, Any]) -> list[Array]:
        """All outputs, for inputs by name."""
        return self.run_with_build(given)[0]

    def run_with_build(self, given: Mapping[str, Any]) -> tuple[list[Array], Build]:
        feed = self._checked(given)
        for build in self._candidates(feed):
            try:
                return build.run(feed), build
            except TensmithError as error:
                if build.is_fixed or not (ASSUMED in str(error) or NOT_TRACED in str(error)):
                    raise
        raise CompilerBug("a build for fixed sizes serves its call")

    @property
    def plan(self) -> tuple[Step, ...]:
        """The steps of the first build, in launch order."""
        return self.compiled.listing(FORWARD)[0]

    @property
    def source(self) -> str:
        return self.compiled.listing(FORWARD)[1]

    def report(self, data: Iterable[Any] | None = None) -> Report:
        """The error that the lower precision makes, on `data` or on what calibration held out."""
        if self.options.calibrator.asked.precision == "fp32":
            raise TensmithError("a report needs a model in a lower precision")
        return pipeline.report(self.compiled, self.options, data)

    @property
    def is_built(self) -> bool:
        return bool(self._builds)

    @property
    def compiled(self) -> Compiled:
        """The most general build, which is the first."""
        if not self._builds:
            raise TensmithError(
                f"give example inputs, or call the model first: a build needs {self._lack}"
            )
        return self._builds[-1].compiled

    @property
    def _target(self) -> Target:
        return self.options.target

    def _artifact(self) -> Artifact:
        return self.compiled.artifact()

    def _export(self, request: Export) -> object:
        return self.compiled.export(request)

    def _checked(self, given: Mapping[str, Any]) -> Feed:
        for name in given:
            if name not in self._declared:
                raise mistake(self.inputs, f"got {name!r}")
        if missing := [x.name for x in self.inputs if x.name not in given]:
            raise mistake(self.inputs, f"{missing[0]!r} is missing")
        feed = {name: as_input(x, self._declared[name].spec) for name, x in given.items()}
        for name, x in feed.items():
            self._check_shape(name, x.shape)
        return feed

    def _check_shape(self, name: str, shape: Any) -> None:
        if (declared := self._declared.get(name)) is None:
            raise mistake(self.inputs, f"got a shape for {name!r}")
        if declared.has_rank and not fits(declared.spec, tuple(shape)):
            raise wrong_shape(declared.spec, tuple(shape))

    def _candidates(self, feed: Feed) -> Iterator[Build]:
        """The builds to try for a call, with new ones made only as they are needed."""
        tried = [x for x in self._builds if x.serves(feed)]
        yield from tried
        shapes = {name: x.shape for name, x in feed.items()}
        overridden = sorted(feed.keys() - {x.name for x in self.inputs})
        request = replace(self._first, examples=shapes, overridden=overridden)
        for wanted in (request, replace(request, shapes=shapes, is_fixed=True)):
            with self._lock:  # Another thread may have built it meanwhile.
                fresh = (x for x in self._builds if all(x is not y for y in tried))
                serving = (x for x in fresh if x.is_fixed >= wanted.is_fixed and x.serves(feed))
                build = next(serving, None) or self._add(wanted, feed)
            if build:
                tried.append(build)
                yield build

    def _add(self, request: Request, feed: Feed) -> Build | None:
        """None if a build for all sizes would not serve this call."""
        try:
            imported = import_program(self.file, request, self.options.target)
        except NeedsValues as need:
            values = {name: feed[name].copy() for name in sorted({*request.values, *need.names})}
            return self._add(replace(request, values=values), feed)
        except NeedsShapes:
            return None
        entry = imported.program.entries[FORWARD]
        graph, shapes = entry.graph, [feed[name].shape for name in entry.input_names]
        wanted = [x.shape for x in graph.inputs]
        if not request.is_fixed and (
            sizes_for(wanted, shapes, graph.dimensions, graph.conditions) is None
            or any(x.is_for(request) for x in self._builds)
        ):
            return None
        build = self._build(request, imported)
        self._builds = (build, *self._builds[:-1][: _MOST_BUILDS - 2], *self._builds[-1:])
        return build

    def _build(self, request: Request, imported: Imported) -> Build:
        compiled = pipeline.compile(imported.program, self.options)
        return Build(request, compiled.load(FORWARD), self._keys, imported.is_fixed, compiled)


def compile_onnx(
    source: Source,
    options: Options,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    shapes: Any,
    outputs: Any,
) -> CompiledOnnx:
    """From the arguments of `tensmith.compile`."""
    if not isinstance(outputs, list | tuple | None) or not all(
        isinstance(x, str) and x for x in outputs or ()
    ):
        raise TensmithError(f"outputs must be a list of the names of tensors, got {outputs!r}")
    if not isinstance(shapes, Mapping | None) or not all(map(_is_shape, (shapes or {}).values())):
        raise TensmithError(f"input_shapes must be a dict from names to shapes, got {shapes!r}")
    compiled = CompiledOnnx(read(source), options, shapes, outputs or ())
    if args is None and kwargs is None:
        compiled.prepare()
    else:
        compiled.prepare(compiled.bind(args, kwargs or {}))
    return compiled


def _is_shape(shape: object) -> bool:
    return isinstance(shape, tuple | list) and all(
        isinstance(n, SizeRange) or (type(n) is int and 0 <= n <= LARGEST_EXTENT) for n in shape
    )


def _are_same(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()
