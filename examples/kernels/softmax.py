"""Softmax along rows. A program holds a whole row, so memory is read once and written once."""

import torch

import tensmith
import tensmith.language as tl


@tensmith.jit
def softmax_kernel(scores, weights, width, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    row = tl.load(scores + start + columns, mask=inside, other=float("-inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row, axis=0))
    tl.store(weights + start + columns, powers * (1 / tl.sum(powers, axis=0)), mask=inside)


def softmax(scores: torch.Tensor) -> torch.Tensor:
    scores = scores.contiguous()
    weights, width = torch.empty_like(scores), scores.shape[-1]
    grid = (scores.numel() // width,)
    softmax_kernel[grid](scores, weights, width, BLOCK=tensmith.next_power_of_2(width))
    return weights


if __name__ == "__main__":
    x = torch.randn(300, 777)
    torch.testing.assert_close(softmax(x), x.softmax(-1))
    print("softmax agrees with PyTorch")
