"""`tensmith.train_step`: forward, backward and update in one call. See docs/training.md."""

import json
import math
import numbers
import os
import threading
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn, optim

from tensmith.core.forking import fork_safe
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.autograd.optimizers import Update, kind_of, structure_of
from tensmith.frontends.torch.autograd.tracer import Backward, Epilogue, GradientTracer, StandIn
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calling.builds import Shared
from tensmith.frontends.torch.calling.function import CompiledFunction, examples
from tensmith.frontends.torch.calls import bind
from tensmith.frontends.torch.problems import SOURCE_NOTE
from tensmith.frontends.torch.stand_ins import weights_of
from tensmith.options import Options
from tensmith.runtime.artifact import WEIGHTS, Artifact
from tensmith.runtime.manifest import Step


@dataclass(frozen=True)
class Regime:
    """What happens to gradients between the backward pass and the optimiser."""

    max_grad_norm: float | None = None
    accumulation_steps: int = 1
    autocast: torch.dtype | None = None
    averages: bool = True  # the gradients that it accumulates, or else sums them
    loss_scale: float = 1.0  # for the backward pass alone, so that float16 does not underflow

    def __post_init__(self) -> None:
        limit, count = self.max_grad_norm, self.accumulation_steps
        if limit is not None and not (isinstance(limit, numbers.Real) and 0 < limit < math.inf):
            raise TensmithError(f"max_grad_norm must be a positive number or None, got {limit!r}")
        if not isinstance(count, numbers.Integral) or count < 1:
            raise TensmithError(f"accumulation_steps must be a positive integer, got {count!r}")


def loss_of(result: Any) -> Tensor:
    is_sequence = isinstance(result, tuple | list) and result
    loss = (
        result.get("loss") if isinstance(result, Mapping) else result[-1] if is_sequence else result
    )
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        got = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, Tensor)
            else type(loss).__name__
        )
        raise TensmithError(
            "the model must return its loss as one number: alone, at the end of a tuple, or as "
            f'"loss" in a dict. It gave {got}'
        )
    if not loss.requires_grad:
        raise TensmithError("the loss depends on no parameter that requires a gradient")
    return loss


class Objective:
    """Tells a step what to minimise: here, the loss that the model returns."""

    def watching(self) -> AbstractContextManager[Any]:
        """Surrounds each traced call of the model, before `loss` is asked."""
        return nullcontext()

    def loss(self, result: Any) -> Tensor:
        return loss_of(result)


class _Compiled(CompiledFunction):
    def _adopt(self, build: Build) -> None:
        """There is no `reset_state`, which would need a copy of all weights."""
        self._calls.clear()
        self._latest = self._latest or build

    def _artifact(self) -> Artifact:
        model = self.__wrapped__
        assert isinstance(model, nn.Module)
        names = {id(x): name for name, x in weights_of(model).items()}
        kept = model.state_dict(keep_vars=True)
        places = {key: names[id(x)] for key, x in kept.items() if id(x) in names}
        return replace(super()._artifact(), attachments={WEIGHTS: json.dumps(places).encode()})


