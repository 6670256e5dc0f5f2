"""Layer norm with its backward pass.

Every row adds to the gradients of the gain and of the bias. The rows share a few sets of partial
sums, each under a spin lock, and a second kernel adds those up.
"""

import torch

import tensmith
import tensmith.language as tl

SETS = 8  # of partial sums


@tensmith.jit
def normalise_kernel(x, gain, bias, y, means, scales, width, epsilon, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    places, inside = row * width + columns, columns < width
    values = tl.load(x + places, mask=inside, other=0.0).to(tl.float32)
    mean = tl.sum(values, axis=0) / width
    centred = tl.where(inside, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, axis=0) / width + epsilon)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)
    gained = centred * scale * tl.load(gain + columns, mask=inside)
    tl.store(y + places, gained + tl.load(bias + columns, mask=inside), mask=inside)


@tensmith.jit
def accumulate(sums, addend, inside):
    tl.store(sums, tl.load(sums, mask=inside) + addend, mask=inside)


@tensmith.jit
def row_gradient_kernel(x, gain, means, scales, dy, dx, sums, locks, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    places, inside = row * width + columns, columns < width
    scale = tl.load(scales + row)
    normal = (tl.load(x + places, mask=inside, other=0.0) - tl.load(means + row)) * scale
    incoming = tl.load(dy + places, mask=inside, other=0.0).to(tl.float32)
    gained = incoming * tl.load(gain + columns, mask=inside, other=0.0)
    shared = tl.sum(gained, axis=0) + normal * tl.sum(gained * normal, axis=0)
    tl.store(dx + places, (gained - shared / width) * scale, mask=inside)

    own = row % SETS
    while tl.atomic_cas(locks + own, 0, 1) == 1:
        pass
    accumulate(sums + own * width + columns, incoming * normal, inside)
    accumulate(sums + (SETS + own) * width + columns, incoming, inside)
    tl.debug_barrier()  # On a GPU, all of the program's threads must have stored.
    tl.atomic_xchg(locks + own, 0)


@tensmith.jit
def total_kernel(sums, totals, width, BLOCK: tl.constexpr):
    columns, which = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    places = (which * SETS + tl.arange(0, SETS))[:, None] * width + columns[None, :]
    parts = tl.load(sums + places, mask=columns[None, :] < width, other=0.0)
    tl.store(totals + which * width + columns, tl.sum(parts, axis=0), mask=columns < width)


def normalise(x, gain, bias, epsilon=1e-5):
    """The result, and each row's mean and reciprocal deviation."""
    y, width = torch.empty_like(x), x.shape[-1]
    height, block = x.numel() // width, tensmith.next_power_of_2(width)
    means, scales = (x.new_empty(height, dtype=torch.float32) for _ in range(2))
    normalise_kernel[height,](x, gain, bias, y, means, scales, width, epsilon, BLOCK=block)
    return y, means, scales


def gradients(x, gain, means, scales, dy):
    """Those of the input, the gain and the bias."""
    dx, width = torch.empty_like(x), x.shape[-1]
    sums = x.new_zeros(2, SETS, width, dtype=torch.float32)
    locks, totals = x.new_zeros(SETS, dtype=torch.int32), gain.new_empty(2, width)
    row_gradient_kernel[means.shape](
        x, gain, means, scales, dy, dx, sums, locks, width, BLOCK=tensmith.next_power_of_2(width)
    )
    total_kernel[tensmith.cdiv(width, 128), 2](sums, totals, width, BLOCK=128)
    return dx, totals[0], totals[1]


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain, bias):
        x, gain = x.contiguous(), gain.contiguous()
        y, means, scales = normalise(x, gain, bias.contiguous())
        context.save_for_backward(x, gain, means, scales)
        return y

    @staticmethod
    def backward(context, dy):
        return gradients(*context.saved_tensors, dy.contiguous())


if __name__ == "__main__":
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((40, 200), 200, 200)]
    ours = LayerNorm.apply(*inputs)
    theirs = torch.nn.functional.layer_norm(inputs[0], (200,), *inputs[1:])
    dy = torch.randn_like(ours) / 8
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, dy) for y in (ours, theirs)))
    print("layer_norm_training agrees with PyTorch")
