"""PopTorch's inference interface, running on the CPU.

import tensmith.compat.poptorch as poptorch
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from tensmith.compat.batching import Batching, CommGroupType, OutputMode
from tensmith.compat.poptorch_options import Options
from tensmith.core.hooks import register_post_compile_hook as registerPostCompileHook
from tensmith.core.hooks import register_pre_compile_hook as registerPreCompileHook
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.builds import Shared
from tensmith.frontends.torch.calling.function import CompiledFunction
from tensmith.frontends.torch.calls import Call, bind, signature_of
from tensmith.frontends.torch.trees import flatten
from tensmith.options import read_options

__all__ = [
    "AnchorMode",
    "CommGroupType",
    "Options",
    "OutputMode",
    "inferenceModel",
    "registerPostCompileHook",
    "registerPreCompileHook",
]

AnchorMode = OutputMode  # its name in PopTorch's earlier releases


class _Executor:
    """A model that is built once, for one set of shapes. Other attributes are the model's."""

    def __init__(self, model: Callable[..., Any], batching: Batching) -> None:
        self.model, self._batching = model, batching
        self._compiled = CompiledFunction(model, Shared(read_options()))
        self._signature = signature_of(model)
        self._inputs: dict[str, str] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.compile(*args, **kwargs)
        if self._batching.iterations == self._batching.replicas == 1:
            return self._compiled(*args, **kwargs)
        structures, results = set(), list[list[Tensor]]()
        for micro_args, micro_kwargs in self._micro_batches(bind(self._signature, args, kwargs)):
            results.append([])
            result = self._compiled(*micro_args, **micro_kwargs)
            structures.add(flatten(result, results[-1], "result"))
        if len(structures) > 1:
            raise TensmithError(
                "the micro-batches of a call give results that differ in more than their tensors: "
                "return what changes as a tensor"
            )
        return structures.pop().build(map(self._batching.join, zip(*results, strict=True)))

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.model, name)

    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        call = bind(self._signature, args, kwargs)
        inputs = {
            name: f"shape {tuple(tensor.shape)} and dtype {tensor.dtype}"
            for name, tensor in zip(call.arguments.tensor_names, call.tensors, strict=True)
        }
        built = inputs if self._inputs is None else self._inputs
        for name in built | inputs:
            if built.get(name) != inputs.get(name):
                raise TensmithError(
                    f"argument {name}: the model was compiled for "
                    f"{built.get(name, 'no tensor')}, but got {inputs.get(name, 'none')}. "
                    "Use tensmith.compile for a model whose inputs change."
                )
        has_replicas = self._batching.replicas > 1
        if self._inputs is None or has_replicas:  # A change to the model may give it state.
            build = self._compiled._build_for(
                bind(self._signature, *next(self._micro_batches(call)))
            )
            if has_replicas and build.capture.boundary.state:
                raise TensmithError(
                    "the model updates a buffer, of which each replica would need its own: "
                    "set replicationFactor(1), or give each stream of data a copy of the model"
                )
        self._inputs = inputs

    def isCompiled(self) -> bool:
        return self._inputs is not None

    def copyWeightsToDevice(self) -> None:
        """There is nothing to copy: a write to a weight counts from the next call."""

    def _micro_batches(self, call: Call) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        for tensors in self._batching.split(call.arguments.tensor_names, call.tensors):
            yield call.unpack(call.arguments.build(iter(tensors)))


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> _Executor:
    if not isinstance(options, Options | None):
        raise TensmithError(f"options must be an Options, got {type(options).__name__}")
    return _Executor(model, Batching() if options is None else options._use())
