"""Backward operators that PyTorch does not decompose, or not well, in terms of simpler ones."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

aten = torch.ops.aten
Formula = TypeVar("Formula", bound=Callable[..., Any])
DERIVATIVES: dict[Any, Callable[..., Any]] = {}

# ATen's numbers for these settings
_MEAN, _MAX = 1, 2
_NEAREST, _BICUBIC, _ZEROS, _REFLECTION = 1, 2, 0, 2


def _derives(*names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        DERIVATIVES.update({getattr(aten, name).default: formula for name in names})
        return formula

    return register


@_derives("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(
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


@_derives("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss(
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
    share = share if weight is None else share * weight.take(target * counts)
    classes = torch.arange(x.shape[axis]).view(-1, *[1] * (x.ndim - 1 - axis))
    label, share = (y.unsqueeze(axis) for y in (target, torch.where(counts, -share, 0)))
    return torch.where(classes == label, share, 0).view(x.shape)


def _peaks(count: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    """Of any pool that has noted where its maxima are."""
    blank, places = x.new_zeros(x.shape).flatten(-count), settings[-1].flatten(-count)
    return blank.scatter_add(-1, places, gradient.flatten(-count)).view(x.shape)


@_derives(*(f"replication_pad{count}d_backward" for count in (1, 2, 3)))
def _replication(gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    for n, before in enumerate(padding[::2]):
        axis = x.ndim - 1 - n
        sources = (torch.arange(gradient.shape[axis]) - before).clamp(0, x.shape[axis] - 1)
        blank = gradient.new_zeros(*gradient.shape[:axis], *x.shape[axis:])
        gradient = blank.index_add(axis, sources, gradient)
    return gradient


def _antialiased(resize: Any, gradient: Tensor, new: Any, old: Any, *settings: Any) -> Tensor:
    """Resizing is a product along each axis, with what it makes of the identity matrix."""
    aligns, *scales = *settings, None, None
    for before, after, scale in zip(old[2:], new, scales, strict=False):
        identity = torch.eye(before, dtype=gradient.dtype)[None, None]
        gradient = gradient.mT @ resize(identity, [after, before], aligns, scale, None)[0, 0]
    return gradient.contiguous()


@_derives("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample(gradient: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> Any:
    mode, padding, aligns, _ = settings
    if mode == _BICUBIC:
        return NotImplemented
    sides, points = x.shape[2:], grid.flatten(1, -2).unbind(-1)[::-1]
    placed = [_on_image(*pair, padding, aligns) for pair in zip(points, sides, strict=True)]
    table, gradient = x.flatten(2), gradient.flatten(2)
    of_table, of_points = torch.zeros_like(table), [torch.zeros_like(y) for y in points]
    for corner in itertools.product((0,) if mode == _NEAREST else (0, 1), repeat=len(sides)):
        number: Any = 0
        is_inside: Any = True
        shares = []
        for (place, _), side, is_far in zip(placed, sides, corner, strict=True):
            pixel = place.round() if mode == _NEAREST else place.floor() + is_far
            shares.append(torch.ones_like(place) if mode == _NEAREST else 1 - (place - pixel).abs())
            is_inside = is_inside & (pixel >= 0) & (pixel < side)
            number = number * side + pixel.nan_to_num().clamp(0, side - 1).long()
        number, is_inside = number[:, None].expand(gradient.shape), is_inside[:, None]
        weight: Any = math.prod(shares)
        of_table = of_table.scatter_add(2, number, (gradient * weight[:, None]).where(is_inside, 0))
        pull = (gradient * table.gather(2, number)).where(is_inside, 0).sum(1)
        for n, (_, slope) in enumerate(placed if mode != _NEAREST else ()):
            others = math.prod(shares[:n] + shares[n + 1 :])
            of_points[n] = of_points[n] + pull * others * slope * (2 * corner[n] - 1)
    return of_table.view(x.shape), torch.stack(of_points[::-1], -1).view(grid.shape)


def _on_image(point: Tensor, side: int, padding: int, aligns: bool) -> tuple[Tensor, Tensor]:
    """A coordinate from -1 to 1 in pixels, and the slope of that."""
    low, span = (0, side - 1) if aligns else (-0.5, side)
    place, slope = (point + 1) * (span / 2) + low, torch.full_like(point, span / 2)
    if padding == _REFLECTION and span:
        distance = (place - low).abs()
        is_flipped, rest = (distance / span).floor() % 2 == 1, distance.fmod(span)
        slope = slope.where(is_flipped == (place < low), -slope)
        place = torch.where(is_flipped, span - rest, rest) + low
    if padding == _ZEROS:
        return place, slope
    return place.clamp(0, side - 1), slope.where((place > 0) & (place < side - 1), 0)


def _bags(indices: Tensor, offsets: Tensor, count: int, padding: int) -> tuple[Tensor, Tensor]:
    """Each index's bag, and whether it counts there."""
    bags = torch.searchsorted(offsets.long(), torch.arange(len(indices)), right=True) - 1
    return bags.clamp(max=count - 1), (indices != padding) & (bags < count)


