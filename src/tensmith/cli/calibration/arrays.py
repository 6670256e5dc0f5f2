"""Calibration data in `.npy` and `.npz` files."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tensmith.cli.arrays import read_arrays
from tensmith.cli.calibration.model_inputs import ModelInputs
from tensmith.cli.calibration.selection import FIELD, is_label_name, listed, matching
from tensmith.errors import TensmithError
from tensmith.quant.batches import Named

SUFFIXES = (".npy", ".npz")


def array_batches(
    paths: Iterable[Path], model: ModelInputs, fields: Sequence[str]
) -> Iterator[Named]:
    for path in paths:
        source, contents = f"file {str(path)!r}", read_arrays(path, mapped=True)
        arrays = contents if isinstance(contents, dict) else {"arr_0": contents}
        if not arrays:
            raise TensmithError(f"calibration {source} is empty")
        for given in _by_input(arrays, model, fields, source):
            if not all(x.size for x in given.values()):
                raise TensmithError(f"calibration {source} is empty")
            yield from _in_batches(given, model, source)


def _by_input(
    arrays: Mapping[str, np.ndarray], model: ModelInputs, fields: Sequence[str], source: str
) -> list[dict[str, np.ndarray]]:
    """Assigns the arrays to the model's inputs. Others, such as labels, are left out."""
    names, required = list(model.examples), model.required
    if fields:
        chosen = [key for field in fields for key in matching(field, list(arrays), source)]
        if len(names) == 1:
            return [{names[0]: arrays[key]} for key in chosen]
        if not len(required) <= len(chosen) <= len(names):
            raise TensmithError(f"give {FIELD} once for each of {', '.join(required)}, in order")
        return [{name: arrays[key] for name, key in zip(names, chosen, strict=False)}]
    if all(name in arrays for name in required):
        return [{name: arrays[name] for name in names if name in arrays}]
    if len(required) == 1:
        return [{required[0]: arrays[_only_input(arrays, model, source)]}]
    if all(f"arr_{number}" in arrays for number in range(len(required))):
        # One more is an optional input if it has that shape, and else labels.
        like_first = [key for key, x in arrays.items() if x.shape == arrays["arr_0"].shape]
        keys = {name: f"arr_{number}" for number, name in enumerate(names)}
        return [{n: arrays[key] for n, key in keys.items() if n in required or key in like_first}]
    raise TensmithError(
        f"calibration {source} must be an .npz file with an array for each of "
        f"{', '.join(required)}.\nIf they have other names there, give {FIELD} for each, in order."
    )


def _only_input(arrays: Mapping[str, np.ndarray], model: ModelInputs, source: str) -> str:
    """The array that holds a model's one input, if no other could."""
    name = model.required[0]
    keys = [key for key in arrays if not is_label_name(key)] or list(arrays)
    fitting = [k for k in keys if model.fits(name, arrays[k].shape) or _is_stack(arrays[k], model)]
    if not fitting:
        return max(keys, key=lambda key: arrays[key].size)  # Its shape will be refused.
    # Beside a batch, a single item is something else, such as a mean.
    batches = [key for key in fitting if arrays[key].ndim >= model.examples[name].ndim] or fitting
    # An input whose axes are in another order does not fit, while its target may.
    sizes = {arrays[key].size for key in batches}
    rivals = [key for key in keys if arrays[key].size in sizes]
    if len(rivals) > 1:
        raise TensmithError(
            f"calibration {source} has several arrays that could be input {name!r}: "
            f"{listed(rivals)}.\nName the right one, as in {FIELD} {shlex.quote(rivals[0])}, "
            f"or give {FIELD} '*' if all are inputs."
        )
    return rivals[0]


def _is_stack(array: np.ndarray, model: ModelInputs) -> bool:
    """Whether it holds whole examples of the first input, along a further axis."""
    name, example = next(iter(model.examples.items()))
    return array.ndim == example.ndim + 1 and model.fits(name, array.shape[1:])


def _in_batches(
    given: Mapping[str, np.ndarray], model: ModelInputs, source: str
) -> Iterator[Named]:
    """Slices the arrays into batches, so that a large file is never in memory whole."""
    (name, first), *_ = given.items()
    example, is_stack = model.examples[name], _is_stack(first, model)
    is_one_length = all(x.shape[:1] == first.shape[:1] for x in given.values())
    is_batch = first.ndim == example.ndim > 0 and model.fits(name, first.shape)
    if not (is_one_length and (is_stack or is_batch)):
        yield model.batch(source, given)
        return
    size = 1 if is_stack else max(1, len(example))
    for row in range(0, len(first), size):
        part = {n: x[row, ...] if is_stack else x[row : row + size] for n, x in given.items()}
        yield model.batch(f"{source}, row {row}", part)
