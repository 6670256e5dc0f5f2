"""A sentence-transformers pipeline as PyTorch modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tensmith.models.sentence import Dense, Head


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


# The padding may be at either end.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": _first,
    "max": _largest,
    "mean": _mean,
    "mean_sqrt_len_tokens": _total_over_root,
    "weightedmean": _mean_by_position,
    "lasttoken": _last,
}
_ONE_TOKEN = {"cls": 0, "lasttoken": -1}


class _Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return nn.functional.normalize(embedding, dim=-1)


def _dense(layer: Dense) -> nn.Module:
    linear = nn.Linear(*layer.weight.shape[::-1])
    linear.load_state_dict({"weight": torch.tensor(layer.weight), "bias": torch.tensor(layer.bias)})
    return nn.Sequential(linear, getattr(nn, layer.activation)())


class SentenceEncoder(nn.Module):
    """From tokens to one embedding for each text."""

    def __init__(self, transformer: Any, head: Head, preprocess: nn.Module | None = None) -> None:
        super().__init__()
        transformer.config.use_cache = False
        self.reframe, self.transformer, self.head = preprocess or nn.Identity(), transformer, head
        layers = (_dense(x) if isinstance(x, Dense) else _Normalize() for x in head.after_pooling)
        self.after_pooling = nn.Sequential(*layers)

    def forward(self, pooling_mask: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """`pooling_mask` leaves out a prompt, from texts that have no padding."""
        inputs, head = self.reframe(inputs), self.head
        if head.layer is None:
            tokens = self.transformer(**inputs)[0]
        else:
            result = self.transformer(**inputs, output_hidden_states=True, return_dict=True)
            tokens = result.hidden_states[head.layer]
        mask = inputs.get("attention_mask") if pooling_mask is None else pooling_mask
        pooled = [_pooled(mode, tokens, mask, pooling_mask is None) for mode in head.pooling_modes]
        embedding: Tensor = self.after_pooling(torch.cat(pooled, dim=-1))
        return embedding[:, : head.width] if head.width else embedding


def _pooled(mode: str, tokens: Tensor, mask: Tensor | None, is_padding: bool) -> Tensor:
    if mask is None and mode in _ONE_TOKEN:  # The last layer then computes only that token.
        return tokens[:, _ONE_TOKEN[mode]]
    ones = torch.ones_like(tokens[..., :1])
    weights = ones if mask is None else mask.unsqueeze(-1).to(tokens.dtype)
    if mode == "weightedmean" and not is_padding:  # A prompt takes up positions.
        return _mean(tokens, weights * ones.cumsum(1))
    return _POOLINGS[mode](tokens, weights)
