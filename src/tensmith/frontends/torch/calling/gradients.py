"""Connects compiled code to autograd. A backward pass that cannot be served raises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals

# From the arguments, which of them want a gradient, and those of the results.
Pull = Callable[[Sequence[Tensor], Sequence[bool], Sequence[Tensor | None]], Sequence[Any]]


@dataclass(frozen=True)
class Flow:
    """The way from a call's results back to its arguments, of which some require a gradient."""

    arguments: Sequence[Tensor]
    pull: Pull

    def attach(self, results: list[Tensor]) -> list[Tensor]:
        return list(_Call.apply(self, results, *self.arguments)) if results else results  # type: ignore[no-untyped-call]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, flow: Flow, results: list[Tensor], *arguments: Tensor) -> Any:
        context.pull = flow.pull
        context.set_materialize_grads(False)
        context.save_for_backward(*(x.clone() if x.is_inference() else x for x in arguments))
        return tuple(results)  # In a list they are no inputs, and so do not become views.

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> Any:
        if isinstance(context.pull, Refusal):
            raise context.pull.error
        arguments = context.saved_tensors
        with torch.no_grad():
            found = context.pull(arguments, context.needs_input_grad[2:], seeds)
        if torch.is_grad_enabled():  # as with create_graph=True
            sources = [*arguments, *(x for x in seeds if x is not None)]
            barred = Flow(sources, Refusal("it is that of a gradient"))
            found = [x if x is None else barred.attach([x])[0] for x in found]
        return None, None, *found


@dataclass(frozen=True)
class Refusal:
    reason: str

    @property
    def error(self) -> TensmithError:
        return TensmithError(
            f"no gradient flows through compiled code here, because {self.reason}. Detach the "
            'argument that requires one, or use torch.compile(model, backend="tensmith").'
        )

    def __call__(self, *_: Any) -> Sequence[Any]:
        raise self.error


def is_wanted(tensors: Sequence[Tensor]) -> bool:
    """Whether a gradient may be asked for."""
    duals = map(forward_ad.unpack_dual, tensors if internals.in_forward_mode() else ())
    if any(dual.tangent is not None for dual in duals):
        raise Refusal("it is one in forward mode").error
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def refuse_leaf(name: str, tensor: Tensor) -> None:
    """Eager does not change one in place either."""
    base = internals.base_of(tensor)
    if tensor.requires_grad and (tensor if base is None else base).is_leaf:
        raise TensmithError(
            f"the model changes {name!r} in place, but it is a leaf that requires a gradient: "
            "call the model under torch.no_grad(), or pass a copy"
        )
