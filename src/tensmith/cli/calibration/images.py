"""Calibration data in image files."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensmith.cli.calibration.model_inputs import ModelInputs, subsample
from tensmith.cli.calibration.selection import Selection
from tensmith.core.extras import require
from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.errors import TensmithError
from tensmith.models.shapes import spell_shape
from tensmith.quant.batches import Named

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm"),
)
_CHANNELS = (1, 3)
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def image_batches(
    paths: Sequence[Path],
    inputs: ModelInputs,
    selection: Selection,
    load_settings: Callable[[], Mapping[str, Any]],
) -> Iterator[Named]:
    require("PIL", "images", "calibrating on images")
    from tensmith.cli.calibration.pixels import check_depth, read_pixels

    name, example = next(iter(inputs.examples.items()))
    shape = tuple(example.shape[-3:])
    is_last = len(shape) == 3 and shape[0] not in _CHANNELS
    *sides, channels = shape if is_last else (*shape[1:], *shape[:1]) or (0,)
    if example.ndim not in (3, 4) or channels not in _CHANNELS:
        raise TensmithError(
            f"input {name!r} is {spell_shape(example.shape)}, and so no grey or colour image: "
            "calibrate on .npy files instead"
        )
    is_bytes, settings = example.dtype == np.uint8, load_settings()
    mean, std = (0, 1) if is_bytes else _normalisation(selection, settings, channels)
    size, read, unreadable = len(example) if example.ndim == 4 else 1, [], 0
    paths = subsample(paths, len(paths))
    for path in paths:
        refuse_lfs_pointer(path)
    check_depth(paths, selection.pixel_max)
    for path in paths:
        try:
            pixels = read_pixels(path, channels, (sides[1], sides[0]), selection.pixel_max)
        except Exception as error:  # Each of Pillow's decoders has kinds of its own.
            unreadable += 1
            if unreadable == len(paths):
                raise TensmithError(
                    f"no image can be read; of {path}, Pillow says: {error}"
                ) from None
            warnings.warn(f"Left out {path}, which cannot be read as an image.", stacklevel=1)
        else:
            pixels = (pixels * 255).round().astype(np.uint8) if is_bytes else (pixels - mean) / std
            if settings.get("do_flip_channel_order"):
                pixels = pixels[..., ::-1]
            read.append(pixels if is_last else np.moveaxis(pixels, -1, 0))
        if read and (len(read) == size or path == paths[-1]):
            batch = np.stack(read) if example.ndim == 4 else read[0]
            yield inputs.batch(f"image {str(path)!r}", {name: batch})
            read = []


def _normalisation(
    selection: Selection, settings: Mapping[str, Any], channels: int
) -> tuple[np.ndarray, np.ndarray]:
    """The pixel mean and deviation: from the options, else the model's files, else ImageNet."""
    mean, std = map(np.array, _IMAGENET)
    if settings and not settings.get("do_normalize", "image_mean" in settings):
        mean, std = np.zeros(3), np.ones(3)
    elif settings:
        mean, std = (
            np.array(settings.get(f"image_{x}", y)) for x, y in [("mean", mean), ("std", std)]
        )
    # EfficientNet's: one moves the values down by 1, and the other divides them again.
    mean = mean + bool(settings.get("rescale_offset") and settings.get("do_rescale", True))
    std = std * np.array(settings.get("image_std", 1) if settings.get("include_top") else 1)
    # Such a model may take values that do not run from 0 to 1.
    top = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    given = (selection.pixel_mean, mean), (selection.pixel_std, std)
    first, second = (
        np.array(own or np.divide(usual, top), float).reshape(-1) for own, usual in given
    )
    if channels == 1:
        first, second = first.mean(keepdims=True), second.mean(keepdims=True)
    spelled = [",".join(f"{x:.3g}" for x in values) for values in (first, second)]
    warnings.warn(
        f"Images were prepared with --pixel-mean {spelled[0]} --pixel-std {spelled[1]}. "
        "Your program must do the same.",
        stacklevel=1,
    )
    return first, second
