"""Estimates the flops and bytes of an eager operator from its arguments and its result."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Where the left operand is, among the arguments.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "matmul", "linear", "mv", "dot"), 0),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), 1),
}
_CONVOLUTIONS = ("convolution", "_convolution", "conv1d", "conv2d", "conv3d")
# These touch only some of their first argument.
_PICKING = ("embedding", "index", "gather", "take", "scatter", "put_")


def bytes_of(name: str, func: Any, args: Sequence[Any], result: Any) -> int:
    inputs, outputs = list(_dense_tensors(args)), list(_dense_tensors([result]))
    if "empty" in name or torch.Tag.inplace_view in getattr(func, "tags", ()):
        return 0
    if name.startswith("new_") or name.endswith("_like"):
        inputs = []
    memories = {x.untyped_storage().data_ptr() for x in inputs}
    fresh = [x for x in outputs if x.untyped_storage().data_ptr() not in memories]
    if outputs and not fresh and not name.endswith("_") and not func.__name__.endswith("out"):
        return 0  # a view
    sizes = [min(x.nbytes, x.untyped_storage().nbytes()) for x in (*inputs, *fresh)]
    if name.startswith(_PICKING) and len(sizes) > 1:
        sizes[0] = min(sizes[0], max(sizes[1:]))
    return sum(sizes)


def flops_of(name: str, args: Sequence[Any], result: Any) -> tuple[int, int]:
    """The flops and bit width of a GEMM, convolution or attention. Other operators have 0."""
    output = result[0] if isinstance(result, tuple) and result else result
    if not (_is_dense(output) and all(_is_dense(x) for x in args if isinstance(x, Tensor))):
        return 0, 32
    terms = 0
    # An operator of another library may have the same name, and other arguments.
    with contextlib.suppress(AttributeError, IndexError, TypeError):
        if name in _PRODUCTS:
            terms = output.numel() * args[_PRODUCTS[name]].shape[-1]
        elif name in _CONVOLUTIONS or name.startswith("conv_transpose"):
            is_transposed = "transpose" in name or (name.endswith("convolution") and args[6])
            terms = (args[0] if is_transposed else output).numel() * math.prod(args[1].shape[1:])
        elif "scaled_dot_product" in name and "backward" not in name:
            terms = (args[0].numel() + output.numel()) * args[1].shape[-2]
    return 2 * terms, 8 * output.itemsize


def _is_dense(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.is_cpu and not value.is_nested
    return is_plain and value.layout is torch.strided and _has_memory(value)


def _has_memory(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:  # as for the zeros of forward-mode gradients
        return False
    return True


def _dense_tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _dense_tensors(value)
        elif _is_dense(value):
            yield value
