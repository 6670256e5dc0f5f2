"""Decodes an image to values from 0 to 1, whatever its bit depth."""

import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tensmith.cli.calibration.selection import PIXEL_MAX
from tensmith.errors import TensmithError
from tensmith.tasks.encoding.images import open_image

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow makes colours grey
_WHITE_16 = 65535
_WHITE_14 = 16383  # Sensors of up to 14 bits leave the top of a 16-bit file empty.
_OVERSHOOT = 0.1  # of white, as resampling leaves it
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


def read_pixels(
    path: Path, channels: int, size: tuple[int, int], white: float | None
) -> np.ndarray:
    """The image upright, on white, and centre-cropped to `size` (width, height)."""
    deep = _deep_values(path)
    if deep is None:
        with open_image(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        levels = _fitted(image.convert("L" if channels == 1 else "RGB"), size)
        return np.atleast_3d(levels / 255)
    colours = (deep[..., :3] / (white or _usual_white(deep))).clip(0, 1)
    if deep.shape[-1] == 4:
        colours = 1 + (colours - 1) * (deep[..., 3:] / _WHITE_16)
    if colours.shape[-1] > channels:
        colours = colours @ _LUMA[:, None]
    planes = (Image.fromarray(plane) for plane in np.moveaxis(colours, -1, 0).astype(np.float32))
    pixels = np.stack([_fitted(plane, size) for plane in planes], -1)
    return np.broadcast_to(pixels, (*pixels.shape[:2], channels))


def check_depth(paths: Sequence[Path], white: float | None) -> None:
    """Checks the white level of images of over 8 bits, which their files do not state."""
    count, dim = 0, []
    for path in paths:
        deep = None
        with contextlib.suppress(Exception):  # `read_pixels` reports that.
            deep = _deep_values(path)
        if deep is None:
            continue
        count += 1
        if not np.isfinite(deep).all():
            raise TensmithError(f"calibration image {str(path)!r} holds a NaN or an infinity")
        low, high = np.quantile(deep[..., :3], [0.001, 0.999])  # A few pixels may be dead or hot.
        top = white or _usual_white(deep)
        if low < -_OVERSHOOT * top or (deep.dtype.kind == "i" and low < 0):
            raise TensmithError(
                f"calibration image {str(path)!r} has negative values, down to {low:g}: "
                "prepare such images as your program does, and calibrate on .npy files"
            )
        if high > (1 + _OVERSHOOT) * top:
            raise TensmithError(
                f"calibration image {str(path)!r} has values up to {high:g}, where white is taken "
                f"to be {top:g}: say what your program divides them by, with {PIXEL_MAX}"
            )
        if white is None and deep.dtype.kind != "f" and high <= _WHITE_14:
            dim.append((high, path))
    if 2 * len(dim) > count:
        high, path = max(dim)
        bits = max(8, 2 * -(-int(high).bit_length() // 2))
        raise TensmithError(
            f"calibration image {str(path)!r} has 16 bits, but its values reach only {high:.0f}, "
            "so it would be nearly black.\nSay what your program divides them by: "
            f"{PIXEL_MAX} {2**bits - 1} for {bits} bits, or {PIXEL_MAX} {_WHITE_16} for all 16."
        )
    if white is not None and not count:
        raise TensmithError(f"{PIXEL_MAX} is for images of more than 8 bits, and there are none")


def _usual_white(deep: np.ndarray) -> int:
    return 1 if deep.dtype.kind == "f" else _WHITE_16


def _fitted(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(ImageOps.fit(image, size, Image.Resampling.BILINEAR))


def _deep_values(path: Path) -> np.ndarray | None:
    """The upright pixels as grey, RGB or RGBA, if they have more than 8 bits."""
    with open_image(path) as file:
        is_grey = file.mode.startswith(("I", "F"))
        decoding: Any = file.tile[0].args if file.tile else ""
        layout = _layout(decoding)
        is_deep_ppm = file.format == "PPM" and decoding[-1:] == (_WHITE_16,)
        if not (is_grey or is_deep_ppm or ";16" in layout) or file.format == "BMP":
            return None
        values = np.asarray(ImageOps.exif_transpose(file))
    if is_grey:
        return values[..., None]
    # Of 16-bit colours, Pillow keeps the high bytes. Told the wrong byte order, it keeps the low.
    high = values.astype(np.uint16)
    if not (found := _DEEP_COLOUR.fullmatch(layout)):
        return high * 257
    is_little = found[2] == "L" or (found[2] == "N" and sys.byteorder == "little")
    swapped = found[1] + ("B" if is_little else "L")
    with open_image(path) as file:
        file.tile = [tile._replace(args=_with_layout(tile.args, swapped)) for tile in file.tile]
        return np.asarray(high << 8 | np.asarray(ImageOps.exif_transpose(file)))


def _layout(arguments: Any) -> str:
    """Pillow's raw mode, from the arguments of a decoder."""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _with_layout(arguments: Any, layout: str) -> Any:
    return (layout, *arguments[1:]) if isinstance(arguments, tuple) else layout
