"""Names the arguments of a call, so that it does not matter which were given by keyword."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, nn

from tensmith.core.trees import Tree
from tensmith.errors import TensmithError
from tensmith.frontends.torch.trees import Structure, flatten

CPU = torch.device("cpu")
_ANYTHING = Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


@dataclass(frozen=True)
class Call:
    arguments: Structure  # of a dict from each name to its value, in the parameters' order
    positional: int  # how many of those, from the first, are passed by position
    tensors: Sequence[Tensor]
    keywords: Sequence[str] = ()  # in the order that they were given
    device: torch.device = CPU  # of the tensors
    skipped: tuple[tuple[int, str, Any], ...] = ()  # the position, name and default of each
    # A trace takes the tensors for distinct and contiguous, but for what these two say.
    aliases: Mapping[int, int] = field(default_factory=dict)  # the earlier place of the same tensor
    strides: tuple[tuple[int, ...], ...] = ()

    def without_data(self, shapes: Sequence[Sequence[int]] = ()) -> "Call":
        """Enough to trace again, at its own shapes or these. It keeps no caller's memory alive."""
        pairs = zip(self.tensors, shapes or [x.shape for x in self.tensors], strict=False)
        return replace(
            self, tensors=[torch.empty(n, dtype=x.dtype, device="meta") for x, n in pairs]
        )

    @property
    def order(self) -> list[str]:
        """The names of the arguments as the caller wrote them."""
        return [*(n for n in self.arguments.keys or () if n not in self.keywords), *self.keywords]

    def tree(self) -> Tree:
        """For a file, in which a skipped parameter keeps its position, fixed at its default."""
        tree = self.arguments.tree()
        keys, children = list(tree.keys), list(tree.children)
        for position, name, default in self.skipped:
            is_plain = type(default) in (bool, int, float, str, type(None))
            keys.insert(position, name)
            children.insert(
                position, Tree("constant", value=default if is_plain else "its default")
            )
        return Tree("dict", tuple(children), tuple(keys))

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
    if kwargs:
        call = replace(call, skipped=_skipped(signature, bound.arguments))
    return call if all(map(is_ordinary, tensors)) else replace(call, device=_gpu_of(call))


def _skipped(signature: Signature, given: Mapping[str, Any]) -> tuple[tuple[int, str, Any], ...]:
    positional = [x for x in signature.parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    last = max((n for n, x in enumerate(positional) if x.name in given), default=0)
    return tuple(
        (n, x.name, x.default) for n, x in enumerate(positional[:last]) if x.name not in given
    )


def _gpu_of(call: Call) -> torch.device:
    """The one that holds the tensors. As in eager, one with no axes may stay on the CPU."""
    named = list(zip(call.arguments.tensor_names, call.tensors, strict=True))
    for name, tensor in named:
        if not (_is_dense(tensor) and (tensor.is_cpu or tensor.is_cuda)):
            kind_name = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
            place = "the CPU" if tensor.is_cpu else "the CPU or a GPU"
            raise TensmithError(
                f"argument {name} must be a dense tensor on {place}, "
                f"but is a {kind_name} tensor on {tensor.device}"
            )
    first, device = next((name, tensor.device) for name, tensor in named if tensor.is_cuda)
    for name, tensor in named:
        if tensor.device != device and (tensor.ndim or tensor.is_cuda):
            raise mixed_devices(f"argument {name}", tensor.device, f"argument {first}", device)
    return device


def mixed_devices(one: str, here: torch.device, other: str, there: torch.device) -> TensmithError:
    return TensmithError(
        f"{one} is on {here}, but {other} is on {there}: "
        "move the model and its arguments to one device"
    )


def is_ordinary(tensor: Tensor) -> bool:
    return tensor.is_cpu and _is_dense(tensor)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested
