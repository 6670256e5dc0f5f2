"""Chooses the decompositions that reduce ATen's long tail to the operators that we import."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from tensmith.core.dtypes import FLOAT32, convert
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.aten import RULES
from tensmith.frontends.torch.aten.rounding import may_round, rounded_in_eager
from tensmith.frontends.torch.dtypes import dtype_of

aten = torch.ops.aten

# These have a decomposition that export's own table leaves out.
_FURTHER = (
    *("addcdiv", "addcmul", "aminmax", "baddbmm", "dist", "elu", "isin"),
    *("linalg_vector_norm", "ldexp", "std", "std_mean", "_euclidean_dist"),
    "miopen_batch_norm",
)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The decomposition table. An operator that has an import rule stays whole."""
    table = torch.export.default_decompositions().materialize()
    table = internals.further_decompositions(*_FURTHER) | table
    table[internals.check_linalg_errors] = _check_info
    table[aten.one_hot.default] = _one_hot
    # Not every release of PyTorch that we support has these.
    later = {"linalg_matrix_sqrth": _matrix_root, "linalg_polar": _polar}
    table |= {getattr(aten, name).default: x for name, x in later.items() if hasattr(aten, name)}
    return {op: _after_rounding(op, split) for op, split in table.items() if op not in RULES}


def _check_info(info: Tensor, name: str, *, is_matrix: bool) -> None:
    """On the CPU, for an assertion that fails on a GPU leaves the device unusable."""
    fault = "not positive-definite" if "cholesky" in name else "singular"
    aten._assert_async.msg((info == 0).all().cpu(), f"{name}: the matrix is {fault}")


def _one_hot(labels: Tensor, count: int) -> Tensor:
    """With eager's check, which PyTorch 2.11 leaves out of a trace."""
    is_known = (labels >= 0) & (labels < count)
    aten._assert_async.msg(is_known.all(), "one_hot: a class is negative, or not below num_classes")
    return (labels[..., None] == torch.arange(count, device=labels.device)).to(torch.int64)


def _matrix_root(x: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(x)
    return _hermitian(values.clamp(min=0).sqrt(), vectors)


def _polar(x: Tensor) -> tuple[Tensor, Tensor]:
    left, values, right = torch.linalg.svd(x, full_matrices=False)
    return left @ right, _hermitian(values, right.mH)


def _hermitian(values: Tensor, vectors: Tensor) -> Tensor:
    """The matrix with these eigenvalues and eigenvectors, symmetric to the last bit."""
    x = (vectors * values[..., None, :]) @ vectors.mH
    return (x + x.mH) / 2


def _after_rounding(operator: Any, split: Callable[..., Any]) -> Callable[..., Any]:
    """Rounds the operands that eager rounds first, as a decomposition would widen them all."""
    if isinstance(split, partial) or not may_round(operator):
        return split  # Export wraps eager's own composite kernels so, and knows them by it.

    def round_and_split(*args: Any, **kwargs: Any) -> Any:
        names = list(internals.named_arguments(fx.Graph().call_function(operator)))
        given = dict(zip(names, args, strict=False)) | kwargs
        floats = [x for x in given.values() if isinstance(x, Tensor) and x.is_floating_point()]
        dtypes = {x.dtype for x in floats if x.ndim} or {x.dtype for x in floats}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        for name in list(rounded_in_eager(operator, given, dtype)):
            if isinstance(x := given[name], Tensor):
                given[name] = x.to(dtype)
            elif isinstance(x, int | float):
                given[name] = convert(convert(x, FLOAT32), dtype_of(dtype))
        return split(*[given.pop(name) for name in names[: len(args)]], **given)

    return round_and_split
