"""Turns a user's batches of data into calls like the example's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensmith.core.dtypes import FLOAT32, NARROW_FLOATS
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calls import Call, is_ordinary


@dataclass(frozen=True)
class Named:
    """A batch that is known by something better than its number, such as a file."""

    name: str
    batch: Any


@dataclass(frozen=True)
class Sample:
    name: str  # of the batch that it is part of
    tensors: Sequence[Tensor]  # in the order of the call's
    state: Sequence[np.ndarray] = ()  # that the model has when it gets them


@dataclass(frozen=True)
class _Slot:
    number: int


def check_data(data: object, role: str) -> None:
    if isinstance(data, Tensor | np.ndarray | Mapping | str | bytes) or not _is_iterable(data):
        raise TensmithError(
            f"{role} must be an iterable of batches, such as a list or a DataLoader, "
            f"got {type(data).__name__}"
        )


def _is_iterable(data: object) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def samples_of(data: Iterable[Any], call: Call, role: str) -> Iterator[Sample]:
    """A batch is cut to the example's batch size, so that memory depends on neither."""
    names = list(call.arguments.tensor_names(""))
    template = call.arguments.build(map(_Slot, range(len(names))))
    is_empty = True
    for number, item in enumerate(data):
        named = item if isinstance(item, Named) else Named(f"batch {number}", item)
        name, found = f"{role} {named.name}", dict[int, Any]()
        try:
            _pick(template, _by_argument(named.batch, template, call), "", found)
            tensors = [_like(found[n], call.tensors[n], names[n]) for n in range(len(names))]
        except TensmithError as error:
            raise TensmithError(f"{name}: {error}") from None
        for part in _cut(tensors, call.tensors):
            is_empty = False
            yield Sample(name, part)
    if is_empty:
        raise TensmithError(f"the {role} data is empty")


def _has_slots(template: Any) -> bool:
    return isinstance(template, _Slot) or any(_has_slots(x) for _, x in _children(template))


def _children(template: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(template, Mapping):
        return template.items()
    if isinstance(template, tuple | list):
        return enumerate(template)
    return getattr(template, "__dict__", {}).items()


def _by_argument(batch: Any, template: Mapping[str, Any], call: Call) -> Mapping[str, Any]:
    """What follows the arguments, such as labels, is left out."""
    needed = [name for name in call.order if _has_slots(template[name])]
    items = batch if isinstance(batch, tuple | list) else [batch]
    if items and isinstance(items[0], Mapping):
        is_one_argument = (
            needed and not isinstance(template[needed[0]], _Slot) and needed[0] not in items[0]
        )
        if not is_one_argument:
            return items[0]
    if len(needed) == 1 and isinstance(template[needed[0]], tuple | list) and items:
        is_wrapped = isinstance(items[0], tuple | list)
        return {needed[0]: items[0] if is_wrapped else items}
    is_whole_call = len(items) >= len(call.order) and not any(
        isinstance(item, Tensor)
        for name, item in zip(call.order, items, strict=False)
        if name not in needed
    )
    return dict(zip(call.order if is_whole_call else needed, items, strict=False))


def _pick(template: Any, value: Any, place: str, found: dict[int, Any]) -> None:
    if isinstance(template, _Slot):
        found[template.number] = value
        return
    for key, child in _children(template):
        if _has_slots(child):
            inner = f"{place}.{key}".removeprefix(".")
            try:
                is_indexed = isinstance(value, Mapping | tuple | list)
                item = value[key] if is_indexed else getattr(value, str(key))
            except (LookupError, TypeError, AttributeError):
                raise TensmithError(f"it has nothing for input {inner!r}") from None
            _pick(child, item, inner, found)


def _like(value: Any, example: Tensor, name: str) -> Tensor:
    if isinstance(value, np.ndarray) and value.dtype in NARROW_FLOATS:
        value = value.astype(FLOAT32)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        dtype = value.dtype.newbyteorder("=") if value.itemsize <= 8 else np.float64
        value = torch.from_numpy(value.astype(dtype, order="C"))
    if not isinstance(value, Tensor) or not is_ordinary(value):
        raise TensmithError(
            f"input {name!r} must be a tensor on the CPU, got {type(value).__name__}"
        )
    if value.is_floating_point() != example.is_floating_point() or value.is_complex():
        raise TensmithError(f"input {name!r} must be {example.dtype}, got {value.dtype}")
    if value.ndim not in (example.ndim, example.ndim - 1):
        raise TensmithError(
            f"input {name!r} has shape {tuple(value.shape)}, "
            f"but the model takes one like {tuple(example.shape)}"
        )
    tensor = value.detach().to(example.dtype)
    if tensor.is_floating_point():
        if tensor.ne(tensor).any():
            raise TensmithError(f"input {name!r} holds a NaN")
    elif value.dtype != example.dtype and not torch.equal(tensor.double(), value.double()):
        raise TensmithError(f"input {name!r} has values that {example.dtype} cannot hold")
    return tensor if tensor.ndim == example.ndim else tensor[None]


def _cut(tensors: Sequence[Tensor], examples: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """The last part is filled up from the start of the batch."""
    pairs = list(zip(tensors, examples, strict=True))
    lengths = {(len(x), len(y)) for x, y in pairs if x.ndim and len(x) != len(y)}
    if len(lengths) != 1:
        yield tensors
        return
    ((count, size),) = lengths
    for start in range(0, count, max(1, size)):
        rows = torch.arange(start, start + size) % count
        yield [x[rows] if x.ndim and (len(x), len(y)) == (count, size) else x for x, y in pairs]
