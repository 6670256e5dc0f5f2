"""A matrix product that finds its own tile sizes, and splits a long sum among programs."""

import torch

import tensmith
import tensmith.language as tl


def clear_result(arguments):
    arguments["c"].zero_()


def fitting(configs, arguments, **keywords):
    """Leaves out the splits that would have nothing to sum."""
    return [x for x in configs if (x.kwargs["SPLITS"] - 1) * x.kwargs["DEPTH"] <= arguments["k"]]


@tensmith.autotune(
    configs=[
        tensmith.Config({"SIDE": 64, "DEPTH": 32, "SPLITS": 1}, num_warps=4),
        tensmith.Config({"SIDE": 128, "DEPTH": 32, "SPLITS": 1}, num_warps=8),
        tensmith.Config({"SIDE": 32, "DEPTH": 64, "SPLITS": 4}, pre_hook=clear_result),
    ],
    key=["m", "n", "k"],
    prune_configs_by={"early_config_prune": fitting},
)
@tensmith.jit
def tuned_matmul_kernel(
    a, b, c, m, n, k, SIDE: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr
):
    tl.assume(n > 0)
    rows = (tl.program_id(0) * SIDE + tl.arange(0, SIDE))[:, None]
    columns = (tl.program_id(1) * SIDE + tl.arange(0, SIDE))[None, :]
    sums = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(tl.program_id(2) * DEPTH, k, SPLITS * DEPTH):
        steps = start + tl.arange(0, DEPTH)
        across, down = steps[None, :], steps[:, None]
        left = tl.load(a + rows * k + across, mask=(rows < m) & (across < k), other=0.0)
        right = tl.load(b + down * n + columns, mask=(down < k) & (columns < n), other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    inside = (rows < m) & (columns < n)
    if SPLITS == 1:
        tl.store(c + rows * n + columns, sums, mask=inside)
    else:
        tl.atomic_add(c + rows * n + columns, sums, mask=inside)


def tuned_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n, dtype=torch.float32)

    def grid(arguments):
        side = arguments["SIDE"]
        return tensmith.cdiv(m, side), tensmith.cdiv(n, side), arguments["SPLITS"]

    tuned_matmul_kernel[grid](a.contiguous(), b.contiguous(), c, m, n, k)
    return c.to(a.dtype)


if __name__ == "__main__":
    a, b = torch.randint(-3, 4, (100, 150)).float(), torch.randint(-3, 4, (150, 77)).float()
    assert torch.equal(tuned_matmul(a, b), a @ b)
    print(f"tuned_matmul agrees with PyTorch, with {tuned_matmul_kernel.best_config}")
