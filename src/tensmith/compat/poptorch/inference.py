"""PopTorch's `inferenceModel`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from tensmith.compat.poptorch.executor import Arguments, PoplarExecutor, joined
from tensmith.compat.poptorch.options import Options
from tensmith.compat.poptorch.replicas import Replicas
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.builds import Shared
from tensmith.frontends.torch.calling.function import CompiledFunction
from tensmith.frontends.torch.calls import bind
from tensmith.options import read_options


class InferenceExecutor(PoplarExecutor):
    _is_training = False

    def __init__(self, model: Callable[..., Any], options: Options | None) -> None:
        super().__init__(model, options)
        self._release()

    def _release(self) -> None:
        self._compiled = CompiledFunction(self.model, Shared(read_options()))
        self._replicas = Replicas(self.model, self._batching)

    def _build(self, micro_batch: Arguments) -> None:
        state = self._state_for(micro_batch)
        if self._batching.replicas == 1 or not state:
            return
        buffers = self.model.buffers() if isinstance(self.model, nn.Module) else ()
        if not set(map(id, state)) <= set(map(id, buffers)):
            raise TensmithError(
                "the model updates a tensor, of which each replica would need its own: "
                "make it a buffer of an nn.Module, or set replicationFactor(1)"
            )
        if self._batching.broadcasts_buffers:
            raise TensmithError(
                "the model updates a buffer, of which each replica would need its own: "
                "allow that with broadcastBuffers(False), or set replicationFactor(1)"
            )

    def _state_for(self, micro_batch: Arguments) -> Sequence[Tensor]:
        build = self._compiled._build_for(bind(self._signature, *micro_batch))
        return build.capture.boundary.state

    def _run(self, micro_batches: Sequence[Arguments]) -> Any:
        if self._batching.replicas > 1 and self._state_for(micro_batches[0]):
            self._build(micro_batches[0])  # A change to the model may have given it that state.
            with self._compiled._shared.lock:
                results = self._replicas.run(self._compiled, micro_batches)
            return joined(replace(self._batching, group_size=1), results)
        results = [self._compiled(*args, **kwargs) for args, kwargs in micro_batches]
        return joined(self._batching, results)


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> InferenceExecutor:
    return InferenceExecutor(model, options)
