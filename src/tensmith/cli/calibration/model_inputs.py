"""Matches calibration data to the tensors that a model takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tensmith.errors import TensmithError
from tensmith.models.shapes import spell_shape
from tensmith.quant.batches import Named

T = TypeVar("T")

_MAX_ITEMS = 512  # images or texts; more would not change a range


@dataclass(frozen=True)
class ModelInputs:
    examples: Mapping[str, np.ndarray]
    nest: Callable[[Iterator[Any]], Any]  # makes a batch of one array for each
    is_dynamic: bool
    defaults: Mapping[str, int] = field(default_factory=dict)

    @property
    def required(self) -> list[str]:
        return [name for name in self.examples if name not in self.defaults]

    def batch(self, source: str, given: Mapping[str, Any]) -> Named:
        """Builds one batch. Only optional inputs, masks and positions may be missing."""
        for name, value in given.items():
            if not self.fits(name, value.shape):
                raise TensmithError(
                    f"calibration {source} has the shape {spell_shape(value.shape)}, but input "
                    f"{name!r} takes {spell_shape(self.examples[name].shape)}, at any batch size"
                )
        inputs = {**self.examples, **given}
        for name in self.examples:
            if name in given:
                continue
            if name in self.defaults:
                inputs[name] = np.full(next(iter(inputs.values())).shape, self.defaults[name])
            elif not name.endswith(("mask", "position_ids")):
                raise TensmithError(
                    f"calibration {source} has nothing for input {name!r}: calibrate on an .npz "
                    f"file with an array for each of {', '.join(self.required)}"
                )
        return Named(source, self.nest(iter(inputs.values())))

    def fits(self, name: str, shape: Sequence[int]) -> bool:
        """Whether the shape is that of a batch or of one item. Dynamic sizes are not checked."""
        wanted = tuple(self.examples[name].shape)
        if self.is_dynamic:
            return len(shape) in (len(wanted), len(wanted) - 1)
        return wanted[1:] == tuple(shape) or (len(shape) == len(wanted) and wanted[1:] == shape[1:])


def subsample(items: Iterable[T], count: int) -> list[T]:
    """Up to `_MAX_ITEMS` of `count` items, evenly spaced, as they are often sorted by class."""
    wanted = {number * count // _MAX_ITEMS for number in range(_MAX_ITEMS)}
    return [item for number, item in enumerate(items) if number in wanted]
