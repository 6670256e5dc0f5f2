"""`torch.compile(model, backend="tensmith")`. Dynamo finds it through an entry point."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from tensmith.core.forking import fork_safe
from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError
from tensmith.frontends.torch import fast_paths, internals, retracing
from tensmith.frontends.torch.autograd.decompositions import training_decompositions
from tensmith.frontends.torch.autograd.parts import Part
from tensmith.frontends.torch.calling.aliases import Aliases
from tensmith.frontends.torch.calling.builds import KEPT_BUILDS, Shared
from tensmith.frontends.torch.calling.function import CompiledFunction
from tensmith.frontends.torch.calls import bind
from tensmith.frontends.torch.problems import SOURCE_NOTE, TRAINING_NOTE, origin_of
from tensmith.frontends.torch.user_passes import PassFailed
from tensmith.options import KEYWORDS, read_options
from tensmith.targets.cpu.pipeline import CpuTarget

# These need the whole model, of which Dynamo gives one graph at a time.
_NOT_HERE = ("calibration", "keep_float", "max_error", "io", "delegate", "require_full_delegation")
_OPTIONS = [name for name in KEYWORDS if name not in _NOT_HERE]


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's settings, and has no counterpart here."""
    if unknown := [name for name in options or () if name not in _OPTIONS]:
        raise TensmithError(f"there is no option {unknown[0]!r}; there are {', '.join(_OPTIONS)}")
    settings = {"fallback": True, **(options or {})}
    read = read_options(**settings)  # so that a mistake shows even where nothing is built
    fast_paths.restore_in(graph)
    _note_sources(graph)
    values = internals.tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    is_on_cpu = all(x.is_cpu for x in values if isinstance(x, Tensor))
    # Dynamo makes another graph when gradients or autocast are turned on or off.
    if not (_needs_gradients(graph) or (is_on_cpu and torch.is_autocast_enabled("cpu"))):
        return _Runner(graph, example_inputs, settings)
    if not is_on_cpu or not isinstance(read.target, CpuTarget):
        _give_up(settings, TensmithError("it needs gradients, and only a CPU's code has those"))
        return graph.forward
    # The weights are read as they are at each call, so there are none to quantise.
    read = read_options(**{name: x for name, x in settings.items() if name != "precision"})
    make = partial(Part, options=read, give_up=partial(_give_up, settings))
    return retracing.through_aot_autograd(graph, example_inputs, make, training_decompositions())


def _needs_gradients(graph: fx.GraphModule) -> bool:
    nodes = [node for node in graph.graph.nodes if node.op != "placeholder"]
    values = internals.tree_leaves([node.meta.get("example_value") for node in nodes])
    results = internals.tree_leaves(graph.graph.output_node().args)
    examples = [node.meta.get("example_value") for node in results if isinstance(node, fx.Node)]
    return any(isinstance(x, Tensor) and x.grad_fn is not None for x in values) or any(
        isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled() for x in examples
    )


def _note_sources(graph: fx.GraphModule) -> None:
    # Dynamo has inlined the modules, but has a guard on each mode that the code has read.
    is_training = any(x.training for x in internals.modules_guarded_on("training"))
    for node in graph.graph.nodes:
        origin = origin_of(node, "")
        source = origin.file, origin.line, internals.path_of_source(origin.module)
        node.meta["custom"] = {SOURCE_NOTE: source, TRAINING_NOTE: is_training}


def _give_up(settings: Mapping[str, Any], error: TensmithError) -> None:
    if not settings["fallback"] or isinstance(error, PassFailed):
        raise error
    passes = ", without your passes" * bool(settings.get("passes"))
    warn_caller(f"a graph runs in PyTorch{passes}, because {error}")


class _Bound(nn.Module):
    """Dynamo's graph with the model's own tensors as weights, and not as inputs."""

    def __init__(self, runner: "_Runner", arguments: Sequence[Any]) -> None:
        super().__init__()
        self.runner = runner
        for number in runner.weights:
            register = self.register_buffer
            if isinstance(arguments[number], nn.Parameter):
                register = self.register_parameter  # type: ignore[assignment]
            register(runner.names[number], arguments[number])

    def forward(self, given: list[Any]) -> Any:
        runner = self.runner
        values = dict(zip(runner.given, given, strict=True))
        values |= {number: getattr(self, runner.names[number]) for number in runner.weights}
        values |= {number: values[of].shape[axis] for number, (of, axis) in runner.sizes.items()}
        return runner.aliases.compute([values[number] for number in range(len(values))])


class _Runner:
    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], settings: dict[str, Any]
    ) -> None:
        self.graph, self.settings = graph, settings
        inputs = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta.get("example_value") for node in inputs]
        self.names = [node.name for node in inputs]
        self.weights = [
            number
            for number, (node, x) in enumerate(zip(inputs, examples, strict=True))
            if isinstance(x, nn.Parameter)
            or (isinstance(x, Tensor) and internals.is_model_tensor(node))
        ]
        axes = {
            number: [axis for axis, n in enumerate(x.shape) if isinstance(n, torch.SymInt)]
            for number, x in enumerate(traced)
            if isinstance(x, Tensor)
        }
        places = {str(traced[n].shape[axis]): (n, axis) for n in axes for axis in axes[n]}
        # Inputs that only repeat the extent of a tensor.
        self.sizes = {
            number: places[str(x)]
            for number, x in enumerate(traced)
            if isinstance(x, torch.SymInt) and str(x) in places
        }
        self.given = [n for n in range(len(inputs)) if n not in {*self.weights, *self.sizes}]
        marked = [dict.fromkeys(axes.get(n, ()), Dim.AUTO) or None for n in self.given]
        self.dynamic_shapes = (marked,) if any(marked) else None
        self.aliases = Aliases(graph)
        self.models: dict[tuple[int, ...], CompiledFunction] = {}  # A graph may serve many.
        self.gave_up = False
        self.lock = fork_safe(threading.Lock())

    def __call__(self, *arguments: Any) -> Any:
        if self.gave_up:
            return self.graph.forward(*arguments)
        model, given = self._model_for(arguments), [arguments[number] for number in self.given]
        try:
            self.aliases.check()
            call = bind(model._signature, (given,), {})
            if torch.is_autocast_enabled(call.device.type):
                raise TensmithError("autocast is on, and would change the types of the results")
            build = model._serving(call)
        except TensmithError as error:
            _give_up(self.settings, error)
            self.gave_up = True
            return self.graph.forward(*arguments)
        return self.aliases.restore(arguments, model._run(build, call))

    def _model_for(self, arguments: Sequence[Any]) -> CompiledFunction:
        key = tuple(map(id, map(arguments.__getitem__, self.weights)))
        if model := self.models.get(key):
            return model
        with self.lock:
            if len(self.models) == KEPT_BUILDS:
                del self.models[next(iter(self.models))]
            bound = _Bound(self, arguments)
            model = CompiledFunction(
                bound.forward, Shared(read_options(**self.settings)), self.dynamic_shapes
            )
            return self.models.setdefault(key, model)
