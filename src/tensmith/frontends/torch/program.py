"""Makes a `Program` of a model's captured entry points."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from tensmith.core.dtypes import Array
from tensmith.core.shapes import LARGEST_EXTENT
from tensmith.core.symbolic import Symbol
from tensmith.frontends.torch.calls import Call, is_ordinary
from tensmith.frontends.torch.capture import Capture, capture_model
from tensmith.frontends.torch.dtypes import to_array, to_tensor
from tensmith.frontends.torch.dynamic import Axis
from tensmith.frontends.torch.importer import import_graph
from tensmith.frontends.torch.sizes import Range
from tensmith.frontends.torch.user_passes import apply_passes
from tensmith.frontends.torch.weights import NamedWeights
from tensmith.graph.ir import Graph
from tensmith.graph.program import Entry, Example, Program
from tensmith.options import Options

Model = Callable[..., Any] | ExportedProgram


@dataclasses.dataclass(frozen=True)
class CapturedEntry:
    name: str
    model: Model
    call: Call  # without its data
    capture: Capture  # after the user's passes
    distrusted: Sequence[Mapping[Symbol, int]] = ()  # see `Sizes.conditions`


def import_program(
    captured: Sequence[CapturedEntry], options: Options, weights: NamedWeights | None = None
) -> Program:
    weights = weights or NamedWeights()
    state = {
        name: functools.partial(to_array, tensor)
        for x in captured
        for name, tensor in x.capture.boundary.named_state.items()
    }
    return Program(
        {x.name: _import_entry(x, options, weights) for x in captured}, weights.by_name, state
    )


def _import_entry(captured: CapturedEntry, options: Options, weights: NamedWeights) -> Entry:
    capture, call, boundary = captured.capture, captured.call, captured.capture.boundary
    names = [name or "output" for name in capture.results.tensor_names]
    names = [f"output.{name}" if name[0].isdigit() else name for name in names]
    stored = len(boundary.outputs) - len(boundary.updates) - len(names)
    names += [f"stored.{number}" for number in range(stored)]
    is_exported = isinstance(captured.model, ExportedProgram)
    retrace = None if is_exported else functools.partial(_retrace, captured, options)
    return Entry(
        import_graph(capture, captured.distrusted, weights, options.target),
        call.tree(),
        capture.results.tree(),
        names,
        captured.name,
        list(boundary.named_state),
        boundary.updates,
        Example([tuple(x.shape) for x in call.tensors], call.order, _as_array, retrace),
    )


def _as_array(value: object) -> object:
    return to_array(value) if isinstance(value, Tensor) and is_ordinary(value) else value


def _retrace(captured: CapturedEntry, options: Options, arrays: Sequence[Array]) -> Graph:
    """For other shapes. Where the target allows, the axes that differ may vary further."""
    assert callable(captured.model)
    tensors, call, own = list(map(to_tensor, arrays)), captured.call, captured.capture
    axes = {
        (number, axis): Axis(Range(f"size_{number}_{axis}", 1, LARGEST_EXTENT), "", True)
        for number, (tensor, example) in enumerate(zip(tensors, call.tensors, strict=True))
        for axis, extent in enumerate(tensor.shape)
        if 1 < extent != example.shape[axis] and options.target.has_dynamic_sizes
    }
    call = dataclasses.replace(call, tensors=tensors, strides=())
    capture = capture_model(captured.model, call, axes)
    if list(capture.boundary.named_state) != list(state := own.boundary.named_state):
        capture = capture.with_state(state)
    capture = capture if own.replay.effects else capture.without_replay()
    return import_graph(apply_passes(capture, options.passes))
