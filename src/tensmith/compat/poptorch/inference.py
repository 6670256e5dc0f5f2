"""PopTorch's `inferenceModel`."""

from collections.abc import Callable, Sequence
from typing import Any

from tensmith.compat.poptorch.executor import Arguments, PoplarExecutor, joined
from tensmith.compat.poptorch.options import Options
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

    def _build(self, micro_batch: Arguments) -> None:
        build = self._compiled._build_for(bind(self._signature, *micro_batch))
        if self._batching.replicas > 1 and build.capture.boundary.state:
            raise TensmithError(
                "the model updates a buffer, of which each replica would need its own: "
                "set replicationFactor(1), or give each stream of data a copy of the model"
            )

    def _run(self, micro_batches: Sequence[Arguments]) -> Any:
        if self._batching.replicas > 1:  # A change to the model may have given it state.
            self._build(micro_batches[0])
        results = [self._compiled(*args, **kwargs) for args, kwargs in micro_batches]
        return joined(self._batching, results)


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> InferenceExecutor:
    return InferenceExecutor(model, options)
