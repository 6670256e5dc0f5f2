"""The gradient of a compiled model's arguments, as one more compiled function.

It computes the forward pass again, so a call keeps nothing but its arguments for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from tensmith.frontends.torch.autograd.tracer import GradientTracer
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calling.builds import Shared
from tensmith.frontends.torch.calling.gradients import Flow, Refusal
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.trees import flatten
from tensmith.options import read_options
from tensmith.targets.cpu.pipeline import CpuTarget


class Pullback(nn.Module):
    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, given: tuple[Any, Any], wanted: Sequence[bool], seeds: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        tensors, results = list[Tensor](), list[Tensor]()
        structure = flatten(given, tensors, "argument")
        own = [x.detach().requires_grad_(y) for x, y in zip(tensors, wanted, strict=True)]
        args, kwargs = structure.build(iter(own))
        flatten(self.model(*args, **kwargs), results, "result")
        pairs = [(x, y) for x, y in zip(results, seeds, strict=True) if x.requires_grad]
        pairs = [(x, y) for x, y in pairs if y is not None]
        if not pairs:
            return [None] * len(own)
        ends, weights = zip(*pairs, strict=True)
        inputs = [x for x in own if x.requires_grad]
        found = iter(torch.autograd.grad(ends, inputs, weights, allow_unused=True))
        return [next(found) if x.requires_grad else None for x in own]


def shared_for_pullback(forward: Shared) -> Shared:
    """It is that of the model in floats, for rounding has no slope."""
    options = forward.options
    shared = Shared(replace(read_options(), target=options.target, fallback=options.fallback))
    shared.snapshot, shared.make_tracer, shared.is_probed = forward.snapshot, GradientTracer, False
    return shared


def flow_of(build: Build, call: Call, pullback: Callable[[], Callable[..., Any]]) -> Flow:
    if reason := _obstacle(build):
        return Flow([x for x in call.tensors if x.requires_grad], Refusal(reason))
    version, call, tensors = build.version, call.without_data(), call.tensors

    def pull(given: Sequence[Tensor], wanted: Sequence[bool], seeds: Sequence[Any]) -> Any:
        if build.version != version or build.capture.watch.change(False):
            raise Refusal("the model has changed since the call").error
        arguments = call.unpack(call.arguments.build(iter(given)))
        return pullback()(
            arguments, tuple(wanted), [x if x is None else x.contiguous() for x in seeds]
        )

    return Flow(tensors, pull)


def _obstacle(build: Build) -> str | None:
    capture, options = build.capture, build.options
    reasons = {
        "the model draws random numbers": build.draws,
        "the model changes state or an argument": capture.boundary.updates,
        "the model stores values in Python": capture.replay.effects,
        "passes may have changed the model": options.passes,
        "the model is an exported program": isinstance(build.entry.model, ExportedProgram),
        "the target is not a CPU": not isinstance(options.target, CpuTarget),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
