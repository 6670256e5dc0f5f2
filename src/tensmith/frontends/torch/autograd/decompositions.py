"""The decompositions for a graph that was traced below autograd."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensmith.frontends.torch import internals
from tensmith.frontends.torch.aten import RULES
from tensmith.frontends.torch.decompositions import decompositions

aten = torch.ops.aten
_MEAN = 1  # ATen's number for that reduction of a loss


def training_decompositions() -> dict[Any, Callable[..., Any]]:
    # Autograd has already opened the composite operators, which export's table wraps so.
    plain = {op: split for op, split in decompositions().items() if not isinstance(split, partial)}
    table = internals.backward_decompositions() | plain | _OWN
    return {op: split for op, split in table.items() if op not in RULES}


def _attention_backward(
    gradient: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    result: Tensor,
    log_sums: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """It computes the weights again, so that the forward pass keeps nothing but its operands.

    The queries that share a head of keys become further rows of one product.
    """
    (batch, heads, length, width), (_, groups, count, _) = queries.shape, keys.shape
    scale = 1 / math.sqrt(width) if scale is None else scale
    wide, sharers = torch.promote_types(queries.dtype, torch.float32), heads // groups
    q, dy = (x.to(wide).reshape(batch * groups, sharers * length, -1) for x in (queries, gradient))
    k, v = (x.to(wide).reshape(batch * groups, count, -1) for x in (keys, values))
    scores = (torch.bmm(q, k.mT) * scale).view(batch, heads, length, count)
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        is_later = torch.arange(count) > torch.arange(length)[:, None]
        scores = scores.masked_fill(is_later, -math.inf)
    shares = (scores - scores.amax(-1, keepdim=True).clamp(min=torch.finfo(wide).min)).exp()
    # The highest score alone gives 1, so only a row with nothing to attend to is raised.
    weights = (shares * (1 / shares.sum(-1, keepdim=True).clamp(min=0.5))).view(*q.shape[:2], count)
    of_weights = torch.bmm(dy, v.mT)
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
    found = torch.bmm(of_scores, k), torch.bmm(of_scores.mT, q), torch.bmm(weights.mT, dy)
    dq, dk, dv = (
        # With the heads inside the tokens, as the operator's own results lie.
        x.view(like.shape).to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)
        for x, like in zip(found, (queries, keys, values), strict=True)
    )
    return dq, dk, dv


def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    """By comparing, and not by a scatter, so that it fuses with the softmax's backward pass."""
    axis, counts = min(1, x.ndim - 1), target != ignored
    share = gradient / total_weight if reduction == _MEAN else gradient
    share = share if weight is None else share * weight[target * counts]
    classes = torch.arange(x.shape[axis]).view(-1, *[1] * (x.ndim - 1 - axis))
    label, share = (y.unsqueeze(axis) for y in (target, torch.where(counts, -share, 0)))
    return torch.where(classes == label, share, 0).view(x.shape)


_OWN: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
}
