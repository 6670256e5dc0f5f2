"""Opaque custom operators for PyTorch's recurrent ones, which its tracer would unroll.

That takes long, and fixes the length of the sequence. These have the same arguments, and for a
packed sequence a mask of `[time, batch]`, outside which the state stays as it is.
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
    bidirectional = settings[5]
    outputs = x.new_empty((*x.shape[:2], states[0].shape[-1] * (1 + bidirectional)))
    return outputs, *(state.new_empty(state.shape) for state in states)


def _define(kind: str) -> Callable[..., Any]:
    states, results = ("Tensor[]", "Tensor, Tensor") if kind == "lstm" else ("Tensor", "Tensor")
    name = f"tensmith::{kind}"
    torch.library.define(
        name,
        f"(Tensor input, {states} hx, Tensor[] params, bool has_biases, int num_layers, "
        f"float dropout, bool train, bool bidirectional, bool batch_first, Tensor? mask=None) "
        f"-> (Tensor, {results})",
    )

    def run(x: Tensor, *settings: Any) -> tuple[Tensor, ...]:
        if len(settings) == 8:
            return tuple(result.contiguous() for result in getattr(torch, kind)(x, *settings))
        mask, counts = settings[-1], settings[-1].sum(1)
        data, *states = getattr(torch, kind)(x[mask], counts[counts > 0], *settings[:-2])
        return data.new_zeros((*mask.shape, data.shape[1])).index_put((mask,), data), *states

    torch.library.impl(name, ("CPU", "CUDA"), run)
    torch.library.register_fake(name, _results_like)
    opaque: Callable[..., Any] = getattr(torch.ops.tensmith, kind).default
    return opaque


OPAQUE = {getattr(torch, kind): _define(kind) for kind in KINDS}
NAMES: dict[object, str] = {OPAQUE[getattr(torch, kind)]: f"aten.{kind}.input" for kind in KINDS}
