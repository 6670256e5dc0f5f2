"""The smallest kernel: each program adds one block of two vectors."""

import torch

import tensmith
import tensmith.language as tl


@tensmith.jit
def add_kernel(left, right, result, length, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < length
    total = tl.load(left + places, mask=inside) + tl.load(right + places, mask=inside)
    tl.store(result + places, total, mask=inside)


def add(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    left, right = left.contiguous(), right.contiguous()
    result, length = torch.empty_like(left), left.numel()

    def grid(arguments):
        return (tensmith.cdiv(length, arguments["BLOCK"]),)

    add_kernel[grid](left, right, result, length, BLOCK=1024)
    return result


if __name__ == "__main__":
    a, b = torch.randn(2, 100_003)
    torch.testing.assert_close(add(a, b), a + b)
    print("add agrees with PyTorch")
