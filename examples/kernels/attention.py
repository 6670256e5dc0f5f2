"""Attention that never holds all the scores.

A program takes a few queries past the keys, block by block. For each query it keeps the highest
score so far, and sums that are scaled to it. When that score rises, the sums shrink to match.
"""

import torch

import tensmith
import tensmith.language as tl


@tensmith.jit
def attention_kernel(
    queries, keys, values, result, query_count, key_count, width, scale,
    CAUSAL: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    features = tl.arange(0, WIDTH)[None, :]
    own = (head * query_count + rows[:, None]) * width + features
    is_own = (rows[:, None] < query_count) & (features < width)
    query = tl.load(queries + own, mask=is_own, other=0.0)

    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    mixture = tl.zeros((BLOCK, WIDTH), tl.float32)
    visible = key_count
    if CAUSAL:
        visible = min(key_count, (tl.program_id(0) + 1) * BLOCK)
    for first in range(0, visible, BLOCK):
        others = first + tl.arange(0, BLOCK)
        theirs = (head * key_count + others[:, None]) * width + features
        exists = (others[:, None] < key_count) & (features < width)
        key = tl.load(keys + theirs, mask=exists, other=0.0)
        allowed = others[None, :] < key_count
        if CAUSAL:
            allowed &= others[None, :] <= rows[:, None]
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(allowed, scores, float("-inf"))

        higher = tl.maximum(peak, tl.max(scores, axis=1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        value = tl.load(values + theirs, mask=exists, other=0.0)
        mixture *= shrink[:, None]
        mixture = tl.dot(weights.to(value.dtype), value, mixture, input_precision="ieee")
        total, peak = total * shrink + tl.sum(weights, axis=1), higher
    tl.store(result + own, mixture / total[:, None], mask=is_own)


def attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, causal: bool = False
) -> torch.Tensor:
    """Each is `[..., tokens, width]`, with the same leading axes and the same width."""
    queries, keys, values = (x.contiguous() for x in (queries, keys, values))
    result, (count, width) = torch.empty_like(queries), queries.shape[-2:]
    grid = tensmith.cdiv(count, 64), queries.numel() // (count * width)
    attention_kernel[grid](
        *(queries, keys, values, result, count, keys.shape[-2], width, width**-0.5),
        CAUSAL=causal,
        BLOCK=64,
        WIDTH=max(16, tensmith.next_power_of_2(width)),
    )
    return result


if __name__ == "__main__":
    q, k, v = torch.randn(3, 2, 4, 197, 48)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(attention(q, k, v, causal=True), expected)
    print("attention agrees with PyTorch")
