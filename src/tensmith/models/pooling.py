"""sentence-transformers' pooling modes, which reduce token embeddings to one for each text."""

from collections.abc import Callable

import torch
from torch import Tensor


def _first(tokens: Tensor, mask: Tensor) -> Tensor:
    return _total(tokens, mask * (mask.cumsum(1) == 1))


def _last(tokens: Tensor, mask: Tensor) -> Tensor:
    return _total(tokens, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True)))


def _largest(tokens: Tensor, mask: Tensor) -> Tensor:
    return tokens.masked_fill(mask == 0, -torch.inf).amax(1)


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return _total(tokens, weights) / weights.sum(1).clamp(min=1e-9)


def _total_over_root(tokens: Tensor, mask: Tensor) -> Tensor:
    return _total(tokens, mask) / mask.sum(1).clamp(min=1e-9).sqrt()


def _mean_by_position(tokens: Tensor, mask: Tensor) -> Tensor:
    return _mean(tokens, mask * mask.cumsum(1))


def _total(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1)


# Each mode, the flag that asks for it in older files, and its meaning. Those files concatenate
# their modes in this order. The padding may be at either end.
POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("pooling_mode_cls_token", _first),
    "max": ("pooling_mode_max_tokens", _largest),
    "mean": ("pooling_mode_mean_tokens", _mean),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", _total_over_root),
    "weightedmean": ("pooling_mode_weightedmean_tokens", _mean_by_position),
    "lasttoken": ("pooling_mode_lasttoken", _last),
}
