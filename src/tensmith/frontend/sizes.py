"""Translates PyTorch's element types and symbolic sizes."""

import numpy as np
import torch

from tensmith.core.dtypes import DTYPES, DType
from tensmith.frontend.problems import Unsupported

TORCH_DTYPES = {dtype: torch.from_numpy(np.empty(0, dtype)).dtype for dtype in DTYPES}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Unsupported(f"{dtype} is not supported")
    return _DTYPES[dtype]
