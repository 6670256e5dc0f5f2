"""PyTorch's element types and ours, and tensors as arrays."""

import torch
from torch import Tensor

from tensmith.core.dtypes import BFLOAT16, DTYPES, FLOAT32, HALVES, INT16, Array, DType
from tensmith.frontend import internals
from tensmith.frontend.problems import Unsupported

_DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.name): dtype for dtype in DTYPES}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Unsupported(f"{dtype} is not supported")
    return _DTYPES[dtype]


def working(dtype: DType) -> DType:
    """The type that arithmetic on this one is done in."""
    return FLOAT32 if dtype in HALVES else dtype


def to_array(tensor: Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> Tensor:
    if array.dtype is BFLOAT16:
        return torch.from_numpy(array.view(INT16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_memory(tensor: Tensor) -> Array:
    """An array over the very memory of a tensor, whatever its elements mean."""
    plain = getattr(torch, f"int{8 * min(8, tensor.element_size())}")
    return (
        to_array(tensor)
        if tensor.is_complex() or tensor.is_neg()
        else tensor.detach().view(plain).numpy()
    )


def laid_out_like(tensor: Tensor, example: Tensor) -> Tensor:
    """With its axes in the order that a traced tensor has, on which a view of it may depend."""
    if tensor.layout is not torch.strided:
        return tensor
    steps = [n if isinstance(n, int) else internals.hint_of(n) for n in example.stride()]
    order = sorted(range(tensor.ndim), key=lambda axis: -steps[axis])
    if 0 in steps:
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([order.index(a) for a in range(tensor.ndim)])