class TrainStep:
    """Call it as the model is called. It gives what the model gives."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        regime: Regime,
        options: Options,
        dynamic_shapes: Any,
        objective: Objective | None = None,
    ) -> None:
        kind_of(optimizer)
        self._objective = objective or Objective()
        self._model, self._optimizer, self._regime = model, optimizer, regime
        self._options, self._dynamic_shapes = options, dynamic_shapes
        self._calls = torch.zeros((), dtype=torch.int64)  # since the last update
        self._sums: dict[Tensor, Tensor] = {}  # of their gradients
        self._structure: Hashable = None
        self._compiled: dict[torch.dtype | None, _Compiled] = {}  # by the type of autocast
        self._lock = fork_safe(threading.RLock())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            compiled = self._current()
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return self._run(compiled, args, kwargs)

    def build(self, example: Any, example_kwargs: Any) -> None:
        compiled = self._current()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            compiled._build_example(bind(compiled._signature, *examples(example, example_kwargs)))

    def discard_gradients(self) -> None:
        """Forgets what has been accumulated since the last update."""
        with self._lock:
            for tensor in (self._calls, *self._sums.values()):
                tensor.zero_()

    @property
    def plan(self) -> tuple[Step, ...]:
        return self._latest.plan

    @property
    def source(self) -> str:
        return self._latest.source

    def save(self, path: str | os.PathLike[str]) -> None:
        """With the weights and the optimiser's state of now. `tensmith.load` goes on from there."""
        self._write(lambda compiled: compiled.save(path))

    def export(self, path: str | os.PathLike[str], **options: Any) -> Any:
        return self._write(lambda compiled: compiled.export(path, **options))

    def _write(self, write: Any) -> Any:
        with self._lock:
            if structure_of(self._optimizer) != self._structure:
                raise TensmithError("the optimiser has changed: take a step, and then save")
            self._update.read()
            return write(self._latest)

    def _run(self, compiled: _Compiled, args: Any, kwargs: Any) -> Any:
        self._update.read()
        results = compiled._run(
            compiled._serving(call := bind(compiled._signature, args, kwargs)), call
        )
        if not self._calls:
            self._update.publish()
        return results

    def _current(self) -> _Compiled:
        if (structure := structure_of(self._optimizer)) != self._structure:
            self._names = {id(x): name for name, x in self._model.named_parameters()}
            self._update, self._structure = Update(self._optimizer, self._names), structure
            self._compiled.clear()
            self._accumulated: set[Tensor] = set()
        is_on = torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if is_on else self._regime.autocast
        if dtype not in self._compiled:
            shared = Shared(self._options)
            tensors = dict(self._update.tensors()) | self._accumulators()
            epilogue = Epilogue(self._train, tensors, self._objective.watching)
            shared.make_tracer = partial(GradientTracer, epilogue=epilogue, autocast=dtype)
            shared.is_probed = False
            self._compiled[dtype] = _Compiled(self._model, shared, self._dynamic_shapes)
        self._latest: _Compiled = self._compiled[dtype]
        return self._latest

    def _accumulators(self) -> dict[str, Tensor]:
        if self._regime.accumulation_steps == 1:
            return {}
        dtype_for = kind_of(self._optimizer).dtype_for
        self._sums = {
            x: self._sums[x] if x in self._sums else torch.zeros(x.shape, dtype=dtype_for(x))
            for x in self._update.parameters
        }
        named = ((name, x) for name, x in self._model.named_parameters() if x in self._sums)
        return {"optimizer.calls": self._calls} | {
            f"optimizer.state.{name}.grad": self._sums[x] for name, x in named
        }

    def _train(self, result: Any, backward: Backward, stand_in: StandIn) -> None:
        """What is traced after the model."""
        parameters, count = self._update.parameters, self._regime.accumulation_steps
        loss = self._objective.loss(result)
        if (scale := self._regime.loss_scale) != 1:
            loss = loss * scale
        if count > 1 and self._regime.averages:
            loss = loss / count
        found = backward([loss], list(map(stand_in, parameters)))
        gradients = {x: y for x, y in zip(parameters, found, strict=True) if y is not None}
        if not gradients:
            raise TensmithError("the loss depends on none of the optimiser's parameters")
        self._accumulated = self._accumulated or set(gradients)
        if count > 1 and self._accumulated != set(gradients):
            raise TensmithError("with accumulation_steps, each call must use the same parameters")
        with torch.no_grad(), _as_part_of("optimizer"):
            self._apply(gradients, stand_in)

    def _apply(self, gradients: dict[Tensor, Tensor], stand_in: StandIn) -> None:
        is_due, count = None, self._regime.accumulation_steps
        if (scale := self._regime.loss_scale) != 1:
            dtype_for = kind_of(self._optimizer).dtype_for
            gradients = {x: y.to(dtype_for(x)) / scale for x, y in gradients.items()}
        if count > 1:
            calls = stand_in(self._calls)
            is_due = calls.copy_((calls + 1) % count) == 0
            for weights, gradient in gradients.items():
                with self._updating(weights):
                    total = gradients[weights] = stand_in(self._sums[weights]) + gradient
                    stand_in(self._sums[weights]).copy_(torch.where(is_due, 0, total))
        factor = None
        if (limit := self._regime.max_grad_norm) is not None:
            norm = torch.stack([x.float().square().sum() for x in gradients.values()]).sum().sqrt()
            factor = (limit / (norm + 1e-6)).clamp(max=1)
        for weights, gradient in gradients.items():
            with self._updating(weights):
                gradient = gradient if factor is None else gradient * factor
                for old, new in self._update.changes(weights, gradient, stand_in):
                    old.copy_(new if is_due is None else torch.where(is_due, new, old))

    def _updating(self, weights: Tensor) -> AbstractContextManager[Any]:
        module = self._names[id(weights)].rpartition(".")[0]
        return _as_part_of(f"{module}.update".lstrip("."))


def _as_part_of(path: str) -> AbstractContextManager[Any]:
    """For the plan and the profiler."""
    context: AbstractContextManager[Any] = fx.traceback.annotate({SOURCE_NOTE: ("", 0, path)})
    return context


class DistributedStep:
    """DistributedDataParallel must come between the backward pass and the update, so both passes
    are compiled as for `torch.compile`, and the optimiser takes its own step.
    """

    def __init__(
        self, model: Any, optimizer: optim.Optimizer, regime: Regime, options: Mapping[str, Any]
    ) -> None:
        self._model, self._optimizer, self._regime, self._calls = model, optimizer, regime, 0
        self._compiled = torch.compile(model, backend="tensmith", options=dict(options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        count, limit, dtype = (
            self._regime.accumulation_steps,
            self._regime.max_grad_norm,
            self._regime.autocast,
        )
        is_due = (self._calls + 1) % count == 0
        if not self._calls:
            self._optimizer.zero_grad()
        with torch.enable_grad(), nullcontext() if is_due else self._model.no_sync():
            with torch.autocast("cpu", dtype) if dtype else nullcontext():
                result = self._compiled(*args, **kwargs)
            torch.autograd.backward(loss_of(result) / count)
        self._calls = (self._calls + 1) % count
        if is_due:
            if limit is not None:
                nn.utils.clip_grad_norm_(
                    [x for group in self._optimizer.param_groups for x in group["params"]], limit
                )
            self._optimizer.step()
        return internals.tree_map_only(Tensor, Tensor.detach, result)

    def save(self, path: object) -> None:
        raise TensmithError(
            "a distributed step cannot be saved: make a step of its .module, and save that"
        )
