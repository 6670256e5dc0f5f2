"""A module that is compiled for several of its methods, over one set of weights and one state."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from tensmith import pipeline
from tensmith.core.trees import FORWARD
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.builds import Shared
from tensmith.frontends.torch.calling.function import CompiledFunction, examples
from tensmith.frontends.torch.calling.model import CompiledModel
from tensmith.frontends.torch.calls import bind
from tensmith.frontends.torch.program import CapturedEntry, import_program
from tensmith.frontends.torch.tracing import tracing_lock
from tensmith.frontends.torch.user_passes import apply_passes
from tensmith.options import Options
from tensmith.runtime.artifact import Entries, choose_entry
from tensmith.runtime.observing import unobserved


class CompiledEntries(CompiledModel):
    def __init__(self, model: object, options: Options, given: object, dynamic_shapes: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TensmithError("entries are a module's methods, so the model must be an nn.Module")
        if not (isinstance(given, Mapping) and given):
            raise TensmithError(
                "entries must be a dict from methods' names to their example inputs"
            )
        shapes = {} if dynamic_shapes is None else dynamic_shapes
        if not (isinstance(shapes, Mapping) and shapes.keys() <= given.keys()):
            raise TensmithError("with entries, dynamic_shapes must be a dict by their names")
        self._shared = shared = Shared(options, self._calibrate)
        self._entries, self._calls = Entries[CompiledFunction](), {}
        for name, example in given.items():
            entry = CompiledFunction(_method(model, name), shared, shapes.get(name), name)
            both = (None, example) if isinstance(example, Mapping) else (example, None)
            self._entries[name], self._calls[name] = entry, bind(entry._signature, *examples(*both))
        options.target.check_tools()
        with tracing_lock(), unobserved():
            # Every entry is traced before any is built, for what one updates is state to all.
            for name, entry in self._entries.items():
                entry._builds.traced_ahead = capture = entry._trace(self._calls[name])
                shared.with_state(capture)
            for name, entry in self._entries.items():
                entry._build_example(self._calls[name])
        self._calls = {name: call.without_data() for name, call in self._calls.items()}

    @property
    def entries(self) -> Mapping[str, CompiledFunction]:
        return Entries(self._entries)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._entries[choose_entry(self._entries)](*args, **kwargs)

    def _calibrate(self) -> None:
        """On all entries together, for the state passes from one to another."""
        options, captured = self._shared.options, []
        traces = {
            name: self._shared.with_state(x._trace(self._calls[name]))
            for name, x in self._entries.items()
        }
        for name, entry in self._entries.items():
            capture = self._shared.with_state(traces[name]).without_replay()
            call = self._calls[name].without_data()
            captured.append(
                CapturedEntry(name, entry.__wrapped__, call, apply_passes(capture, options.passes))
            )
        pipeline.calibrate(import_program(captured, options), options)


def _method(model: nn.Module, name: object) -> Any:
    method = getattr(model, name, None) if isinstance(name, str) else None
    if not (inspect.ismethod(method) and method.__self__ is model) and name != FORWARD:
        raise TensmithError(f"the entry {name!r} is not a method of {type(model).__name__}")
    return model if name == FORWARD else method
