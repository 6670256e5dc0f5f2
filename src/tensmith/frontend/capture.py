"""Runs torch.export, so that what follows sees only tensors in, ATen operators, and tensors out."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from tensmith.core.origin import Problem
from tensmith.errors import TensmithError
from tensmith.frontend import dynamic, internals
from tensmith.frontend.attributes import hidden_state
from tensmith.frontend.calls import Call, bind, mixed_devices, signature_of
from tensmith.frontend.decompositions import decompositions
from tensmith.frontend.sightings import Sightings
from tensmith.frontend.sizes import Range, Sizes, bounded
from tensmith.frontend.tracing import ModelFailed, tracing
from tensmith.frontend.training import switch_off_training
from tensmith.frontend.trees import Structure, flatten
from tensmith.frontend.watch import Watch


@dataclass(frozen=True)
class Boundary:
    """A functional graph, and what its ends stand for."""

    module: fx.GraphModule
    root: str  # the path of the user's model among the paths of the graph's modules
    inputs: Sequence[tuple[str, fx.Node]]  # the tensors of the arguments, and then the state
    state: Sequence[Tensor]  # the model's own tensors that it changes
    weights: Mapping[fx.Node, tuple[str, object]]  # and those that it does not, with their names
    outputs: Sequence[fx.Node]  # the tensors of the result, and then new values for inputs
    output_places: Sequence[int]  # where those are among the results of the graph
    updates: Sequence[int]  # which input each new value is for
    reads_strides: bool  # It has operators that see how the inputs lie in memory.


@dataclass(frozen=True)
class Capture:
    boundary: Boundary
    arguments: Structure
    results: Structure
    sizes: Sizes
    problems: Sequence[Problem]
    watch: Watch
    device: torch.device  # of the arguments and the results


class _Flat(nn.Module):
    """A model as a function from a list of tensors to a list of tensors."""

    def __init__(self, model: Callable[..., Any], call: Call, axes: dynamic.Axes) -> None:
        super().__init__()
        owner = getattr(model, "__self__", model)
        self.model = owner if isinstance(owner, nn.Module) else None
        self.sightings = Sightings()
        results: list[Structure] = []
        # A function, because export undoes changes to a module's lists.
        self.results: Callable[[], Structure] = results.pop

        def run(tensors: list[Tensor]) -> list[Tensor]:
            dynamic.declare(axes, tensors)
            for module in self.model.modules() if self.model is not None else ():
                self.sightings.attributes.note(module)
            named = call.arguments.build(iter(tensors))
            args, kwargs = call.unpack(named)
            try:
                with self.sightings.recording(inspect.currentframe()):
                    result = model(*args, **kwargs)
            except Exception as error:
                raise ModelFailed from error
            after: list[Tensor] = []
            is_intact = flatten(named, after, "argument") == call.arguments
            if not is_intact or any(a is not b for a, b in zip(after, tensors, strict=True)):
                raise TensmithError(
                    "the model changes a list, dict or object that it is given, "
                    "which compiled code cannot do: let it return the new value instead"
                )
            outputs: list[Tensor] = []
            results.append(flatten(result, outputs, "result"))
            return self.sightings.attributes.settle(outputs, self.sightings.tensors)

        self.run = run

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.run(tensors)


def capture_model(
    model: Callable[..., Any], call: Call, axes: dynamic.Axes | None = None
) -> Capture:
    try:
        capture, stashes = _capture(model, call, axes or {})
    except TensmithError:
        _blame_devices(model, call)
        raise
    if stashes and not capture.boundary.state and _remembers(model, call):
        raise hidden_state(" or ".join(stashes))
    return capture


def _blame_devices(model: Callable[..., Any], call: Call) -> None:
    """The likely reason that tracing has failed, in plainer words than the tracer's."""
    owner = getattr(model, "__self__", model)
    for name, weight in owner.named_parameters() if isinstance(owner, nn.Module) else ():
        if weight.device != call.device and "cuda" in (weight.device.type, call.device.type):
            raise mixed_devices(f"the weight {name}", weight.device, "the input", call.device)


