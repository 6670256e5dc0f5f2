"""Finds a model's final loss as PopTorch does: the one that is a part of no other.

A loss is the result of `identity_loss` or of one of torch's loss functions, returned or not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from tensmith.errors import TensmithError
from tensmith.frontends.torch.autograd.step import Objective

_ENDINGS = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")
_REDUCTIONS = {"sum": Tensor.sum, "mean": Tensor.mean, "none": Tensor.clone}


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Marks `x`, reduced, as a loss."""
    if not isinstance(x, Tensor):
        raise TensmithError(f"identity_loss takes a tensor, got {type(x).__name__}")
    if reduction not in tuple(_REDUCTIONS):
        raise TensmithError(
            f'the reduction of identity_loss must be "sum", "mean" or "none", got {reduction!r}'
        )
    result: Tensor
    if has_torch_function((x,)):  # so that a mode sees this call, as it sees torch's losses
        result = handle_torch_function(identity_loss, (x,), x, reduction)
    else:
        result = _REDUCTIONS[reduction](x)  # type: ignore[operator]
    return result


@dataclass(frozen=True)
class _Loss:
    name: str
    total: Tensor  # taken at once, for the model may go on to change the loss in place
    node: Any  # of the backward graph


class _Recorder(TorchFunctionMode):
    def __init__(self, losses: list[_Loss]) -> None:
        super().__init__()
        self._losses = losses

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name.endswith(_ENDINGS) and isinstance(result, Tensor) and result.requires_grad:
            self._losses.append(_Loss(name, result.sum(), result.grad_fn))
        return result


class FinalLoss(Objective):
    def __init__(self) -> None:
        self._losses: list[_Loss] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._losses = []
        with _Recorder(self._losses):
            yield

    def loss(self, result: Any) -> Tensor:
        losses, self._losses = self._losses, []
        earlier = _ancestors([x.node for x in losses])
        finals = [x for x in losses if x.node not in earlier]
        if not finals:
            raise TensmithError(
                "the model computes no loss that depends on a trainable parameter: call one of "
                "torch's loss functions in forward, or mark yours with poptorch.identity_loss"
            )
        if len(finals) > 1:
            raise TensmithError(
                f"the model computes {len(finals)} independent losses "
                f"({', '.join(x.name for x in finals)}), but a step minimises one: "
                "combine them, and pass the result to poptorch.identity_loss"
            )
        return finals[0].total


def _ancestors(nodes: list[Any]) -> set[Any]:
    """All that a backward pass reaches from these, each of which counts only if it is reached."""
    pending, found = list(nodes), set[Any]()
    for node in pending:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in found:
                found.add(earlier)
                pending.append(earlier)
    return found
