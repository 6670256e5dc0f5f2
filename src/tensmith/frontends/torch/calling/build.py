"""One build of a model: its capture, its code, and the weights that they were made from."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.export import ExportedProgram

from tensmith import pipeline
from tensmith.core.origin import Problem, refusal
from tensmith.core.shapes import sizes_for
from tensmith.core.symbolic import Condition, Symbol
from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calling import gradients
from tensmith.frontends.torch.calling.accuracy import LARGE_ERROR, NpuTrials, Report, Trials
from tensmith.frontends.torch.calling.batches import Sample, check_data, samples_of
from tensmith.frontends.torch.calling.calibration import Graphs
from tensmith.frontends.torch.calling.effects import overwrite
from tensmith.frontends.torch.calling.fallback import PartitionedModel
from tensmith.frontends.torch.calling.gpu import build_for_gpu, list_for_gpu
from tensmith.frontends.torch.calling.precision import Calibrator
from tensmith.frontends.torch.calling.probing import Shapes, differing_sizes, run_in_pytorch
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.capture import Capture, capture_model
from tensmith.frontends.torch.dtypes import to_addresses, to_array, to_tensor
from tensmith.frontends.torch.dynamic import Axes, Axis
from tensmith.frontends.torch.importer import CannotCompile, import_graph
from tensmith.frontends.torch.partition import Part, partition
from tensmith.frontends.torch.sizes import LARGEST_EXTENT, Range
from tensmith.frontends.torch.user_passes import apply_passes
from tensmith.graph.ir import Graph
from tensmith.options import Options
from tensmith.quant.layers import Layers
from tensmith.quant.recipe import Recipe
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.instance import refuse_overlap
from tensmith.runtime.manifest import Assumption, Step
from tensmith.targets.cpu.describe import Interface
from tensmith.targets.cpu.generated import Generated
from tensmith.targets.cpu.platform import Platform
from tensmith.targets.cpu.tuning import tune_tiles
from tensmith.targets.dump import Dump

if TYPE_CHECKING:
    from tensmith.targets.gpu.running import GpuExecutable


class Build:
    def __init__(
        self,
        model: Callable[..., Any] | ExportedProgram,
        traced: Capture,
        call: Call,
        axes: Axes,
        options: Options,
        calibrator: Calibrator,
    ) -> None:
        self.traced = traced
        self.capture = apply_passes(traced, options.passes)
        self.model, self.options, self.calibrator = model, options, calibrator
        if options.npu and (updates := traced.boundary.updates):
            name = traced.boundary.inputs[updates[0]][0]
            raise TensmithError(
                f"a model for an NPU must change nothing, but this one updates {name!r}: "
                "let it take that as an argument, and return the new value"
            )
        self.call = call.without_data()
        self.distrusted: list[Mapping[Symbol, int]] = []
        self.left_to_pytorch: Sequence[Problem] = ()
        self._built: pipeline.Built | None = None
        self.pack()
        if options.tune:
            self._tune(call.tensors)
        if axes and not isinstance(model, ExportedProgram):
            # Passes and precision change results on purpose, so then the trace is what is compared.
            # So it is for a GPU, which may not be there.
            is_exact = not options.passes and options.recipe.is_exact and not options.gpu
            as_traced = functools.partial(run_in_pytorch, traced.boundary)
            compute = self._compute if is_exact else as_traced
            self.distrusted = differing_sizes(self.capture, model, call, self._serves, compute)
            if self.distrusted:
                self.pack()

    def pack(self) -> None:
        """From the captured graph and the weights of now, to code that is ready to run."""
        capture, boundary = self.capture, self.capture.boundary
        digests = capture.watch.weights.read()
        dump = Dump(self.options.dump)
        dump.write("aten.txt", lambda: boundary.module.print_readable(print_output=False))
        try:
            graph = import_graph(capture, self.distrusted)
        except CannotCompile as error:
            if not self.options.fallback:
                raise
            if self.options.recipe.int8_ends:
                raise TensmithError(
                    f"io needs a model that is compiled whole, but {error}"
                ) from None
            if self.calibrator.has_data:
                raise TensmithError(
                    f"calibration needs a model that is compiled whole, but {error}"
                ) from None
            parts = partition(capture, self.distrusted)
            mixture = PartitionedModel(capture, parts, self.options)
            self.left_to_pytorch = parts.problems
            self._built = None
            self.plan: tuple[Step, ...] = tuple(mixture.plan)
            self.source = "\n".join(mixture.sources)
            self._runner: PartitionedModel | Executable | GpuExecutable = mixture
            graphs = [piece.graph for piece in parts.pieces if isinstance(piece, Part)]
        else:
            (self._pack_for_gpu if self.options.gpu else self._pack_for_cpu)(graph, dump)
            graphs = [graph]
        list_for_gpu(graphs, self.options)
        needed = [
            *capture.sizes.conditions(self.distrusted),
            *(c for g in graphs for c in g.conditions),
        ]
        self.conditions: list[Condition] = list(dict.fromkeys(needed))
        self.sizes_for = functools.lru_cache(1024)(self._sizes_for)
        self.recipe, self.calibration = self.calibrator.recipe, self.calibrator.calibration
        capture.watch.weights.accept(digests)

    def _pack_for_cpu(self, graph: Graph, dump: Dump) -> None:
        capture, boundary = self.capture, self.capture.boundary
        names = [name or "output" for name in capture.results.tensor_names("")]
        names = [f"output.{name}" if name[0].isdigit() else name for name in names]
        stored = len(boundary.outputs) - len(boundary.updates) - len(names)
        names += [f"stored.{number}" for number in range(stored)]
        trees = self.call.tree(), capture.results.tree()
        self._interface = Interface(*trees, names, len(boundary.state), boundary.updates)
        built = self._build(pipeline.prepare(graph, self.options, dump), self._interface, dump)
        self._built, self.source = built, built.source
        self.plan = built.generated.manifest.steps
        self._runner = Executable(built.artifact, self.options.threads)

    def _tune(self, tensors: Sequence[Tensor]) -> None:
        if self._built is None:
            raise TensmithError("tune=True needs a model that is compiled whole, for this CPU")
        graph, options = self._float_graph(), dataclasses.replace(self.options, recipe=self.recipe)

        def build(ranks: tuple[int, ...]) -> pipeline.Built:
            trial = dataclasses.replace(options, tile_ranks=ranks)
            return pipeline.finish(graph, self._interface, trial, Dump(None))

        arrays = list(map(to_array, (*tensors, *self.capture.boundary.state)))
        if any(ranks := tune_tiles(self._built, build, arrays, options.threads)):
            self.options = dataclasses.replace(self.options, tile_ranks=ranks)
            self.pack()

    def _pack_for_gpu(self, graph: Graph, dump: Dump) -> None:
        self._runner = runner = build_for_gpu(graph, self.options, dump, self.capture.device)
        self.source, self.plan = runner.module.source, runner.module.steps

    def report(self, data: Iterable[Any] | None) -> Report:
        if self.recipe.precision == "fp32" or not isinstance(self._runner, Executable):
            raise TensmithError(
                "a report needs a model that is compiled whole, in a lower precision"
            )
        if data is not None:
            check_data(data, "the data")
        elif not (self.calibration and self.calibration.held_out):
            raise TensmithError("no calibration data was held out: pass some batches to report()")
        graphs = self._graphs(self._float_graph())
        samples = self.calibration.held_out if self.calibration else ()
        if data is not None:
            samples = list(graphs.in_turn(samples_of(data, self.call, "report")))
        trials = self._trials(graphs, samples)
        error = trials.error(self.recipe, self._runner.run)
        return Report(error, len(trials.samples), tuple(trials.damages(self.recipe)))

    def _build(self, graph: Graph, interface: Interface, dump: Dump) -> pipeline.Built:
        calibrator, attempts = self.calibrator, list[pipeline.Built]()

        def build(recipe: Recipe) -> pipeline.Built:
            options = dataclasses.replace(self.options, recipe=recipe)
            attempts[:] = [pipeline.finish(graph, interface, options, dump)]
            return attempts[0]

        def real_error(recipe: Recipe) -> float:
            return trials.error(
                recipe, Executable(build(recipe).artifact, self.options.threads).run
            )

        if calibrator.recipe.precision == "fp32":
            return build(calibrator.recipe)
        graphs = self._graphs(graph)
        calibrator.calibrate(graphs, self.call)
        if calibrator.calibration and not calibrator.is_settled:
            trials = self._trials(graphs, calibrator.calibration.held_out)
            calibrator.meet_max_error(trials, real_error)
        built = attempts[0] if attempts else build(calibrator.recipe)
        if self.options.npu:
            self._warn_if_coarse(graphs, built)
        else:
            calibrator.warn_if_idle(graphs.own)
        return built

    def _warn_if_coarse(self, graphs: Graphs, built: pipeline.Built) -> None:
        calibrator = self.calibrator
        if calibrator.calibration is None or calibrator.max_error is not None:
            return
        trials = self._trials(
            graphs, calibrator.calibration.held_out or calibrator.calibration.last
        )
        error = trials.error(
            calibrator.recipe, Executable(built.artifact, self.options.threads).run
        )
        if not error <= LARGE_ERROR:
            warn_caller(
                f"With the NPU's one scale for each tensor, the error is {error:.2g} on "
                "calibration data. Set max_error to leave the worst modules on the CPU."
            )

    def _trials(self, graphs: Graphs, samples: Sequence[Sample]) -> Trials:
        boundary, kind = self.capture.boundary, NpuTrials if self.options.npu else Trials
        return kind(graphs, samples, len(boundary.outputs) - len(boundary.updates), self.options)

    def _graphs(self, graph: Graph) -> Graphs:
        return Graphs(pipeline.layers_of(graph, self.options), self.capture.boundary, self._trace)

    def _trace(self, tensors: Sequence[Tensor]) -> Layers:
        """The float graph for other shapes. For a CPU, the axes that differ may vary further."""
        if isinstance(self.model, ExportedProgram):
            raise TensmithError("an exported program has its shapes")
        axes = {
            (number, axis): Axis(Range(f"size_{number}_{axis}", 1, LARGEST_EXTENT), "", True)
            for number, (tensor, example) in enumerate(zip(tensors, self.call.tensors, strict=True))
            for axis, extent in enumerate(tensor.shape)
            if 1 < extent != example.shape[axis] and not self.options.npu
        }
        call = dataclasses.replace(self.call, tensors=tensors, strides=())
        capture = capture_model(self.model, call, axes)
        capture = capture if self.capture.replay.effects else capture.without_replay()
        graph = import_graph(apply_passes(capture, self.options.passes))
        return pipeline.layers_of(pipeline.prepare(graph, self.options, Dump(None)), self.options)

    def without_replay(self) -> "Build":
        """For a file or a report, which have no use for what the model stores in Python."""
        if not self.capture.replay.effects:
            return self
        bare = copy.copy(self)
        bare.capture = self.capture.without_replay()
        bare.pack()
        return bare

    def artifact(self, assumptions: Iterable[Assumption] = ()) -> Artifact:
        built = self.whole()
        is_same = self.options.target.name == "native"
        artifact = built.artifact if is_same else built.generated.artifact()
        manifest = dataclasses.replace(artifact.manifest, assumptions=tuple(assumptions))
        return dataclasses.replace(artifact, manifest=manifest, state=self.state())

    def on_codes(self, target: Platform) -> Generated:
        """Without the first `quantize` and the last `dequantize`, as C programs get it."""
        options = dataclasses.replace(self.options, recipe=self.recipe, target=target)
        return pipeline.generate(self._float_graph(), self._interface, options, takes_codes=True)

    def state(self) -> tuple[bytes, ...]:
        return tuple(to_array(tensor).tobytes() for tensor in self.capture.boundary.state)

    def whole(self) -> pipeline.Built:
        if self._built is None:
            headline = "the model cannot be saved, because it leaves {count} to PyTorch"
            raise refusal(headline, self.left_to_pytorch)
        return self._built

    def _float_graph(self) -> Graph:
        return pipeline.prepare(
            import_graph(self.capture, self.distrusted), self.options, Dump(None)
        )

    def check_memory(self, tensors: Sequence[Tensor]) -> None:
        """Refuses arguments that lie in memory in a way that would change eager's result."""
        boundary = self.capture.boundary
        is_exported = isinstance(self.model, ExportedProgram)  # and so cannot be traced again
        if boundary.reads_strides or (is_exported and self.capture.depends_on_strides):
            self._refuse_strides(tensors)
        if boundary.updates:
            names, arrays = [name for name, _ in boundary.inputs], [*tensors, *boundary.state]
            with internals.unseen_by_modes():
                refuse_overlap(names, list(map(to_addresses, arrays)), boundary.updates)

    def run(self, tensors: Sequence[Tensor], sources: Sequence[Tensor] = ()) -> Any:
        """`sources` are the arguments that a backward pass may ask about."""
        capture, boundary = self.capture, self.capture.boundary
        changed = [[*tensors, *boundary.state][number] for number in boundary.updates]
        tracked = [n for n in boundary.updates if sources and n < len(tensors)]
        for number in tracked:
            gradients.refuse_leaf(boundary.inputs[number][0], tensors[number])
        outputs = gradients.barred(self._compute([*tensors, *boundary.state]), sources)
        if changed:
            values = outputs[-len(changed) :]
            with internals.unseen_by_modes():
                overwrite(changed, values)
                for number in tracked:  # again, for autograd to see
                    tensors[number].copy_(values[boundary.updates.index(number)])
        remaining = iter(outputs)
        results = capture.results.build(remaining)
        capture.replay(remaining)
        return results

    @property
    def reads_in_place(self) -> bool:
        """Whether `run_at` is all that a call needs."""
        boundary = self.capture.boundary
        has_effects = boundary.state or boundary.updates or self.capture.replay.effects
        return isinstance(self._runner, Executable) and not (has_effects or boundary.reads_strides)

    def run_at(self, shapes: tuple[tuple[int, ...], ...], addresses: list[int]) -> Any:
        """On dense tensors of the types that it was built for, which the caller keeps alive."""
        assert isinstance(self._runner, Executable)
        arrays = self._runner.run_at(shapes, addresses)
        with internals.unseen_by_modes():
            return self.capture.results.build(map(to_tensor, arrays))

    def _compute(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The results and the updates, from the arguments and the state. It changes nothing."""
        runner = self._runner
        if isinstance(runner, Executable):
            with internals.unseen_by_modes():  # To a profiler, converting would be operators.
                return list(map(to_tensor, runner.run(list(map(to_array, tensors)))))
        sizes = self.sizes_for(tuple(tensor.shape for tensor in tensors))
        if sizes is None:
            shapes = [tuple(tensor.shape) for tensor in tensors]
            raise TensmithError(f"the model was not exported for inputs of shapes {shapes}")
        if isinstance(runner, PartitionedModel):
            return runner.run(tensors, sizes)
        with internals.unseen_by_modes():  # The steps stand for the operators that they call.
            return runner.run(tensors, sizes)

    def _serves(self, shapes: Shapes) -> bool:
        return self.sizes_for(shapes) is not None

    def _sizes_for(self, shapes: Shapes) -> dict[Symbol, int] | None:
        """The value of each dimension, if this build serves arguments of these shapes."""
        sizes = self.capture.sizes
        return sizes_for(sizes.input_shapes, shapes, sizes.dimensions, self.conditions)

    def _refuse_strides(self, tensors: Sequence[Tensor]) -> None:
        for (name, _), tensor in zip(self.capture.boundary.inputs, tensors, strict=False):
            if not tensor.is_contiguous() or tensor.storage_offset():
                raise TensmithError(
                    f"the model depends on how {name!r} lies in memory, as with as_strided, "
                    "storage_offset or a write to a reshaped tensor: pass a contiguous copy of it"
                )
