"""Captures a model, so that what follows sees only tensors in, ATen operators, and tensors out."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from tensmith.core.origin import Problem
from tensmith.core.symbolic import evaluate
from tensmith.errors import TensmithError
from tensmith.frontends.torch import dynamic, internals, retracing
from tensmith.frontends.torch.boundary import Boundary, find_boundary
from tensmith.frontends.torch.calls import Call, bind, mixed_devices
from tensmith.frontends.torch.changes.effects import Replay
from tensmith.frontends.torch.changes.reach import Reach
from tensmith.frontends.torch.changes.rehearsal import check_after, settle
from tensmith.frontends.torch.changes.watch import Watch
from tensmith.frontends.torch.decompositions import decompositions
from tensmith.frontends.torch.size_one import doubt_about
from tensmith.frontends.torch.sizes import Range, Sizes, bounded
from tensmith.frontends.torch.trace_observer import writes_to_view_or_copy
from tensmith.frontends.torch.tracer import Trace, Tracer
from tensmith.frontends.torch.tracing import tracing, tracing_lock
from tensmith.frontends.torch.training import alias_idle_dropout, switch_off_training
from tensmith.frontends.torch.trees import Structure, flatten


@dataclass(frozen=True)
class Capture:
    boundary: Boundary
    arguments: Structure
    results: Structure
    sizes: Sizes
    problems: Sequence[Problem]
    watch: Watch
    device: torch.device  # of the arguments and the results
    replay: Replay = field(default_factory=Replay)  # It takes the outputs after the results.
    withholds: bool = False  # some of the model's writes, such as those that fill a cache
    depends_on_strides: bool = False  # of the arguments

    def without_replay(self) -> "Capture":
        """As it is saved, for a file has no Python objects to write to."""
        count = len(self.results.tensor_names)
        return replace(self, boundary=self.boundary.keeping(range(count)), replay=Replay())

    def with_state(self, state: Mapping[str, Tensor]) -> "Capture":
        """With these as its state, in this order, even where it only reads them."""
        boundary = self.boundary.with_state(state)
        for name, tensor in state.items():
            if any(internals.memory_of(x) == internals.memory_of(tensor) for x in self.watch.read):
                raise TensmithError(
                    f"an entry takes the value of {name} into Python, but it is state: "
                    "compute with the tensor instead"
                )
        sizes, given = self.sizes.own_copy(), len(boundary.inputs) - len(boundary.state)
        sizes.input_shapes = [
            *sizes.input_shapes[:given],
            *(tuple(x.shape) for x in boundary.state),
        ]
        return replace(
            self, boundary=boundary, sizes=sizes, watch=self.watch.with_state(state.values())
        )


def capture_model(
    model: Callable[..., Any],
    call: Call,
    axes: dynamic.Axes | None = None,
    earlier: Call | None = None,
    make_tracer: Callable[[Any], Tracer] = Tracer,
) -> Capture:
    """`earlier` is a call with other shapes or arguments, whose capture withholds writes."""
    with tracing_lock():
        tracer = make_tracer(model)
        try:
            trace = tracer.trace([call], axes)
        except TensmithError:
            _blame_devices(model, call)
            raise
        sizes = find_sizes(trace.boundary, lambda place, extent: (axes or {})[place].range)
        if earlier:
            check_after(tracer, earlier, call)
        settled = settle(tracer, call, trace)
        for lowest in sizes.lowest()[:1] if settled.withholds and axes else ():
            shapes = [[evaluate(n, lowest) for n in shape] for shape in sizes.input_shapes]
            check_after(tracer, call.without_data(shapes), call)
        seen, stored = trace.observer, (n for x in settled.replay.effects for n in x.outputs)
        boundary = trace.boundary.keeping([*range(trace.result_count), *stored])
        boundary = replace(boundary, reads_strides=boundary.reads_strides or seen.reads_offsets)
        tensors = _tensors_of(tracer.reach, trace)
        read = [*seen.read, *(seen.tensors.values() if seen.reads_values else ())]
        watch = Watch(tracer.reach, settled.ignored, tensors, boundary.state, read)
    return Capture(
        *(boundary, call.arguments, trace.results, sizes, trace.problems, watch, call.device),
        *(settled.replay, settled.withholds, seen.depends_on_strides),
    )


def _tensors_of(reach: Reach, trace: Trace) -> list[Tensor]:
    """The real tensors that the trace may have used."""
    owned = (x for module in reach.modules for x in internals.own_tensors(module))
    weights = (x for _, x in trace.boundary.weights.values() if isinstance(x, Tensor))
    return [*owned, *weights, *trace.observer.tensors.values()]


def _blame_devices(model: Callable[..., Any], call: Call) -> None:
    """The likely reason that tracing has failed, in plainer words than the tracer's."""
    owner = getattr(model, "__self__", model)
    for name, weight in owner.named_parameters() if isinstance(owner, nn.Module) else ():
        if weight.device != call.device and "cuda" in (weight.device.type, call.device.type):
            raise mixed_devices(f"the weight {name}", weight.device, "the input", call.device)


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
        private = retracing.with_graph(program)
        problems = switch_off_training(private.graph_module, "")
        alias_idle_dropout(private.graph_module)
        private = private.run_decompositions(decompositions())
    numbers = [list(map(int, tensors)) for tensors in (call.tensors, outputs)]
    boundary = find_boundary(private, "", call.arguments.tensor_names, *numbers)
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

    tables = program.state_dict, program.constants
    tensors = (x for table in tables for x in table.values() if isinstance(x, Tensor))
    watch = Watch(Reach(tables), {}, tensors, boundary.state)
    sizes = find_sizes(boundary, range_of)
    if any(d.low <= 1 for d in sizes.dimensions) and (doubt := doubt_about(program)):
        sizes.refuse_one(
            f"torch.export leaves out what a model does at a size of 1, and this program may lack "
            f"something, as {doubt}. Compile the model itself with dynamic_shapes, or export it at "
            "that size"
        )
    capture = Capture(boundary, call.arguments, results, sizes, problems, watch, given.device)
    return replace(capture, depends_on_strides=writes_to_view_or_copy(program.graph))


def find_sizes(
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
