"""Calibration data in image files."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensmith.cli.calibration.slots import Slots, spread_out
from tensmith.cli.precision import Narrowing
from tensmith.cli.shapes import spell_shape
from tensmith.errors import TensmithError
from tensmith.extras import require
from tensmith.interface.batches import Named

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm"),
)
# Pillow knows others, and would start a program to read some of them.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MODES = {1: "L", 3: "RGB"}  # by the number of channels
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def image_batches(
    paths: Sequence[Path], slots: Slots, narrowing: Narrowing, settings: Mapping[str, Any]
) -> Iterator[Named]:
    require("PIL", "images", "calibrating on images")
    name, example = next(iter(slots.examples.items()))
    shape = tuple(example.shape[-3:])
    is_last = len(shape) == 3 and shape[0] not in _MODES
    *sides, channels = shape if is_last else (*shape[1:], *shape[:1]) or (0,)
    if example.ndim not in (3, 4) or channels not in _MODES:
        raise TensmithError(
            f"input {name!r} is {spell_shape(example.shape)}, and so no grey or colour image: "
            "calibrate on .npy files instead"
        )
    is_bytes = example.dtype == torch.uint8
    mean, std = (0, 1) if is_bytes else _normalisation(narrowing, settings, channels)
    size, read, unreadable = len(example) if example.ndim == 4 else 1, [], 0
    paths = spread_out(paths)
    for path in paths:
        try:
            pixels = _read(path, _MODES[channels], *sides)
        except Exception as error:  # Each of Pillow's decoders has kinds of its own.
            unreadable += 1
            if unreadable == len(paths):
                raise TensmithError(
                    f"no image can be read; of {path}, Pillow says: {error}"
                ) from None
            warnings.warn(f"Left out {path}, which cannot be read as an image.", stacklevel=1)
        else:
            pixels = pixels if is_bytes else (pixels / 255 - mean) / std
            read.append(pixels if is_last else np.moveaxis(pixels, -1, 0))
        if read and (len(read) == size or path == paths[-1]):
            batch = np.stack(read) if example.ndim == 4 else read[0]
            yield slots.batch(f"image {str(path)!r}", {name: batch})
            read = []


def _normalisation(
    narrowing: Narrowing, settings: Mapping[str, Any], channels: int
) -> tuple[np.ndarray, np.ndarray]:
    """From the options, else from the model's own files, else ImageNet's."""
    mean, std = _IMAGENET
    if settings.get("do_normalize") is False:
        mean, std = (0, 0, 0), (1, 1, 1)
    elif settings:
        mean, std = settings.get("image_mean", mean), settings.get("image_std", std)
    # Such a model may take values that do not run from 0 to 1.
    top = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    given = (narrowing.pixel_mean, mean), (narrowing.pixel_std, std)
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


def _read(path: Path, mode: str, height: int, width: int) -> np.ndarray:
    """Upright, on white, and cut around its centre to the model's proportions."""
    from PIL import Image, ImageOps

    Image.init()
    with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to a byte.
        values = np.asarray(image, float) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(values.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    fitted = ImageOps.fit(image.convert(mode), (width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.array(fitted))