def _remembers(model: Callable[..., Any], call: Call) -> bool:
    """Whether the results of a second call depend on the arguments of the first."""

    def twice(calls: list[list[Tensor]]) -> Any:
        for tensors in calls:
            args, kwargs = call.unpack(call.arguments.build(iter(tensors)))
            result = model(*args, **kwargs)
        return result

    examples = [torch.empty(x.shape, dtype=x.dtype, device=call.device) for x in call.tensors]
    boundary = _capture(twice, bind(signature_of(twice), [[examples] * 2], {}), {})[0].boundary
    needed = set(boundary.outputs[: len(boundary.outputs) - len(boundary.updates)])
    for node in reversed(boundary.module.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    return any(node in needed for _, node in boundary.inputs[: len(examples)])


def _capture(
    model: Callable[..., Any], call: Call, axes: dynamic.Axes
) -> tuple[Capture, list[str]]:
    """Also gives the attributes in which the model leaves tensors."""
    flat = _Flat(model, call, axes)
    with tracing(flat.parameters()):
        # New tensors, because export would take one that is passed twice for a single input.
        shapes = dynamic.traced_shapes(axes, call.tensors)
        examples = [
            torch.empty(n, dtype=x.dtype, device=call.device)
            for n, x in zip(shapes, call.tensors, strict=True)
        ]
        marked = (dynamic.markers(axes, len(examples)),) if axes else None
        try:
            with fx.traceback.preserve_node_meta():  # or the nodes would lose their source notes
                program = torch.export.export(
                    flat, (examples,), dynamic_shapes=marked, strict=False
                )
        except internals.ExportRefusal as refusal:
            dynamic.explain_fixed(axes, str(refusal))
            raise
        problems = switch_off_training(program.graph_module, "model")
        program = program.run_decompositions(decompositions())
    outputs = range(len(program.graph_signature.user_outputs))
    boundary = _find_boundary(program, "model", call.arguments, range(len(examples)), outputs)
    sizes = _find_sizes(boundary, lambda place, extent: axes[place].range)
    seen = flat.sightings
    modules = [*flat.children(), *seen.attributes.before]
    watch = Watch(modules, seen.tensors.values(), state=boundary.state, decides=seen.reads_values)
    capture = Capture(boundary, call.arguments, flat.results(), sizes, problems, watch, call.device)
    return capture, seen.attributes.stashes


def signature_of_program(program: ExportedProgram) -> Signature:
    args, kwargs = _numbered_arguments(program)
    recorded = program.module_call_graph[0].signature
    names = (recorded.forward_arg_names if recorded else None) or []
    names = [*names[: len(args)], *(f"args_{n}" for n in range(len(names), len(args))), *kwargs]
    return Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def capture_program(program: ExportedProgram, given: Call) -> Capture:
    call = bind(signature_of_program(program), *_numbered_arguments(program))
    if given.arguments != call.arguments:
        expected, got = (x.arguments.build(itertools.repeat("<tensor>")) for x in (call, given))
        raise TensmithError(f"the program was exported for the arguments {expected}, but got {got}")
    specs = program.graph_signature.output_specs
    leaves = _numbered([spec.arg for spec in specs if spec.kind is OutputKind.USER_OUTPUT])
    outputs: list[Tensor] = []
    results = flatten(program.call_spec.out_spec.unflatten(leaves), outputs, "result")
    with tracing(program.parameters()):
        private = internals.with_own_graph(program)
        problems = switch_off_training(private.graph_module, "")
        private = private.run_decompositions(decompositions())
    numbers = [list(map(int, tensors)) for tensors in (call.tensors, outputs)]
    boundary = _find_boundary(private, "", call.arguments, *numbers)
    for name, node in boundary.inputs:
        traced = node.meta["val"]
        is_moved = isinstance(traced, Tensor) and traced.ndim and traced.device != given.device
        if is_moved and "cuda" in (traced.device.type, given.device.type):
            raise TensmithError(
                f"the program was exported with {name} on {traced.device}, "
                f"but the arguments are on {given.device}"
            )

    def range_of(place: tuple[int, int], extent: torch.SymInt) -> Range:
        known = private.range_constraints.get(internals.expression_of(extent))
        low, high = (known.lower, known.upper) if known else internals.bounds_of(extent)
        return Range(f"{boundary.inputs[place[0]][0]}_{place[1]}", max(1, int(low)), bounded(high))

    watch = Watch((), (), (program.state_dict, program.constants), boundary.state)
    sizes = _find_sizes(boundary, range_of)
    return Capture(boundary, call.arguments, results, sizes, problems, watch, given.device)


def _find_boundary(
    program: ExportedProgram,
    root: str,
    arguments: Structure,
    input_numbers: Sequence[int],
    output_numbers: Sequence[int],
) -> Boundary:
    """The numbers give each tensor's place among the program's own inputs or outputs."""
    signature, stored = program.graph_signature, {**program.constants, **program.state_dict}
    placeholders = program.graph.find_nodes(op="placeholder")
    given, by_target = [], {}
    weights: dict[fx.Node, tuple[str, Any]] = {}
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        by_target[spec.target or node.name] = node
        if spec.kind is InputKind.USER_INPUT:
            given.append(node)
        else:
            weights[node] = str(spec.target).removeprefix(f"{root}."), stored.get(spec.target or "")
    names = arguments.tensor_names("")
    inputs = [(name, given[number]) for name, number in zip(names, input_numbers, strict=True)]
    values: Any = program.graph.output_node().args[0]
    results, new_values, updates, state = [], [], [], []
    for place, output in enumerate(signature.output_specs):
        if output.kind is OutputKind.USER_OUTPUT:
            results.append(place)
        elif output.kind is not OutputKind.TOKEN:
            changed = by_target[str(output.target)]
            if changed in weights:
                name, tensor = weights.pop(changed)
                inputs.append((name, changed))
                state.append(tensor)
            new_values.append(place)
            updates.append([node for _, node in inputs].index(changed))
    places = [*(results[number] for number in output_numbers), *new_values]
    outputs, is_strided = [values[place] for place in places], reads_strides(program.graph)
    return Boundary(
        program.graph_module, root, inputs, state, weights, outputs, places, updates, is_strided
    )


def reads_strides(graph: fx.Graph) -> bool:
    return any("as_strided" in str(node.target) for node in graph.nodes)


def _find_sizes(
    boundary: Boundary, range_of: Callable[[tuple[int, int], torch.SymInt], Range]
) -> Sizes:
    examples = [node.meta["val"] for _, node in boundary.inputs]
    for (name, _), example in zip(boundary.inputs, examples, strict=True):
        if not isinstance(example, Tensor):
            raise TensmithError(f"argument {name} is a number that varies: pass it as a tensor")
    ranges = {
        (number, axis): range_of((number, axis), extent)
        for number, example in enumerate(examples)
        for axis, extent in enumerate(example.shape)
        if isinstance(extent, torch.SymInt)
    }
    return Sizes(examples, ranges)


def _numbered_arguments(program: ExportedProgram) -> tuple[Sequence[Any], dict[str, Any]]:
    specs = program.graph_signature.input_specs
    leaves = _numbered([spec.arg for spec in specs if spec.kind is InputKind.USER_INPUT])
    args, kwargs = program.call_spec.in_spec.unflatten(leaves)
    return args, kwargs


def _numbered(leaves: Sequence[object]) -> list[object]:
    """Constants as they are, and for each other leaf a tensor that holds its position."""
    return [
        leaf.value if isinstance(leaf, ConstantArgument) else torch.tensor(position)
        for position, leaf in enumerate(leaves)
    ]
