"""Refuses what changes a call's meaning from outside the model, where a trace cannot see it.

The tracer stands a plain tensor in for each argument, and compiled code dispatches no operator.
"""

from collections.abc import Callable

from torch import Tensor

from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.changes.reach import is_model_code
from tensmith.frontends.torch.stand_ins import has_overrides

_OR_DYNAMO = 'or use torch.compile(model, backend="tensmith")'


def check_dispatch(call: Call) -> None:
    """PyTorch's own modes, such as `torch.device` or its FLOP counter, change no value."""
    for mode in internals.active_modes():
        if is_model_code(type(mode).__module__):
            raise TensmithError(
                f"the mode {type(mode).__name__} is active, and cannot see inside compiled code: "
                "enter it inside the model, or make the call outside it"
            )
    check_arguments(call, lambda name: False)


def check_arguments(call: Call, is_used: Callable[[str], bool]) -> None:
    """`is_used` tells whether the model's code may read an attribute or a global of some name."""
    if all(type(x) is Tensor and not vars(x) for x in call.tensors):
        return  # Nearly every call, which need not spell out its arguments' names.
    for name, tensor in zip(call.arguments.tensor_names, call.tensors, strict=True):
        if internals.is_traced(tensor):
            continue
        if has_overrides(tensor, is_used):
            raise TensmithError(
                f"argument {name} is a {type(tensor).__name__}, whose behaviour compiled code "
                f"would lose: pass {name}.as_subclass(torch.Tensor), {_OR_DYNAMO}"
            )
        if (attribute := next(filter(is_used, vars(tensor)), None)) is not None:
            raise TensmithError(
                f"argument {name} has the Python attribute {attribute!r}, which the model may "
                f"read: pass that as an argument of its own, {_OR_DYNAMO}"
            )
