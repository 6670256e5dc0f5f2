"""Compares a compiled model's results with eager's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Far above what another order of additions does to a deep float32 network, which is about 1e-5.
MAX_ERROR = 1e-3
_MAX_ROUNDINGS = 8  # the limit for 16-bit floats, in units of their precision


def disagreement(results: Sequence[Tensor], references: Sequence[Tensor]) -> str | None:
    """How the results differ from eager's, if by more than rounding explains."""
    if len(results) != len(references):
        return f"it has {len(results)} outputs, and eager has {len(references)}"
    for index, (result, reference) in enumerate(zip(results, references, strict=True)):
        if (result.dtype, result.shape) != (reference.dtype, reference.shape):
            return f"output {index} is {_spelled(result)}, not {_spelled(reference)}"
        error, limit = peak_error(result, reference), _limit(reference.dtype)
        if not error <= limit:
            return f"output {index} has a peak relative error of {error:.1e}, over {limit:.0e}"
    return None


def peak_error(result: Tensor, reference: Tensor) -> float:
    """The largest difference over the largest magnitude; for integers, the share that differ."""
    if not reference.numel():
        return 0.0
    if not (reference.is_floating_point() or reference.is_complex()):
        return float((result != reference).double().mean())
    result, reference = _computable(result), _computable(reference)
    same = (result == reference) | (result.isnan() & reference.isnan())
    if not (same | (result.isfinite() & reference.isfinite())).all():
        return math.inf
    wide = torch.promote_types(reference.dtype, torch.float64)
    difference = (result.to(wide) - reference.to(wide)).masked_fill(same, 0).abs().max()
    scale = reference.masked_fill(~reference.isfinite(), 0).abs().max()
    return float(difference) / (float(scale) or 1.0)


def is_degenerate(reference: Tensor) -> bool:
    """Whether it holds nothing but zeros, infinities and NaNs, as a wrong result might too."""
    reference = _computable(reference)
    return not (reference.isfinite() & (reference != 0)).any()


def _computable(tensor: Tensor) -> Tensor:
    """PyTorch has few operators for FP8."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _limit(dtype: torch.dtype) -> float:
    precision = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    return max(MAX_ERROR, precision * (1 if dtype.itemsize == 1 else _MAX_ROUNDINGS))


def _spelled(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"
