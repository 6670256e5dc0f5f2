"""Opaque custom operators for PyTorch's recurrent ones, which its tracer would unroll.

That takes long, and fixes the length of the sequence. These have the same arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _results_like(
    x: Tensor, hidden: Tensor | Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    *_, bidirectional, _ = settings
    outputs = x.new_empty((*x.shape[:2], states[0].shape[-1] * (1 + bidirectional)))
    return outputs, *(state.new_empty(state.shape) for state in states)


def _define(kind: str) -> Callable[..., Any]:
    states, results = ("Tensor[]", "Tensor, Tensor") if kind == "lstm" else ("Tensor", "Tensor")
    name = f"tensmith::{kind}"
    torch.library.define(
        name,
        f"(Tensor input, {states} hx, Tensor[] params, bool has_biases, int num_layers, "
        f"float dropout, bool train, bool bidirectional, bool batch_first) -> (Tensor, {results})",
    )

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(result.contiguous() for result in getattr(torch, kind)(*arguments))

    torch.library.impl(name, ("CPU", "CUDA"), run)
    torch.library.register_fake(name, _results_like)
    opaque: Callable[..., Any] = getattr(torch.ops.tensmith, kind).default
    return opaque


OPAQUE = {getattr(torch, kind): _define(kind) for kind in KINDS}
NAMES: dict[object, str] = {OPAQUE[getattr(torch, kind)]: f"aten.{kind}.input" for kind in KINDS}
