"""Runs torch.export on a model's calls, and leaves the model's Python state as it was."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn

from tensmith.core.origin import Problem
from tensmith.errors import TensmithError
from tensmith.frontends.torch import dynamic, internals, stand_ins
from tensmith.frontends.torch.boundary import Boundary, find_boundary
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.changes import effects
from tensmith.frontends.torch.changes.effects import Effect
from tensmith.frontends.torch.changes.places import Write
from tensmith.frontends.torch.changes.reach import Reach
from tensmith.frontends.torch.draws import after_reseeding, blaming_generators, is_draw
from tensmith.frontends.torch.fast_paths import as_in_eager
from tensmith.frontends.torch.known_values import KnownValues
from tensmith.frontends.torch.numbering import Numbering, fed_by
from tensmith.frontends.torch.templates import decompose
from tensmith.frontends.torch.trace_observer import TraceObserver, writes_to_view_or_copy
from tensmith.frontends.torch.tracing import ModelFailed, tracing
from tensmith.frontends.torch.training import switch_off_training
from tensmith.frontends.torch.trees import Structure, flatten


@dataclass(frozen=True)
class Run:
    """One call of the model, on fake tensors."""

    results: Structure
    effects: Sequence[Effect]
    outputs: Sequence[Tensor]  # of the results, and then of the effects
    observer: TraceObserver


@dataclass(frozen=True)
class Trace:
    """A trace of one or more calls in a row, with the inputs of all and the last's outputs."""

    boundary: Boundary
    results: Structure
    effects: Sequence[Effect]
    observer: TraceObserver
    problems: Sequence[Problem]
    earlier_writes: Sequence[Write]

    @property
    def result_count(self) -> int:
        return len(self.results.tensor_names)

    def depends_on_inputs(self, effect: Effect) -> bool:
        return any(self.boundary.outputs[number] in self._variables for number in effect.outputs)

    def outline(self, numbering: Numbering, with_effects: bool = True) -> Hashable:
        """Equal for two traces that compute the same."""
        boundary, count = self.boundary, len(self.boundary.updates)
        stored = [x for x in self.effects if with_effects and self.depends_on_inputs(x)]
        places = [*range(self.result_count), *(n for x in stored for n in x.outputs)]
        nodes = [boundary.outputs[n] for n in (*places, *range(-count, 0))]
        return self.results, tuple(boundary.updates), tuple(numbering.of(boundary, nodes))

    @functools.cached_property
    def _variables(self) -> set[fx.Node]:
        graph = self.boundary.module.graph
        return fed_by([*(x for _, x in self.boundary.inputs), *filter(is_draw, graph.nodes)], graph)


class _Flat(nn.Module):
    """A model as a function from a list of tensors to a list of tensors."""

    def __init__(self, model: Callable[..., Any], run: Callable[[list[Tensor]], Any]) -> None:
        super().__init__()
        owner = getattr(model, "__self__", model)
        self.model, self.run = owner if isinstance(owner, nn.Module) else None, run

    def forward(self, tensors: list[Tensor]) -> Any:
        return self.run(tensors)


