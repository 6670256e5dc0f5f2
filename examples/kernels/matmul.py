"""A matrix product. Each program sums one tile of the result, in float32."""

import torch

import tensmith
import tensmith.language as tl


@tensmith.jit
def matmul_kernel(
    a, b, c, m, n, k, a_row, a_column, b_row, b_column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    steps = tl.arange(0, DEPTH)
    lefts = a + rows * a_row + steps[None, :] * a_column
    rights = b + steps[:, None] * b_row + columns * b_column
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, k, DEPTH):
        left = tl.load(lefts, mask=(rows < m) & (steps[None, :] < k - done), other=0.0)
        right = tl.load(rights, mask=(steps[:, None] < k - done) & (columns < n), other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
        lefts += DEPTH * a_column
        rights += DEPTH * b_row
    tl.store(c + rows * n + columns, sums, mask=(rows < m) & (columns < n))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    side, depth = (128, 64) if a.is_cpu else (64, 32)  # A core has more cache than a GPU's block.
    grid = tensmith.cdiv(m, side), tensmith.cdiv(n, side)
    matmul_kernel[grid](
        a, b, c, m, n, k, *a.stride(), *b.stride(), ROWS=side, COLUMNS=side, DEPTH=depth
    )
    return c


if __name__ == "__main__":
    a, b = torch.randn(300, 200).half(), torch.randn(200, 177).half()
    torch.testing.assert_close(matmul(a, b), (a.float() @ b.float()).half(), rtol=2e-3, atol=1e-3)
    print("matmul agrees with PyTorch")
