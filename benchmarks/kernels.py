"""The kernels of examples/kernels beside eager PyTorch, and their matmul against the peak."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.peak import peak_multiply_adds
from examples.kernels.attention import attention
from examples.kernels.layer_norm import layer_norm
from examples.kernels.matmul import matmul
from examples.kernels.softmax import softmax
from examples.kernels.vector_add import add
from tensmith.cli.timing import median_seconds


def compare(
    label: str, ours: Callable[[], torch.Tensor], eager: Callable[[], torch.Tensor]
) -> float:
    torch.testing.assert_close(ours(), eager(), rtol=1e-4, atol=1e-3)
    mine, theirs = median_seconds([ours, eager])
    print(f"| {label} | {mine * 1e3:.3f} | {theirs * 1e3:.3f} | {theirs / mine:.2f} |", flush=True)
    return mine


def main() -> None:
    torch.manual_seed(0)
    print("| Kernel | Ours, ms | Eager, ms | Eager / ours |\n|---|---|---|---|")
    a, b = torch.randn(2, 1)
    compare("Vector add, 1 element", partial(add, a, b), partial(torch.add, a, b))
    a, b = torch.randn(2, 1 << 22)
    compare("Vector add, 2^22", partial(add, a, b), partial(torch.add, a, b))
    for rows, width in ((4096, 1024), (4096, 781), (1024, 4096), (1024, 1024)):
        x, affine = torch.randn(rows, width), torch.randn(2, width).unbind()
        compare(f"Softmax, {rows}x{width}", partial(softmax, x), partial(x.softmax, -1))
        eager = partial(F.layer_norm, x, (width,), *affine)
        compare(f"Layer norm, {rows}x{width}", partial(layer_norm, x, *affine), eager)
    heads = torch.randn(3, 1, 12, 512, 64).unbind()
    eager = partial(F.scaled_dot_product_attention, *heads)
    compare("Attention, 12x512x64", partial(attention, *heads), eager)
    a, b = torch.randn(2, 1024, 1024)
    seconds = compare("Matmul, 1024 cubed", partial(matmul, a, b), partial(torch.mm, a, b))
    peak = peak_multiply_adds(torch.get_num_threads())
    print(f"\nThe matmul reaches {1024**3 / seconds / peak:.0%} of {peak / 1e9:.0f} GMAC/s.")


if __name__ == "__main__":
    main()
