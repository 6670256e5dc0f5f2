"""Names the arguments of a call, so that it does not matter which were given by keyword."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, nn

from tensmith.errors import TensmithError
from tensmith.frontend.trees import Structure, flatten

_ANYTHING = Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


@dataclass(frozen=True)
class Call:
    arguments: Structure  # of a dict from each name to its value, in the parameters' order
    positional: int  # how many of those, from the first, are passed by position
    tensors: Sequence[Tensor]
    keywords: Sequence[str] = ()  # in the order that they were given

    @property
    def order(self) -> list[str]:
        """The names of the arguments as the caller wrote them."""
        return [*(n for n in self.arguments.keys or () if n not in self.keywords), *self.keywords]

    def unpack(self, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments, from what `arguments` builds."""
        pairs = list(named.items())
        return [value for _, value in pairs[: self.positional]], dict(pairs[self.positional :])


def signature_of(model: Callable[..., Any]) -> Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):  # written in C
        return _ANYTHING


def bind(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise TensmithError(f"the model takes ({names}), but: {error}") from None
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is Parameter.VAR_POSITIONAL:
            named |= {f"{name}_{number}": item for number, item in enumerate(value)}
        else:
            named |= value if kind is Parameter.VAR_KEYWORD else {name: value}
    tensors: list[Tensor] = []
    call = Call(flatten(named, tensors, "argument"), len(bound.args), tensors, tuple(kwargs))
    for number, tensor in enumerate(tensors):
        if not is_ordinary(tensor):
            name = list(call.arguments.tensor_names(""))[number]
            kind_name = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
            raise TensmithError(
                f"argument {name} must be a dense tensor on the CPU, "
                f"but is a {kind_name} tensor on {tensor.device}"
            )
    return call


def is_ordinary(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
