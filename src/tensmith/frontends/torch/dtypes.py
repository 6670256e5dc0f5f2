"""PyTorch's element types and ours, and tensors as arrays."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from tensmith.core.dtypes import (
    DTYPES,
    EXOTIC,
    PART,
    WIDE_UNSIGNED,
    Array,
    DType,
    unsigned,
)
from tensmith.core.shapes import inverse
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.problems import Unsupported


def _cast_of_infinity(dtype: torch.dtype) -> float:
    with internals.outside_tracing():
        return torch.tensor(math.inf, dtype=torch.float32, device="cpu").to(dtype).item()


_DTYPES: dict[torch.dtype, DType] = {
    getattr(torch, dtype.name): dtype for dtype in (*DTYPES, *PART) if dtype not in WIDE_UNSIGNED
}
_EXOTIC = {getattr(torch, name): dtype for name, dtype in EXOTIC.items()}
_TORCH_EXOTIC = {ours: theirs for theirs, ours in _EXOTIC.items()}

# Where PyTorch's cast stops at the largest number. Which types do so depends on its version.
SATURATION = {
    dtype: largest
    for theirs, dtype in _EXOTIC.items()
    if math.isfinite(largest := _cast_of_infinity(theirs))
}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Unsupported(f"{dtype} is not supported")
    return _DTYPES[dtype]


def is_lazy(tensor: Tensor) -> bool:
    """Whether its values are the negatives or the conjugates of those in its memory."""
    return tensor.is_neg() or tensor.is_conj()


def to_array(tensor: Tensor) -> Array:
    if tensor.dtype in _EXOTIC:
        return to_memory(tensor.detach().resolve_neg().cpu()).view(_EXOTIC[tensor.dtype])
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> Tensor:
    if array.dtype in _TORCH_EXOTIC:
        return torch.from_numpy(array.view(unsigned(array.dtype))).view(_TORCH_EXOTIC[array.dtype])
    return torch.from_numpy(array)


def to_memory(tensor: Tensor) -> Array:
    """An array over the very memory of a tensor, whatever its elements mean."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    plain = getattr(torch, f"int{8 * min(8, tensor.element_size())}")
    return (
        to_array(tensor)
        if tensor.is_complex() or tensor.is_neg()
        else tensor.detach().view(plain).numpy()
    )


def to_addresses(tensor: Tensor) -> Array:
    """An array that tells where a tensor's elements are. For one on a GPU, it must not be read."""
    if tensor.is_cpu:
        return to_memory(tensor)
    if not tensor.numel():
        return np.empty(0)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def laid_out_like(tensor: Tensor, example: Tensor) -> Tensor:
    """With its axes in the order that a traced tensor has, on which a view of it may depend."""
    if tensor.layout is not torch.strided:
        return tensor
    order = axis_order(example)
    return tensor.permute(order).contiguous().permute(inverse(order))


def axis_order(example: Tensor) -> list[int]:
    """From the outermost in memory. One that is broadcast is taken for row-major."""
    steps = [n if isinstance(n, int) else internals.hint_of(n) for n in example.stride()]
    return sorted(range(example.ndim), key=lambda axis: 0 if 0 in steps else -steps[axis])