@_derives("_embedding_bag_backward")
def _embedding_bag(gradient: Tensor, indices: Tensor, offsets: Tensor, *settings: Any) -> Any:
    _, _, peaks, rows, by_frequency, mode, is_sparse, weights, padding, *_ = *settings, -1
    if by_frequency or is_sparse:
        return NotImplemented
    bags, counts = _bags(indices, offsets, gradient.shape[0], padding)
    sizes = gradient.new_zeros(gradient.shape[0]).index_add(0, bags, counts.to(gradient.dtype))
    blank, sizes = gradient.new_zeros(rows, gradient.shape[1]), sizes[:, None]
    if mode == _MAX:
        return blank.scatter_add(0, peaks.long(), gradient.where(sizes > 0, 0))
    shares = (gradient / sizes if mode == _MEAN else gradient)[bags]
    shares = shares if weights is None else shares * weights[:, None]
    return blank.index_add(0, indices, shares.where(counts[:, None], 0))


@_derives("_embedding_bag_per_sample_weights_backward")
def _bag_weights(gradient: Tensor, table: Tensor, indices: Tensor, *settings: Any) -> Tensor:
    offsets, _, _, padding, *_ = *settings, -1
    bags, counts = _bags(indices, offsets, gradient.shape[0], padding)
    return (gradient[bags] * table[indices]).sum(1).where(counts, 0)


@_derives("_cdist_backward")
def _distances(gradient: Tensor, x: Tensor, y: Tensor, order: float, result: Tensor) -> Tensor:
    apart, result = x.unsqueeze(-2) - y.unsqueeze(-3), result.unsqueeze(-1)
    if math.isinf(order):
        slopes = apart.sign() * (apart.abs() == apart.abs().amax(-1, keepdim=True))
    else:
        slopes = apart.sign() * (apart.abs() / result) ** (order - 1) * (order != 0)
    return (gradient.unsqueeze(-1) * slopes.where(apart != 0, 0)).sum(-2)


@_derives("_pdist_backward")
def _pairs(gradient: Tensor, x: Tensor, order: float, result: Tensor) -> Tensor:
    count = x.shape[0]
    if count < 2:
        return torch.zeros_like(x)
    rows, columns = torch.arange(count)[:, None], torch.arange(count)
    low, high = rows.minimum(columns), rows.maximum(columns)
    pairs = (low * (2 * count - low - 1) // 2 + high - low - 1).clamp(0, result.shape[0] - 1)
    return _distances(gradient[pairs], x, x, order, result[pairs])


@_derives("masked_scatter_backward")
def _masked_scatter(gradient: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    mask, count = mask.expand(gradient.shape).flatten(), math.prod(sizes)
    sources = (mask.cumsum(0) - 1).where(mask, count)
    return gradient.new_zeros(count + 1).index_put((sources,), gradient.flatten())[:-1].view(sizes)


@_derives("_trilinear")
def _trilinear(*operands: Any) -> Tensor:
    """Each operand lacks some axes. The product of all three is summed over some."""
    *lacking, summed = operands[3:7]
    rank = operands[0].ndim + len(lacking[0])
    axes = [[n for n in range(rank) if n not in own] for own in (*lacking, summed)]
    pairs = (y for pair in zip(operands[:3], axes, strict=False) for y in pair)
    return torch.einsum(*pairs, axes[-1])


for _count in (2, 3):
    _derives(f"adaptive_max_pool{_count}d_backward", f"fractional_max_pool{_count}d_backward")(
        partial(_peaks, _count)
    )
    _derives(f"max_pool{_count}d_with_indices_backward")(partial(_peaks, _count))
for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _derives(f"{_name}_backward")(partial(_antialiased, getattr(aten, _name).default))
