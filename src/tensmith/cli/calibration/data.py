"""Detects the kind of calibration data and calls its reader, or generates random batches."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensmith.cli.calibration.arrays import SUFFIXES as ARRAY_SUFFIXES
from tensmith.cli.calibration.arrays import array_batches
from tensmith.cli.calibration.folders import files_in, refuse_labels
from tensmith.cli.calibration.images import SUFFIXES as IMAGE_SUFFIXES
from tensmith.cli.calibration.images import image_batches
from tensmith.cli.calibration.model_inputs import ModelInputs
from tensmith.cli.calibration.selection import FIELD, RANDOM, Selection
from tensmith.cli.calibration.texts import text_batches
from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.quant.batches import Named

if TYPE_CHECKING:
    from tensmith.models.subject import Subject

_RANDOM_BATCHES = 16


def read_batches(selection: Selection, subject: "Subject", is_dynamic: bool) -> Iterator[Named]:
    """For a PyTorch model."""
    from tensmith.frontends.torch.calls import bind, signature_of
    from tensmith.frontends.torch.dtypes import to_array

    call = bind(signature_of(subject.eager), *subject.inputs)
    examples = dict(zip(call.arguments.tensor_names, map(to_array, call.tensors), strict=True))
    inputs = ModelInputs(examples, call.arguments.build, is_dynamic, subject.defaults)
    return batches_for(inputs, selection, subject)


def batches_for(
    inputs: ModelInputs, selection: Selection, subject: "Subject | None" = None
) -> Iterator[Named]:
    path = Path(selection.source)
    if selection.source == RANDOM:
        warnings.warn(
            "Calibrated on random numbers: the speed is real, but accuracy will suffer. "
            "Before you ship the model, calibrate it on real inputs.",
            stacklevel=1,
        )
        return _random_batches(inputs)
    files = files_in(path, selection.files) if path.is_dir() else [path]
    arrays, images = (
        [file for file in files if file.suffix.lower() in suffixes]
        for suffixes in (ARRAY_SUFFIXES, IMAGE_SUFFIXES)
    )
    chosen = max(arrays, images, key=len)
    is_images = bool(chosen) and chosen is images
    if is_images and selection.fields:
        raise TensmithError(f"{FIELD} is for arrays and texts, but {str(path)!r} has images")
    if not is_images and (selection.pixel_mean or selection.pixel_std or selection.pixel_max):
        raise TensmithError(f"the --pixel options are for images, and {str(path)!r} is not those")
    if chosen:
        if path.is_dir() and selection.files is None:
            refuse_labels(path, chosen)
        if others := sorted(set(files).difference(chosen)):
            left_out = f"{counted(len(others), 'file')} of other kinds, such as {others[0]}"
            warnings.warn(f"Left out {left_out}.", stacklevel=1)
        if is_images:
            return image_batches(
                images, inputs, selection, subject.load_image_settings if subject else dict
            )
        return array_batches(arrays, inputs, selection.fields)
    if path.is_dir():
        raise TensmithError(f"the folder {str(path)!r} has no images, and no .npy or .npz files")
    refuse_lfs_pointer(path)
    if subject is None or subject.text is None:
        raise TensmithError(
            f"{str(path)!r} is not an .npy or .npz file or an image, "
            "and only a transformers model of text is calibrated on a text file"
        )
    return text_batches(path, inputs, subject, selection.fields)


def _random_batches(inputs: ModelInputs) -> Iterator[Named]:
    generator = np.random.default_rng(1)

    def like(name: str, example: np.ndarray) -> np.ndarray:
        is_mask = name.endswith("mask") or example.dtype == bool
        if is_mask or name.endswith("position_ids") or not example.size:
            return example
        if example.dtype.kind in "iu":
            return generator.integers(example.min(), example.max(), example.shape, endpoint=True)
        wide = example.astype(np.float32)
        return generator.normal(wide.mean(), wide.std() or 1, example.shape).astype(np.float32)

    for number in range(_RANDOM_BATCHES):
        made = {name: like(name, example) for name, example in inputs.examples.items()}
        yield inputs.batch(f"random batch {number}", made)
