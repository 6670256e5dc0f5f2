"""Makes a backward pass through compiled code raise, where it would lose a share of a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals

_NO_GRADIENTS = (
    "compiled code is for inference, and no gradient flows through it to the argument that "
    "requires one. Run the model itself there, or detach that argument."
)


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)  # In a list they are no inputs, and so do not become views.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise TensmithError(_NO_GRADIENTS)


def sources_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that a gradient may be asked for."""
    duals = map(forward_ad.unpack_dual, tensors if internals.in_forward_mode() else ())
    if any(dual.tangent is not None for dual in duals):
        raise TensmithError(_NO_GRADIENTS)
    return [x for x in tensors if x.requires_grad] if torch.is_grad_enabled() else []


def barred(results: list[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    return list(_Barrier.apply(results, *sources)) if sources and results else results  # type: ignore[no-untyped-call]


def refuse_leaf(name: str, tensor: Tensor) -> None:
    """Eager does not change one in place either."""
    base = internals.base_of(tensor)
    if tensor.requires_grad and (tensor if base is None else base).is_leaf:
        raise TensmithError(
            f"the model changes {name!r} in place, but it is a leaf that requires a gradient: "
            "call the model under torch.no_grad(), or pass a copy"
        )
