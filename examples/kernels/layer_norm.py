"""Layer norm for rows of any length, which a program walks through block by block."""

import torch

import tensmith
import tensmith.language as tl


@tensmith.jit
def mean_of(row, width, centre, SQUARED: tl.constexpr, BLOCK: tl.constexpr):
    """Of the row's distances from `centre`, or of their squares."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < width
        distances = tl.load(row + columns, mask=inside).to(tl.float32) - centre
        if SQUARED:
            distances *= distances
        sums += tl.where(inside, distances, 0.0)
    return tl.sum(sums, axis=0) / width


@tensmith.jit
def layer_norm_kernel(x, gain, bias, result, width, epsilon, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * width
    mean = mean_of(x + start, width, 0.0, False, BLOCK)
    scale = tl.rsqrt(mean_of(x + start, width, mean, True, BLOCK) + epsilon)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < width
        standard = (tl.load(x + start + columns, mask=inside).to(tl.float32) - mean) * scale
        value = standard * tl.load(gain + columns, mask=inside)
        if bias is not None:
            value += tl.load(bias + columns, mask=inside)
        tl.store(result + start + columns, value, mask=inside)


def layer_norm(
    x: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor | None = None, epsilon: float = 1e-5
) -> torch.Tensor:
    x = x.contiguous()
    result, width = torch.empty_like(x), x.shape[-1]
    layer_norm_kernel[(x.numel() // width,)](x, gain, bias, result, width, epsilon, BLOCK=256)
    return result


if __name__ == "__main__":
    x, (gain, bias) = torch.randn(300, 777), torch.randn(2, 777)
    expected = torch.nn.functional.layer_norm(x, (777,), gain, bias)
    torch.testing.assert_close(layer_norm(x, gain, bias), expected)
    print("layer_norm agrees with PyTorch")
