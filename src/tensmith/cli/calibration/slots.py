"""The tensors that a model takes, which calibration data has to fill."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tensmith.cli.models.subject import Subject
from tensmith.cli.shapes import spell_shape
from tensmith.errors import TensmithError
from tensmith.frontend.calls import bind, signature_of
from tensmith.interface.batches import Named

T = TypeVar("T")

MOST_ITEMS = 512  # images or texts; more would not change a range


class Slots:
    def __init__(self, subject: Subject, is_dynamic: bool) -> None:
        self._call = bind(signature_of(subject.eager), *subject.inputs)
        self._is_dynamic = is_dynamic
        names = self._call.arguments.tensor_names("")
        self.examples = dict(zip(names, self._call.tensors, strict=True))

    def batch(self, source: str, given: Mapping[str, Any]) -> Named:
        """An input that is not `given` keeps the example's value."""
        for name, value in given.items():
            if not self.fits(name, value.shape):
                raise TensmithError(
                    f"calibration {source} has the shape {spell_shape(value.shape)}, but input "
                    f"{name!r} takes {spell_shape(self.examples[name].shape)}, at any batch size"
                )
        return Named(source, self._call.arguments.build(iter({**self.examples, **given}.values())))

    def fits(self, name: str, shape: Sequence[int]) -> bool:
        """Whether it is that of a batch, or of one item. Dynamic sizes are left to the compiler."""
        wanted = tuple(self.examples[name].shape)
        if self._is_dynamic:
            return len(shape) in (len(wanted), len(wanted) - 1)
        return wanted[1:] == tuple(shape) or (len(shape) == len(wanted) and wanted[1:] == shape[1:])


def spread_out(items: Sequence[T]) -> list[T]:
    """As many as are needed, evenly spaced, for a collection is often sorted by kind."""
    count = min(len(items), MOST_ITEMS)
    return [items[number * len(items) // count] for number in range(count)]
