"""Which of PyTorch's decompositions lead from ATen's long tail to the operators that we import."""

from collections.abc import Callable
from typing import Any

import torch

from tensmith.frontend import internals
from tensmith.frontend.aten import RULES

# These have a decomposition that export's own table leaves out.
_FURTHER = (
    *("addcdiv", "addcmul", "aminmax", "baddbmm", "dist", "elu", "grid_sampler_2d", "isin"),
    *("linalg_vector_norm", "native_dropout", "ldexp", "std", "std_mean", "_euclidean_dist"),
    "miopen_batch_norm",
)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """An operator that has a rule stays whole."""
    table = torch.export.default_decompositions().materialize()
    table = internals.further_decompositions(*_FURTHER) | table
    return {operator: split for operator, split in table.items() if operator not in RULES}
