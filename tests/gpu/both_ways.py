"""Interprets and compiles one kernel, in turns. It runs with and without TRITON_INTERPRET."""

import torch
import triton
import triton.language as tl

from tensmith.targets.gpu.without_gpu import compile_for, interpret, wants_interpreter


@triton.jit
def below_peak(x):
    return x - tl.max(x, 0)


@triton.jit
def softmax(x, out, length, step, BLOCK: tl.constexpr = 32):
    at, inside = tl.program_id(0) * length + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < length
    weights = tl.exp(below_peak(tl.load(x + at * step, inside, -float("inf"))))
    tl.store(out + at, weights / weights.sum(0), inside)


def main():
    x = torch.randn(3, 16)
    if wants_interpreter():
        softmax[(3,)](x, torch.empty_like(x), 16, 1)
    for target, binary in (("cuda:90", "cubin"), ("hip:gfx942", "hsaco")):
        kernel = compile_for(softmax, (x, x, 16, 1), {"num_warps": 2}, target)
        assert kernel.asm[binary] and kernel.metadata.num_warps == 2
        (head,) = (line for line in kernel.asm["ttgir"].splitlines() if "tt.func" in line)
        assert head.count("tt.divisibility = 16") == 3 and "%step" not in head, head
        out = torch.empty_like(x, dtype=torch.bfloat16)
        interpret(softmax, (3,), (x, out, 16, 1), {"num_warps": 2})
        assert out.equal(x.softmax(1).bfloat16())


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
