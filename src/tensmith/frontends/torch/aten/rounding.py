"""Which operands eager rounds to a 16-bit result's type before it computes.

    bfloat16(1) + 0.00391   ->   1 + bfloat16(0.00391)
    bfloat16(3) * 0.00391   ->   3 * 0.00391

It converts every tensor to the common type, and a number that stands for a tensor too. A setting,
such as a slope, stays in float32. These tables have the exceptions.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tensmith.frontends.torch import internals

HALVES = (torch.float16, torch.bfloat16)

_OPERANDS = ("self", "input", "other", "exponent")  # even if they are numbers
_ROUNDED_SETTINGS = {
    **dict.fromkeys(("add", "sub", "rsub", "index_add"), "alpha"),
    "scatter": "value",
}
# A second operand of one element stays wide in these, and on a GPU any number does.
_SCALINGS = ("mul", "div", "floor_divide", "ldexp")
_SCALINGS_ON_GPU = (*_SCALINGS, "add", "sub", "rsub")


def may_round(target: Any) -> bool:
    if not isinstance(target, internals.Operator):
        return False
    return torch.Tag.pointwise in target.tags or target.overloadpacket.__name__ in _ROUNDED_SETTINGS


def rounded_in_eager(target: Any, examples: Mapping[str, Any], dtype: object) -> Iterator[str]:
    """The names of the arguments that lose precision so, if the result has this type."""
    if dtype not in HALVES or not may_round(target):
        return
    name = target.overloadpacket.__name__
    is_on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in examples.values())
    for formal, x in examples.items():
        if isinstance(x, Tensor):
            is_wider = x.dtype not in (dtype, torch.bool) and formal != "index"
            is_number = x.is_cpu and all(isinstance(n, int) and n == 1 for n in x.shape)
        else:
            is_operand = formal in (*_OPERANDS, _ROUNDED_SETTINGS.get(name))
            is_wider, is_number = is_operand and x is not None, True
        scales = name in _SCALINGS_ON_GPU if is_on_gpu else name in _SCALINGS and formal == "other"
        if is_wider and not (scales and is_number):
            yield formal
