"""Checks the indices that some of eager's kernels trust.

Made-up arguments may name a row that a shrunken tensor lacks. Such a kernel would then write or
read outside its memory, and end the process.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, fx

from tensmith.frontends.torch import internals
from tensmith.frontends.torch.draws import all_nodes


def _regions_fit(x: Tensor, regions: Tensor, *_: Any) -> bool:
    images = regions[:, 0]
    return bool(((images > -1) & (images < (len(x) if x.numel() else 0))).all())


def _offsets_fit(table: Tensor, index: Tensor, offsets: Tensor, *settings: Any) -> bool:
    has_end = len(settings) > 4 and settings[4]
    return bool((offsets.diff() >= 0).all() and (not has_end or offsets[-1] == len(index)))


_CHECKS: dict[str, Callable[..., bool]] = {
    "torchvision.roi_align.default": _regions_fit,
    "aten._embedding_bag.default": _offsets_fit,
    "aten._embedding_bag_forward_only.default": _offsets_fit,
}


class _Checking(internals.DispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(func) in _CHECKS and not _CHECKS[str(func)](*args):
            raise IndexError(f"{func} is given an index out of range")
        return func(*args, **(kwargs or {}))


def checked_indices(traced: fx.GraphModule) -> AbstractContextManager[Any]:
    """In here, the model that was traced so raises instead."""
    needs_checks = any(str(node.target) in _CHECKS for node in all_nodes(traced))
    return _Checking() if needs_checks else nullcontext()  # type: ignore[no-untyped-call]
