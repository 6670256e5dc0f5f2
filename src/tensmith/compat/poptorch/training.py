"""PopTorch's `trainingModel`, on a `TrainStep` that takes one micro-batch at a time.

Replicas run in turn, so to the step they are further turns of gradient accumulation.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tensmith.compat.batching import OutputMode
from tensmith.compat.poptorch import optim
from tensmith.compat.poptorch.device_optimizer import DeviceOptimizer
from tensmith.compat.poptorch.executor import Arguments, PoplarExecutor, joined
from tensmith.compat.poptorch.losses import FinalLoss
from tensmith.compat.poptorch.options import Options
from tensmith.compat.poptorch.replicas import Replicas
from tensmith.core.forking import fork_safe
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.autograd.step import Regime, TrainStep
from tensmith.options import read_options

_DEFAULT_RATE = 0.01


class TrainingExecutor(PoplarExecutor):
    _is_training = True

    def __init__(
        self,
        model: nn.Module | PoplarExecutor,
        options: Options | None,
        optimizer: torch.optim.Optimizer | None,
    ) -> None:
        super().__init__(model, options)
        if not isinstance(self.model, nn.Module):
            got = type(self.model).__name__
            raise TensmithError(f"trainingModel needs an nn.Module, got {got}")
        if not list(self.model.parameters()):
            raise TensmithError("trainingModel needs a model that has parameters")
        if optimizer is None:
            optimizer = optim.SGD(self.model.parameters(), lr=_DEFAULT_RATE)
        if self._batching.mode is OutputMode.Default:
            self._batching = replace(self._batching, mode=OutputMode.Final)
        self._optimizer = DeviceOptimizer(optimizer)
        self._lock = fork_safe(threading.RLock())
        self._release()

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """As in PopTorch, a change to an optimiser's settings counts only from this call."""
        with self._lock:
            self._optimizer.take(optimizer)

    def _saved_optimizer(self) -> torch.optim.Optimizer:
        return self._optimizer.source

    def _release(self) -> None:
        self._latest: tuple[Regime, TrainStep] | None = None
        self._replicas = Replicas(self.model, self._batching)

    def _build(self, micro_batch: Arguments) -> None:
        with self._lock:
            self._step().build(*micro_batch)

    def _run(self, micro_batches: Sequence[Arguments]) -> Any:
        with self._lock:
            step = self._step()
            try:
                results = self._replicas.run(step, micro_batches)
            except BaseException:
                step.discard_gradients()  # or the next call would update in mid-iteration
                raise
            internals.note_step(self._optimizer.source)
        return joined(replace(self._batching, group_size=1), results)

    def _step(self) -> TrainStep:
        self._optimizer.follow_checkpoint()
        regime = Regime(
            self._optimizer.max_grad_norm,
            self._batching.accumulation * self._batching.replicas,
            averages=self._batching.averages,
            loss_scale=self._optimizer.loss_scale,
        )
        if self._latest is None or self._latest[0] != regime:
            step = TrainStep(self.model, self._optimizer, regime, read_options(), None, FinalLoss())
            self._latest = regime, step
        return self._latest[1]


def trainingModel(
    model: nn.Module | PoplarExecutor,
    options: Options | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> TrainingExecutor:
    return TrainingExecutor(model, options, optimizer)
