"""Turns a user's batches of data into calls like the example's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.core.dtypes import FLOAT64, INT64, NARROW_FLOATS, Array, DType
from tensmith.core.symbolic import typical
from tensmith.core.trees import KeyPath, Tree
from tensmith.errors import TensmithError
from tensmith.graph.program import Entry, Example, Program


@dataclass(frozen=True)
class Named:
    """A batch that is known by something better than its number, such as a file."""

    name: str
    batch: Any


@dataclass(frozen=True)
class Sample:
    name: str  # of the batch that it is part of
    entry: str
    arrays: Sequence[Array]  # of the arguments. They are copies, for a loader may reuse its own.
    state: Sequence[Array] = ()  # that the entry finds when it gets them
    key: Sequence[Array] = ()  # if it draws. Every precision then meets the same numbers.

    @property
    def inputs(self) -> list[Array]:
        return [*self.arrays, *self.state, *self.key]


def check_data(data: object, role: str) -> None:
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if isinstance(data, Mapping | str | bytes) or _is_tensor(data) or not is_iterable:
        raise TensmithError(
            f"{role} must be an iterable of batches, such as a list or a DataLoader, "
            f"got {type(data).__name__}"
        )


def samples_of(data: Iterable[Any], program: Program, role: str) -> Iterator[Sample]:
    """A batch is cut to the example's batch size, so that memory depends on neither."""
    count = 0
    for number, item in enumerate(data):
        named = item if isinstance(item, Named) else Named(f"batch {number}", item)
        name = f"{role} {named.name}"
        try:
            entry, batch = _with_entry(named.batch, program)
            example = entry.example or _typical_example(entry)
            arguments = _by_argument(batch, entry.arguments, example.order)
            values = (_pick(arguments, path) for path, _ in entry.arguments.tensors())
            dtypes = (node.dtype for node in entry.graph.inputs)
            given = map(example.to_array, values)
            arrays = list(map(_like, given, dtypes, example.shapes, entry.input_names))
        except TensmithError as error:
            raise TensmithError(f"{name}: {error}") from None
        for part in _cut(arrays, example.shapes):
            count += 1
            yield Sample(name, entry.name, part, key=[np.array(count, INT64)] * entry.draws)
    if not count:
        raise TensmithError(f"the {role} data is empty")


def as_batch(sample: Sample, program: Program) -> Any:
    """What `samples_of` reads as this sample."""
    batch = program.entries[sample.entry].arguments.nest(iter(sample.arrays))
    return batch if len(program.entries) == 1 else (sample.entry, batch)


def _with_entry(item: Any, program: Program) -> tuple[Entry, Any]:
    match item, list(program.entries.values()):
        case (str() as name, batch), _ if name in program.entries:
            return program.entries[name], batch
        case _, [entry]:
            return entry, item
    names = ", ".join(map(repr, program.entries))
    raise TensmithError(f"it must be a pair of an entry's name ({names}) and a batch for that")


def _typical_example(entry: Entry) -> Example:
    inputs = entry.graph.inputs[: len(entry.input_names)]
    shapes = [tuple(map(typical, node.shape)) for node in inputs]
    return Example(shapes, list(map(str, entry.arguments.keys)))


def _is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def _by_argument(batch: Any, arguments: Tree, order: Sequence[str]) -> Mapping[str, Any]:
    """What follows the arguments, such as labels, is left out."""
    trees = dict(arguments.items())
    needed = [name for name in order if any(trees[name].tensors())]
    first = trees[needed[0]].kind if needed else "tensor"
    items = batch if isinstance(batch, tuple | list) else [batch]
    if items and isinstance(items[0], Mapping) and (first == "tensor" or needed[0] in items[0]):
        return items[0]
    if len(needed) == 1 and first in ("tuple", "list") and items:
        is_wrapped = isinstance(items[0], tuple | list)
        return {needed[0]: items[0] if is_wrapped else items}
    is_whole_call = len(items) >= len(order) and not any(
        _is_tensor(item) for name, item in zip(order, items, strict=False) if name not in needed
    )
    return dict(zip(order if is_whole_call else needed, items, strict=False))


def _pick(value: Any, path: KeyPath) -> Any:
    for depth, key in enumerate(path, 1):
        try:
            is_indexed = isinstance(value, Mapping | tuple | list)
            value = value[key] if is_indexed else getattr(value, str(key))
        except (LookupError, TypeError, AttributeError):
            place = ".".join(map(str, path[:depth]))
            raise TensmithError(f"it has nothing for input {place!r}") from None
    return value


def _is_float(dtype: DType) -> bool:
    return dtype.kind in "fc" or dtype in NARROW_FLOATS


def _like(value: Any, dtype: DType, shape: tuple[int, ...], name: str) -> Array:
    if not isinstance(value, np.ndarray):
        raise TensmithError(
            f"input {name!r} must be a tensor on the CPU, got {type(value).__name__}"
        )
    is_like = _is_float(value.dtype) if _is_float(dtype) else value.dtype.kind in "biu"
    if not is_like or (value.dtype.kind == "c") != (dtype.kind == "c"):
        raise TensmithError(f"input {name!r} must be {dtype}, got {value.dtype}")
    if value.ndim not in (len(shape), len(shape) - 1):
        raise TensmithError(
            f"input {name!r} has shape {value.shape}, but the model takes one like {shape}"
        )
    with np.errstate(all="ignore"):
        array = np.array(value, dtype, order="C", ndmin=len(shape))
    if _is_float(dtype) and np.isnan(array).any():
        raise TensmithError(f"input {name!r} holds a NaN")
    if not _is_float(dtype) and (array.astype(FLOAT64) != value.astype(FLOAT64)).any():
        raise TensmithError(f"input {name!r} has values that {dtype} cannot hold")
    return array


def _cut(arrays: Sequence[Array], shapes: Sequence[tuple[int, ...]]) -> Iterator[Sequence[Array]]:
    """The last part is filled up from the start of the batch."""
    pairs = list(zip(arrays, shapes, strict=True))
    lengths = {(len(x), shape[0]) for x, shape in pairs if x.ndim and len(x) != shape[0]}
    if len(lengths) != 1:
        yield arrays
        return
    ((count, size),) = lengths
    for start in range(0, count, max(1, size)):
        rows = np.arange(start, start + size) % count
        yield [x[rows] if (*x.shape[:1], *shape[:1]) == (count, size) else x for x, shape in pairs]
