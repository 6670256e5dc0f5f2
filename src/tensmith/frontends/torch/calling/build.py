"""One build of an entry point: its capture, its code, and how a call on tensors runs that."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from tensmith import pipeline
from tensmith.core.origin import refusal, tabulate
from tensmith.core.symbolic import Size, evaluate, is_computed, total, typical
from tensmith.core.trees import entry_of
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calling import gradients
from tensmith.frontends.torch.calling.coverage import Domain
from tensmith.frontends.torch.calling.effects import overwrite, run_in_place
from tensmith.frontends.torch.calling.fallback import PartitionedModel, run_on_tensors
from tensmith.frontends.torch.calling.gpu import list_for_gpu
from tensmith.frontends.torch.calling.keys import draw_key, watch_forks
from tensmith.frontends.torch.calling.probing import (
    Compute,
    Shapes,
    differing_sizes,
    differs,
    failing_sizes,
    run_in_pytorch,
)
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.capture import Capture
from tensmith.frontends.torch.draws import all_nodes, is_draw
from tensmith.frontends.torch.dtypes import to_addresses, to_array, to_tensor
from tensmith.frontends.torch.importer import CannotCompile
from tensmith.frontends.torch.partition import partition
from tensmith.frontends.torch.program import CapturedEntry, Model, import_program
from tensmith.frontends.torch.user_passes import apply_passes
from tensmith.frontends.torch.weights import NamedWeights
from tensmith.options import Options
from tensmith.runtime.aliasing import refuse_overlap
from tensmith.runtime.executable import Executable
from tensmith.runtime.memory import address_of
from tensmith.targets.cpu.pipeline import CpuCompiled
from tensmith.targets.cpu.tuning import tuned
from tensmith.targets.dump import Dump
from tensmith.targets.gpu.pipeline import HAS_NO_FILE, GpuTarget
from tensmith.targets.target import Compiled

_OUTGROWN = 16  # times the work that a build was tuned for
_WORTH_TUNING = 50_000_000  # flops


def _suits(domain: Domain, flops: Size, shapes: Shapes) -> bool:
    """Whether the tiles and tasks that were chosen for the traced sizes will do for these."""
    if is_computed(flops) or (sizes := domain.sizes_for(shapes)) is None:
        return True
    return evaluate(flops, sizes) < max(_WORTH_TUNING, _OUTGROWN * typical(flops))


class Build:
    def __init__(
        self,
        name: str,
        model: Model,
        traced: Capture,
        call: Call,
        options: Options,
        may_probe: bool = True,
    ) -> None:
        self.traced, self.options, self.call = traced, options, call.without_data()
        self.capture = apply_passes(traced, options.passes)
        self.entry = CapturedEntry(name, model, self.call, self.capture)
        self.draws = any(map(is_draw, all_nodes(self.capture.boundary.module)))
        if self.draws:
            watch_forks()
        self.version = 0  # of the weights in the code
        is_dynamic = bool(traced.sizes.dimensions) and not isinstance(model, ExportedProgram)
        if is_probed := is_dynamic and may_probe:
            # Many models refuse an empty axis, and this spares them a second build.
            self.entry = replace(self.entry, distrusted=failing_sizes(self.capture, model, call))
        elif is_dynamic:  # The lowest sizes then get builds of their own.
            corners = (*traced.sizes.lowest(), *traced.sizes.emptiest())
            self.entry = replace(self.entry, distrusted=[x for x in corners if min(x.values()) < 2])
        self.compile()
        if options.tune:
            if not isinstance(self._compiled, CpuCompiled):
                raise TensmithError("tune=True needs a model that is compiled whole, for this CPU")
            arrays = [to_array(x).copy() for x in (*call.tensors, *traced.boundary.state)]
            self.options = replace(options, target=tuned(self._compiled, name, arrays))
            self.compile()
        if is_probed:
            # Passes and precision change results on purpose, so then the trace is what is compared.
            # So it is for a GPU, which may not be there, and for random numbers, which differ.
            is_exact = not options.passes and options.calibrator.asked.is_exact
            as_traced = functools.partial(run_in_pytorch, traced.boundary)
            is_here = not isinstance(options.target, GpuTarget)
            compute = self._compute if is_exact and is_here and not self.draws else as_traced
            if distrusted := differing_sizes(self.capture, model, call, self._serves, compute):
                self.entry = replace(self.entry, distrusted=[*self.entry.distrusted, *distrusted])
                self.compile()
            if name != entry_of(name):
                self._check_own_sizes(call, compute)

    def _check_own_sizes(self, call: Call, compute: Compute) -> None:
        """Python can tell a symbolic size from an int, and then a static build must take over."""
        assert callable(self.entry.model)
        is_wrong = not self._serves(tuple(x.shape for x in call.tensors)) or (
            not any(x.is_meta for x in call.tensors)
            and differs(
                self.capture,
                self.entry.model,
                call,
                compute,
                [x.detach().clone() for x in call.tensors],
            )
        )
        if is_wrong:
            raise TensmithError("the model takes another path when its sizes are dynamic")

    def compile(self) -> None:
        """From the captured graph and the weights of now, to code that is ready to run."""
        capture, options, name = self.capture, self.options, self.entry.name
        digests, dump = capture.watch.weights.read(), Dump(options.dump)
        dump.write("aten.txt", lambda: capture.boundary.module.print_readable(print_output=False))
        compiled: Compiled | None = None
        self._weights = NamedWeights()
        try:
            program = import_program([self.entry], options, self._weights)
        except CannotCompile as error:
            if not options.fallback:
                raise
            if options.calibrator.asked.int8_io or options.calibrator.has_data:
                option = "io" if options.calibrator.asked.int8_io else "calibration"
                raise TensmithError(
                    f"{option} needs a model that is compiled whole, but {error}"
                ) from None
            parts = partition(capture, self.entry.distrusted, options.target)
            runner = PartitionedModel(capture, parts, options)
            self.plan, self.source, graphs = runner.plan, runner.source, runner.graphs
        else:
            compiled = pipeline.compile(program, options, dump)
            runner = compiled.load(name)
            list_for_gpu(compiled)
            self.plan, self.source = compiled.listing(name)
            graphs = [program.entries[name].graph]
        # A GPU has its own copy of the weights, so the host's can go.
        self._runner, self._compiled = runner, compiled if isinstance(runner, Executable) else None
        self.left_to_pytorch = runner.problems if compiled is None else ()
        needed = capture.sizes.conditions(self.entry.distrusted)
        conditions = dict.fromkeys([*needed, *(c for g in graphs for c in g.conditions)])
        shapes = capture.sizes.input_shapes[: len(self.call.tensors)]
        self.domain = Domain(shapes, capture.sizes.dimensions, list(conditions))
        self.sizes_for = functools.lru_cache(1024)(self.domain.sizes_for)
        flops = total(node.flops for g in graphs if g.dimensions for node in g.nodes)
        self.suits = functools.lru_cache(1024)(functools.partial(_suits, self.domain, flops))
        self.calibration = options.calibrator.calibration
        capture.watch.weights.accept(digests)

    def refresh(self) -> None:
        """For new values of some weights. Where the code can stay, only those are packed again."""
        guard, repacked = self.capture.watch.weights, None
        self.version += 1
        if self._compiled and not self.options.calibrator.has_data:
            unchanged = guard.unchanged(digests := guard.read())
            tensors = self._weights.tensors.items()
            changed = {x for x, own in tensors if not unchanged.issuperset(map(id, own))}
            repacked = self._compiled.repacked(changed)
        if repacked is None:
            self.compile()
            return
        self._runner, self._compiled = repacked.load(self.entry.name), repacked
        guard.accept(digests)

    @property
    def remark(self) -> str | None:
        if not self.left_to_pytorch:
            return None
        count, lines = tabulate(self.left_to_pytorch)
        return "\n".join([f"{count} cannot be compiled, and will run in PyTorch", *lines])

    @property
    def can_be_saved(self) -> bool:
        return isinstance(self._compiled, CpuCompiled)

    def whole(self, state: Mapping[str, Tensor] | None = None) -> Compiled:
        """For a file or a report, which have no use for what the model stores in Python.

        `state` is what any trace of the model updates.
        """
        if isinstance(self.options.target, GpuTarget):
            raise TensmithError(HAS_NO_FILE)
        if self._compiled is None:
            headline = "the model cannot be saved or reported on, as it leaves {count} to PyTorch"
            raise refusal(headline, self.left_to_pytorch)
        capture = self.capture
        if state and state.keys() != capture.boundary.named_state.keys():
            capture = capture.with_state(state)
        if not capture.replay.effects and len(capture.boundary.state) == len(
            self.capture.boundary.state
        ):
            return self._compiled
        bare = replace(self.entry, capture=capture.without_replay())
        return pipeline.compile(import_program([bare], self.options), self.options)

    def check_memory(self, tensors: Sequence[Tensor]) -> None:
        """Refuses arguments that lie in memory in a way that would change eager's result."""
        boundary = self.capture.boundary
        is_exported = isinstance(self.entry.model, ExportedProgram)  # and so cannot be traced again
        if boundary.reads_strides or (is_exported and self.capture.depends_on_strides):
            self._refuse_strides(tensors)
        if boundary.updates:
            names, arrays = [name for name, _ in boundary.inputs], [*tensors, *boundary.state]
            with internals.unseen_by_modes():
                refuse_overlap(names, list(map(to_addresses, arrays)), boundary.updates)

    def run(self, tensors: Sequence[Tensor], flow: gradients.Flow | None = None) -> Any:
        capture, boundary = self.capture, self.capture.boundary
        inputs = [*tensors, *boundary.state]
        tracked = [n for n in boundary.updates if flow and n < len(tensors)]
        for number in tracked:
            gradients.refuse_leaf(boundary.inputs[number][0], tensors[number])
        outputs = self._execute(inputs)
        if flow:  # Autograd has to see the updates too.
            with internals.unseen_by_modes():
                values = [inputs[number].detach().clone() for number in tracked]
                outputs = flow.attach([*outputs, *values])
                for number in reversed(tracked):
                    inputs[number].copy_(outputs.pop())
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
        if self._runner.signature.draws:
            key = draw_key()
            shapes, addresses = (*shapes, ()), [*addresses, address_of(key)]
        arrays = self._runner.run_at(shapes, addresses)
        with internals.unseen_by_modes():
            return self.capture.results.build(map(to_tensor, arrays))

    def _execute(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Gives the results, and updates the arguments and the state: all of them or none."""
        runner, updates = self._runner, self.capture.boundary.updates
        if isinstance(runner, Executable):  # which checks the shapes itself
            return run_in_place(runner, tensors)
        sizes = self.sizes_for(tuple(tensor.shape for tensor in tensors))
        if sizes is None:
            shapes = [tuple(tensor.shape) for tensor in tensors]
            raise TensmithError(f"the model was not exported for inputs of shapes {shapes}")
        outputs = run_on_tensors(runner, tensors, sizes)
        count = len(outputs) - len(updates)
        if updates:
            with internals.unseen_by_modes():
                overwrite([tensors[number] for number in updates], outputs[count:])
        return outputs[:count]

    def _compute(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The results and then the new values, with no change to what it is given."""
        updates = self.capture.boundary.updates
        own = [x.detach().clone() if n in updates else x for n, x in enumerate(tensors)]
        return [*self._execute(own), *(own[number] for number in updates)]

    def _serves(self, shapes: Shapes) -> bool:
        return self.sizes_for(shapes) is not None

    def _refuse_strides(self, tensors: Sequence[Tensor]) -> None:
        for (name, _), tensor in zip(self.capture.boundary.inputs, tensors, strict=False):
            if not tensor.is_contiguous() or tensor.storage_offset():
                raise TensmithError(
                    f"the model depends on how {name!r} lies in memory, as with as_strided, "
                    "storage_offset or a write to a reshaped tensor: pass a contiguous copy of it"
                )
