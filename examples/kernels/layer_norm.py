"""Layer norm, with a helper function and an optional argument. A program holds one row."""

import torch

import tensmith
import tensmith.language as tl


@tensmith.jit
def load_row(row, columns, width):
    return tl.load(row + columns, mask=columns < width, other=0.0).to(tl.float32)


@tensmith.jit
def layer_norm_kernel(x, gain, bias, result, width, epsilon, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.arange(0, BLOCK)
    row = load_row(x + start, columns, width)
    centred = tl.where(columns < width, row - tl.sum(row, axis=0) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, axis=0) / width + epsilon)
    value = centred * scale * load_row(gain, columns, width)
    if bias is not None:
        value += load_row(bias, columns, width)
    tl.store(result + start + columns, value, mask=columns < width)


def layer_norm(
    x: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor | None = None, epsilon: float = 1e-5
) -> torch.Tensor:
    x = x.contiguous()
    result, width = torch.empty_like(x), x.shape[-1]
    grid, block = (x.numel() // width,), tensmith.next_power_of_2(width)
    layer_norm_kernel[grid](x, gain, bias, result, width, epsilon, BLOCK=block)
    return result


if __name__ == "__main__":
    x, (gain, bias) = torch.randn(300, 777), torch.randn(2, 777)
    expected = torch.nn.functional.layer_norm(x, (777,), gain, bias)
    torch.testing.assert_close(layer_norm(x, gain, bias), expected)
    print("layer_norm agrees with PyTorch")
