"""Calibration data in `.npy` and `.npz` files."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from tensmith.cli.arrays import read_arrays
from tensmith.cli.calibration.slots import Slots
from tensmith.errors import TensmithError
from tensmith.interface.batches import Named

SUFFIXES = (".npy", ".npz")


def array_batches(paths: Iterable[Path], slots: Slots) -> Iterator[Named]:
    for path in paths:
        source, contents = f"file {str(path)!r}", read_arrays(path, mapped=True)
        arrays = contents if isinstance(contents, dict) else {"arr_0": contents}
        for given in _by_input(arrays, slots, source):
            if not all(x.size for x in given.values()):
                raise TensmithError(f"calibration {source} is empty")
            yield from _in_parts(given, slots, source)


def _by_input(
    arrays: Mapping[str, np.ndarray], slots: Slots, source: str
) -> list[dict[str, np.ndarray]]:
    """Further arrays, such as labels, are left out."""
    names = list(slots.examples)
    if not arrays:
        raise TensmithError(f"calibration {source} is empty")
    if all(name in arrays for name in names):
        return [{name: arrays[name] for name in names}]
    if len(names) == 1:
        (name,) = names
        fitting = [x for x in arrays.values() if slots.fits(name, x.shape) or _is_stack(x, slots)]
        rank = max((x.ndim for x in fitting), default=0)
        chosen = [x for x in fitting if x.ndim == rank] or list(arrays.values())[:1]
        return [{name: x} for x in chosen]
    if all(f"arr_{number}" in arrays for number in range(len(names))):
        return [{name: arrays[f"arr_{number}"] for number, name in enumerate(names)}]
    raise TensmithError(
        f"calibration {source} must be an .npz file with an array for each of {', '.join(names)}"
    )


def _is_stack(array: np.ndarray, slots: Slots) -> bool:
    """Whether it holds whole examples of the first input, along a further axis."""
    name, example = next(iter(slots.examples.items()))
    return array.ndim == example.ndim + 1 and slots.fits(name, array.shape[1:])


def _in_parts(given: Mapping[str, np.ndarray], slots: Slots, source: str) -> Iterator[Named]:
    """So that a large file is never in memory whole."""
    (name, first), *_ = given.items()
    example, is_stack = slots.examples[name], _is_stack(first, slots)
    is_one_length = all(x.shape[:1] == first.shape[:1] for x in given.values())
    is_batch = first.ndim == example.ndim > 0 and slots.fits(name, first.shape)
    if not (is_one_length and (is_stack or is_batch)):
        yield slots.batch(source, given)
        return
    size = 1 if is_stack else max(1, len(example))
    for row in range(0, len(first), size):
        part = {n: x[row, ...] if is_stack else x[row : row + size] for n, x in given.items()}
        yield slots.batch(f"{source}, row {row}", part)