class Tracer:
    def __init__(self, model: Callable[..., Any]) -> None:
        self._model, self.reach = model, Reach(model)
        self._knows_constants = False  # That takes real arithmetic, so it is only for a second try.

    def trace(
        self,
        calls: Sequence[Call],
        axes: dynamic.Axes | None = None,
        between: Callable[[], None] = lambda: None,
    ) -> Trace:
        """Traces the calls. `axes` are for a single one. `between` may change Python state."""
        try:
            return self._trace(calls, axes or {}, between)
        except TensmithError as error:
            if self._knows_constants or not isinstance(error.__cause__, internals.NeedsData):
                raise
            self._knows_constants = True
            trace = self._trace(calls, axes or {}, between)
            state = set(map(internals.memory_of, trace.boundary.state))
            if any(internals.memory_of(x) in state for x in trace.observer.read):
                raise  # It has asked about a buffer that changes.
            return trace

    def _trace(
        self, calls: Sequence[Call], axes: dynamic.Axes, between: Callable[[], None]
    ) -> Trace:
        reach, runs = self.reach, list[Run]()

        def run_all(tensors: list[Tensor]) -> list[Tensor]:
            dynamic.declare(axes, tensors)
            remaining = iter(tensors)
            with as_in_eager(self._model) as model:
                reach.reread()  # Weights are now fake, and some methods patched.
                try:
                    with stand_ins.with_attributes(weights, flat):
                        known = _known_values(weights, flat) if self._knows_constants else None
                        for call in calls:
                            if runs:
                                between()
                            inputs = [next(remaining) for _ in call.tensors]
                            runs.append(self._run(model, call, inputs, known))
                finally:
                    reach.restore()
                    effects.clear_faked_caches(reach)
            return list(runs[-1].outputs)

        flat = _Flat(self._model, run_all)
        weights = stand_ins.weights_of(flat)
        with ExitStack() as stack:
            stack.callback(reach.reread)  # once all fake tensors have gone
            stack.enter_context(tracing(flat.parameters()))
            program = self._export(flat, calls, axes)
            stand_ins.check_classes(weights, reach)
            problems = switch_off_training(program.graph_module, "model", reach.modules)
            problems += after_reseeding(program.graph_module, "model") if reach.reseeds else ()
            last, seen = runs[-1], runs[-1].observer
            seen.depends_on_strides |= writes_to_view_or_copy(program.graph, seen.maybe_copied)
            with blaming_generators(program.graph_module, "model"):
                program = decompose(program)
        names = [name for call in calls for name in call.arguments.tensor_names]
        boundary = find_boundary(
            program, "model", names, range(len(names)), range(len(last.outputs))
        )
        earlier = [effect.write for run in runs[:-1] for effect in run.effects]
        return Trace(boundary, last.results, last.effects, last.observer, problems, earlier)

    def _observer(self, inputs: Sequence[Tensor], caller: FrameType | None) -> TraceObserver:
        return TraceObserver(inputs, caller)

    def _export(self, flat: _Flat, calls: Sequence[Call], axes: dynamic.Axes) -> Any:
        # New tensors, because export would take one that is passed twice for a single input.
        examples = [x for call in calls for x in examples_for(call, axes)]
        marked = (dynamic.markers(axes, len(examples)),) if axes else None
        attributes = [(vars(module), dict(vars(module))) for module in flat.modules()]
        try:
            with fx.traceback.preserve_node_meta():  # or the nodes would lose their source notes
                return torch.export.export(flat, (examples,), dynamic_shapes=marked, strict=False)
        except internals.ExportRefusal as refusal:
            dynamic.explain_fixed(axes, str(refusal))
            raise
        finally:
            for own, before in attributes:  # Export leaves copies of a module's lists and dicts.
                own.update(before)

    def _run(
        self, model: Callable[..., Any], call: Call, inputs: list[Tensor], known: KnownValues | None
    ) -> Run:
        reach, observer = self.reach, self._observer(inputs, inspect.currentframe())
        tensors = [inputs[call.aliases.get(number, number)] for number in range(len(inputs))]
        named = call.arguments.build(iter(tensors))
        args, kwargs = call.unpack(named)
        before = reach.read()
        try:
            with observer, known or nullcontext(), reach.recording():
                result = model(*args, **kwargs)
        except Exception as error:
            raise ModelFailed from error
        observer.read += known.read if known else ()
        after: list[Tensor] = []
        is_intact = flatten(named, after, "argument") == call.arguments
        if not is_intact or any(a is not b for a, b in zip(after, tensors, strict=True)):
            raise TensmithError(
                "the model changes a list, dict or object that it is given, "
                "which compiled code cannot do: let it return the new value instead"
            )
        outputs: list[Tensor] = []
        results = flatten(result, outputs, "result")
        writes, updates = effects.take_updates(reach, reach.writes(before), observer)
        described = effects.describe(reach, writes, outputs)
        outputs = [observer.current(x).clone() if updates else observer.current(x) for x in outputs]
        for old, new in updates:
            old.copy_(new)
        return Run(results, described, outputs, observer)


def _known_values(real: Mapping[str, Tensor], flat: _Flat) -> KnownValues:
    fakes = stand_ins.weights_of(flat).items()
    return KnownValues((x, real[path]) for path, x in fakes if internals.has_memory(real[path]))


def examples_for(call: Call, axes: dynamic.Axes) -> list[Tensor]:
    if call.strides:
        return [
            torch.empty_strided(x.shape, steps, dtype=x.dtype, device=call.device)
            for x, steps in zip(call.tensors, call.strides, strict=True)
        ]
    shapes = dynamic.traced_shapes(axes, call.tensors)
    pairs = zip(shapes, call.tensors, strict=True)
    return [torch.empty(shape, dtype=x.dtype, device=call.device) for shape, x in pairs]
