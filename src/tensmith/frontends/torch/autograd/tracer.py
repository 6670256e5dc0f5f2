"""Traces a model below autograd, where a backward pass is ATen operators like any others.

torch.export stays above it, and would inline a custom `autograd.Function` without its backward.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn

from tensmith.core.origin import backward_of
from tensmith.frontends.torch import dynamic, internals, retracing, stand_ins
from tensmith.frontends.torch.autograd.decompositions import training_decompositions
from tensmith.frontends.torch.boundary import Boundary, reads_strides
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.changes import effects
from tensmith.frontends.torch.draws import after_reseeding
from tensmith.frontends.torch.examples import attribute_of
from tensmith.frontends.torch.fast_paths import as_in_eager
from tensmith.frontends.torch.problems import SOURCE_NOTE
from tensmith.frontends.torch.trace_observer import TraceObserver
from tensmith.frontends.torch.tracer import Run, Trace, Tracer, examples_for
from tensmith.frontends.torch.tracing import tracing

Notes = dict[str, Any]
Weights = Mapping[str, Tensor]
StandIn = Callable[[Tensor], Tensor]  # for a real tensor, while it is traced


@dataclass(frozen=True)
class Epilogue:
    """What follows each call of the model, and the further tensors that it works on."""

    run: Callable[[Any, "Backward", StandIn], None]  # It gets the model's result.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    watching: Callable[[], AbstractContextManager[Any]] = nullcontext  # around the model's call


class Backward:
    """Gives each operator of a backward pass the module and the line of its forward one."""

    def __init__(self, model: object) -> None:
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        self.paths: dict[int, str] = {id(module): path for path, module in modules}
        self._numbers: list[int] = []  # from which autograd's nodes are of each of
        self._notes: list[Notes] = []

    def note(self, notes: Notes) -> None:
        self._numbers.append(internals.next_autograd_number())
        self._notes.append(notes)

    def __call__(
        self,
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        seeds: Sequence[Tensor] | None = None,
    ) -> Sequence[Tensor | None]:
        pending, seen = [x.grad_fn for x in results], set[Any]()
        for node in pending:
            if node is not None and node not in seen:
                seen.add(node)
                node.register_prehook(partial(self._enter, internals.autograd_number(node)))
                pending += (earlier for earlier, _ in node.next_functions)
        with fx.traceback.annotate({}), torch.autocast("cpu", enabled=False):
            return torch.autograd.grad(results, inputs, seeds, allow_unused=True)

    def _enter(self, number: int, _: Any) -> None:
        if place := bisect.bisect_right(self._numbers, number):
            file, line, path = (notes := self._notes[place - 1])[SOURCE_NOTE]
            source = file, line, backward_of(path)
            fx.traceback.get_current_meta()["custom"] = notes | {SOURCE_NOTE: source}


class _Observer(TraceObserver):
    def __init__(
        self, backward: Backward, inputs: Sequence[Tensor], caller: FrameType | None
    ) -> None:
        super().__init__(inputs, caller)
        self._backward = backward

    def _respelled(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What inference keeps whole for its own rules has no derivative."""
        return func

    def _path_of(self, module: nn.Module | None) -> str:
        return self._backward.paths.get(id(module), "")

    def _notes(self) -> Notes:
        self._backward.note(notes := super()._notes())
        return notes


class GradientTracer(Tracer):
    """With an epilogue, all weights are state: their own memory is read, and not a packed copy."""

    def __init__(
        self,
        model: Callable[..., Any],
        epilogue: Epilogue | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        super().__init__(model)
        self._epilogue, self._autocast = epilogue, autocast
        self._owner: Any = getattr(model, "__self__", model)
        self._backward = Backward(self._owner)

    def _observer(self, inputs: Sequence[Tensor], caller: FrameType | None) -> TraceObserver:
        return _Observer(self._backward, inputs, caller)

    @contextmanager
    def _with_fakes(self, weights: Weights, fakes: Weights) -> Iterator[Callable[..., Any]]:
        with ExitStack() as stack:
            if weights:
                own = {name: fakes[name] for name in weights}
                stack.enter_context(internals.with_weights(self._owner, own))
            model = stack.enter_context(as_in_eager(self._model))
            self.reach.reread()
            stack.callback(effects.clear_faked_caches, self.reach)
            stack.callback(self.reach.restore)
            if weights:
                stack.enter_context(stand_ins.with_attributes(weights, self._owner))
            yield model

    def _trace(
        self, calls: Sequence[Call], axes: dynamic.Axes, between: Callable[[], None]
    ) -> Trace:
        weights = stand_ins.weights_of(self._owner) if self._epilogue else {}
        state = weights | dict(self._epilogue.tensors if self._epilogue else {})
        examples, runs = [x for call in calls for x in examples_for(call, axes)], list[Run]()
        varying = [{axis for n, axis in axes if n == number} for number in range(len(examples))]

        def run_all(tensors: list[Tensor]) -> list[Tensor]:
            dynamic.declare(axes, tensors)
            fakes = dict(zip(state, tensors[len(examples) :], strict=True))
            by_id, remaining = {id(x): fakes[name] for name, x in state.items()}, iter(tensors)
            with self._with_fakes(weights, fakes) as model:
                for call in calls:
                    if runs:
                        between()
                    inputs = [next(remaining) for _ in call.tensors]
                    autocast = torch.autocast("cpu", self._autocast, bool(self._autocast), False)
                    with autocast, self._epilogue.watching() if self._epilogue else nullcontext():
                        runs.append(run := self._run(model, call, inputs, None))
                    if self._epilogue:
                        result = run.results.build(iter(run.outputs))
                        self._epilogue.run(result, self._backward, lambda x: by_id[id(x)])
            return list(runs[-1].outputs)

        with ExitStack() as stack:
            stack.callback(self.reach.reread)
            stack.enter_context(tracing(()))
            stack.enter_context(torch.enable_grad())
            # oneDNN's recurrent layers would be one operator, whose backward does not decompose.
            stack.enter_context(torch.backends.mkldnn.flags(False, None, None, None))
            stack.enter_context(torch.backends.nnpack.flags(False))  # Its choice guards the batch.
            mode, fakes = retracing.symbolic_inputs(
                [*examples, *state.values()], [*varying, *[()] * len(state)]
            )
            module, changed = retracing.trace_below_autograd(
                run_all, mode, fakes, training_decompositions()
            )
            stand_ins.check_classes(weights, self.reach)
        names = [name for call in calls for name in call.arguments.tensor_names]
        last, earlier = runs[-1], [effect.write for run in runs[:-1] for effect in run.effects]
        problems = after_reseeding(module, "") if self.reach.reseeds else []
        boundary = boundary_of(module, names, state, changed)
        return Trace(boundary, last.results, last.effects, last.observer, problems, earlier)


def boundary_of(
    module: fx.GraphModule,
    names: Iterable[str],
    state: Mapping[str, Tensor],
    updates: Sequence[int] = (),
) -> Boundary:
    """Of a graph whose inputs are the arguments and then the state. It holds its own constants."""
    graph = module.graph
    inputs = list(zip([*names, *state], graph.find_nodes(op="placeholder"), strict=True))
    held = ((x, attribute_of(x)) for x in graph.find_nodes(op="get_attr"))
    weights = {node: (str(node.target), x) for node, x in held if isinstance(x, Tensor)}
    outputs = internals.tree_leaves(graph.output_node().args[0])
    places = range(len(outputs))
    return Boundary(
        module,
        "",
        inputs,
        [*state.values()],
        weights,
        outputs,
        places,
        updates,
        reads_strides(graph),
    )
