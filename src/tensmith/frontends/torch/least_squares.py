"""`torch.linalg.lstsq` in other operators. Export cannot trace it, for its residuals' shape."""

import math
from typing import Any

import torch
from torch import Tensor, linalg


def least_squares(
    input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> Any:
    """Where a lack of rank would leave eager's residuals empty, these are NaN."""
    driver, is_vector = (driver or "gelsy").lower(), b.ndim == input.ndim - 1
    # Given an rcond, gelsy truncates a pivoted QR, which gives another solution than the SVD.
    is_known = driver in ("gels", "gelsd", "gelss") or (driver == "gelsy" and rcond is None)
    is_real = input.dtype == b.dtype and b.dtype in (torch.float32, torch.float64)
    if not (is_known and is_real and input.is_cpu and (is_vector or b.ndim == input.ndim)):
        return linalg.lstsq(input, b, rcond, driver=driver)
    rows, columns = input.shape[-2:]
    x, y = input.double(), (b[..., None] if is_vector else b).double()
    x = x.expand(*torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]), rows, columns)
    residuals = values = x.new_empty(0)
    if driver == "gels":
        solution, rank = _with_full_rank(x, y), x.new_empty(0, dtype=torch.int64)
    else:
        epsilon = torch.finfo(b.dtype).eps
        rcond = epsilon * torch.sym_max(rows, columns) if rcond is None else rcond
        u, s, vh = linalg.svd(x, full_matrices=False)
        counts = s > s[..., :1] * (epsilon if rcond < 0 else rcond)
        solution = vh.mT @ (torch.where(counts, 1 / s, 0)[..., None] * (u.mT @ y))
        rank, values = counts.sum(-1), values if driver == "gelsy" else s
    if driver != "gelsy" and rows > columns:
        residuals = (x @ solution - y).square().sum(-2).where((rank == columns).all(), math.nan)
    solution = solution[..., 0] if is_vector else solution
    results = solution.to(b.dtype), residuals.to(b.dtype), rank, values.to(b.dtype)
    return torch.return_types.linalg_lstsq(results)  # type: ignore[attr-defined]


def _with_full_rank(x: Tensor, y: Tensor) -> Any:
    is_tall = x.shape[-2] >= x.shape[-1]
    q, r = linalg.qr(x if is_tall else x.mT)
    is_regular = (r.diagonal(0, -2, -1) != 0).all()
    torch.ops.aten._assert_async.msg(is_regular, "linalg.lstsq: the matrix does not have full rank")
    if is_tall:
        return linalg.solve_triangular(r, q.mT @ y, upper=True)
    return q @ linalg.solve_triangular(r.mT, y, upper=False)
