"""An opaque operator for torchvision's `batched_nms`, which torch.export cannot trace.

That function branches on the number of boxes, and then loops over the classes that occur.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

MOST_SHIFTED = 4000  # coordinates, up to which torchvision suppresses all classes in one go
_MODULE = "torchvision.ops.boxes"
_NAME = "tensmith::batched_nms"


def _run(boxes: Tensor, *others: Any) -> Any:
    are_few = boxes.numel() <= (MOST_SHIFTED if boxes.is_cpu else 100_000)
    way = "coordinate_trick" if are_few else "vanilla"
    return getattr(sys.modules[_MODULE], f"_batched_nms_{way}")(boxes, *others)


def _result_like(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


torch.library.define(_NAME, "(Tensor boxes, Tensor scores, Tensor idxs, float limit) -> Tensor")
torch.library.impl(_NAME, ("CPU", "CUDA"), _run)
torch.library.register_fake(_NAME, _result_like)


def _stand_in(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    return torch.ops.tensmith.batched_nms(boxes, scores, idxs, iou_threshold)


@contextmanager
def opaque_batched_nms() -> Iterator[None]:
    """Swaps the function's code, since a model may have imported it under any name."""
    function = getattr(sys.modules.get(_MODULE), "batched_nms", _stand_in)
    own, function.__code__ = function.__code__, _stand_in.__code__
    try:
        yield
    finally:
        function.__code__ = own
