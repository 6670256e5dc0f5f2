"""Dropout that stores no mask. The backward pass draws the same numbers again from the seed."""

import torch

import tensmith
import tensmith.language as tl


@tensmith.jit
def dropout_kernel(source, result, length, probability, seed, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < length
    is_kept = tl.rand(seed, places) >= probability
    scaled = tl.load(source + places, mask=inside) / (1 - probability)
    tl.store(result + places, tl.where(is_kept, scaled, 0.0), mask=inside)


def drop(source: torch.Tensor, probability: float, seed: int) -> torch.Tensor:
    source = source.contiguous()
    result, length = torch.empty_like(source), source.numel()
    grid = (tensmith.cdiv(length, 1024),)
    dropout_kernel[grid](source, result, length, probability, seed, BLOCK=1024)
    return result


class SeededDropout(torch.autograd.Function):
    @staticmethod
    def forward(context, x, probability, seed):
        context.settings = probability, seed
        return drop(x, probability, seed)

    @staticmethod
    def backward(context, gradient):
        return drop(gradient, *context.settings), None, None


if __name__ == "__main__":
    x = torch.randn(100_003, requires_grad=True)
    y = SeededDropout.apply(x, 0.25, 7)
    y.sum().backward()
    assert abs((y == 0).float().mean() - 0.25) < 0.01
    torch.testing.assert_close(y, x * (y != 0) / 0.75)
    torch.testing.assert_close(x.grad, (y != 0) / 0.75)
    print("dropout agrees with PyTorch")
