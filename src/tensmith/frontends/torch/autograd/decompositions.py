"""The decompositions for a graph that was traced below autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensmith.frontends.torch import internals
from tensmith.frontends.torch.aten import RULES
from tensmith.frontends.torch.autograd.derivatives import DERIVATIVES
from tensmith.frontends.torch.decompositions import decompositions


def training_decompositions() -> dict[Any, Callable[..., Any]]:
    # Autograd has already opened the composite operators, which export's table wraps so.
    plain = {op: split for op, split in decompositions().items() if not isinstance(split, partial)}
    table = internals.backward_decompositions() | plain | DERIVATIVES
    return {op: split for op, split in table.items() if op not in RULES}
