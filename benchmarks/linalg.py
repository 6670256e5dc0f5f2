"""Linear algebra beside eager PyTorch, on one thread: many small matrices, and single large ones.

Arguments narrow it down to the functions that they name.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, linalg

import tensmith

SHAPES = ((1, 3, 3), (4096, 3, 3), (4096, 4, 4), (256, 16, 16), (64, 64), (256, 256), (512, 512))
# Vectors are defined up to their signs, so the functions that give them are checked by values.
FUNCTIONS: dict[str, Callable[[Tensor], Any]] = {
    "inv": lambda x: [linalg.inv(x)],
    "solve": lambda x: [linalg.solve(x, x[..., :1] + 1)],
    "cholesky": lambda x: [linalg.cholesky(x)],
    "det": lambda x: [linalg.det(x)],
    "solve_triangular": lambda x: [linalg.solve_triangular(x, x, upper=True)],
    "qr": lambda x: list(linalg.qr(x)),
    "eigh": lambda x: list(linalg.eigh(x))[::-1],
    "svdvals": lambda x: [linalg.svdvals(x)],
    "svd": lambda x: [(y := linalg.svd(x)).U, y.Vh, y.S],
    "matrix_exp": lambda x: [linalg.matrix_exp(x)],
}


def positive_definite(shape: tuple[int, ...]) -> Tensor:
    x = torch.randn(shape)
    return x @ x.mT / shape[-1] + 0.25 * torch.eye(shape[-1])


def least_seconds(call: Callable[[], object]) -> float:
    times, end = list[float](), time.process_time() + 0.1
    while len(times) < 3 or time.process_time() < end:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| Function | Shape | Ours, ms | Eager, ms | Eager / ours |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or FUNCTIONS:
        for shape in SHAPES:
            x, eager = positive_definite(shape), FUNCTIONS[name]
            ours = tensmith.compile(eager, threads=1)
            torch.testing.assert_close(ours(x)[-1], eager(x)[-1], rtol=1e-3, atol=1e-3)
            mine, theirs = (least_seconds(partial(f, x)) * 1e3 for f in (ours, eager))
            label = f"{name} | {'x'.join(map(str, shape))}"
            print(f"| {label} | {mine:.3f} | {theirs:.3f} | {theirs / mine:.2f} |", flush=True)


if __name__ == "__main__":
    main()
