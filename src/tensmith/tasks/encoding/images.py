"""Prepares an image for a classifier, as transformers' image processors do, with Pillow alone."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.errors import TensmithError

# Pillow knows others, and would start a program to read some of them.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MOST_PIXELS = 1 << 27  # as it comes, and once it is resized


@dataclass(frozen=True)
class ImageRecipe:
    """Resize, crop the middle, and then `pixel * scale + offset` for each channel."""

    resize: Sequence[int]  # the shortest side, or the height and the width
    resample: int  # Pillow's number for the filter
    crop: Sequence[int]  # the height and the width
    scale: Sequence[float]
    offset: Sequence[float]
    rounds_crop: bool = False  # to the nearest even margin, as torchvision does, and not down
    is_bgr: bool = False

    def prepare(self, image: Any, name: str) -> np.ndarray:
        """`[channels, height, width]`."""
        upright = read_image(image, name).convert("L" if len(self.scale) == 1 else "RGB")
        resized = upright.resize(self._resized(upright.size, name), Image.Resampling(self.resample))
        spare = np.subtract(resized.size, self.crop[::-1])
        left, top = (round(n / 2) if self.rounds_crop else n // 2 for n in spare.tolist())
        cropped = resized.crop((left, top, left + self.crop[1], top + self.crop[0]))
        pixels = np.moveaxis(np.atleast_3d(np.asarray(cropped)), -1, 0)
        scale, offset = (np.array(x, np.float32)[:, None, None] for x in (self.scale, self.offset))
        return np.asarray((pixels * scale + offset)[:: -1 if self.is_bgr else 1])

    def _resized(self, size: tuple[int, int], name: str) -> tuple[int, int]:
        if len(self.resize) == 2:
            return self.resize[1], self.resize[0]
        width, height = (self.resize[0] * n // min(size) for n in size)
        if width * height > _MOST_PIXELS:
            raise TensmithError(f"{name} is too narrow to resize, at {size[0]}x{size[1]}")
        return width, height


def open_image(file: Path | io.BytesIO) -> ImageFile.ImageFile:
    Image.init()
    return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def read_image(image: Any, name: str) -> Image.Image:
    """Upright and in 8 bits. A string is a path, and never a URL."""
    if isinstance(image, str | os.PathLike):
        if not (image := Path(image)).is_file():
            raise TensmithError(f"there is no file {str(image)[:200]!r}")
        refuse_lfs_pointer(image)
        name = repr(str(image))
    try:
        if isinstance(image, Path | bytes):
            with open_image(image if isinstance(image, Path) else io.BytesIO(image)) as file:
                return _in_bytes(file, name)
        return _in_bytes(image if isinstance(image, Image.Image) else _of_array(image, name), name)
    except (TensmithError, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's decoders has kinds of its own.
        is_unknown = isinstance(error, UnidentifiedImageError)
        reason = f"it is none of {', '.join(_FORMATS)}" if is_unknown else error
        raise TensmithError(f"{name} cannot be read as an image: {reason}") from None


def _of_array(array: Any, name: str) -> Image.Image:
    is_array = isinstance(array, np.ndarray) and array.ndim > 1
    if not is_array or array.dtype != np.uint8 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        got = f"{array.dtype} {array.shape}" if is_array else type(array).__name__
        raise TensmithError(
            f"{name} must be a path, a file's bytes, a Pillow image or a uint8 array of "
            f"[height, width, channels], got {got}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _in_bytes(image: Image.Image, name: str) -> Image.Image:
    if not 0 < image.width * image.height <= _MOST_PIXELS:
        raise TensmithError(f"{name} is {image.width}x{image.height}: the limit is 2^27 pixels")
    is_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = ImageOps.exif_transpose(image)
    if is_16_bits:  # Pillow's own conversion would clip it to white.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise TensmithError(f"{name} has 32-bit values, of no known range: scale it to 8 bits")
    return image
