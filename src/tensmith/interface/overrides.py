"""Refuses what changes a call's meaning from outside the model, where a trace cannot see it.

The tracer stands a plain tensor in for each argument, and compiled code dispatches no operator.
"""

from collections.abc import Container

from torch import Tensor, nn

from tensmith.errors import TensmithError
from tensmith.frontend import internals
from tensmith.frontend.calls import Call
from tensmith.frontend.changes.reach import is_model_code

_OR_DYNAMO = 'or use torch.compile(model, backend="tensmith")'


def check_dispatch(call: Call) -> None:
    """PyTorch's own modes, such as `torch.device` or its FLOP counter, change no value."""
    for mode in internals.active_modes():
        if is_model_code(type(mode).__module__):
            raise TensmithError(
                f"the mode {type(mode).__name__} is active, and cannot see inside compiled code: "
                "enter it inside the model, or make the call outside it"
            )
    for name, tensor in _named(call):
        if type(tensor) not in (Tensor, nn.Parameter):
            raise TensmithError(
                f"argument {name} is a {type(tensor).__name__}, whose behaviour compiled code "
                f"would lose: pass {name}.as_subclass(torch.Tensor), {_OR_DYNAMO}"
            )


def check_attributes(call: Call, used: Container[str]) -> None:
    """`used` has the names of all attributes that the model's code may read."""
    for name, tensor in _named(call):
        for attribute in vars(tensor):
            if attribute in used:
                raise TensmithError(
                    f"argument {name} has the Python attribute {attribute!r}, which the model may "
                    f"read: pass that as an argument of its own, {_OR_DYNAMO}"
                )


def _named(call: Call) -> list[tuple[str, Tensor]]:
    return list(zip(call.arguments.tensor_names(""), call.tensors, strict=True))
