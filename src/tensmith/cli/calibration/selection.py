"""The options that name calibration data, and say which part of it is the model's input."""

import argparse
import fnmatch
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensmith.errors import TensmithError

RANDOM = "random"
FIELD, FILES, PIXEL_MAX = "--calibration-field", "--calibration-files", "--pixel-max"

_LABEL_WORDS = ("target", "label", "output", "gt", "truth", "groundtruth", "annotation")
_MAX_LISTED = 8


@dataclass(frozen=True)
class Selection:
    source: str
    fields: Sequence[str] = ()
    files: str | None = None
    pixel_max: float | None = None
    pixel_mean: tuple[float, ...] | None = None
    pixel_std: tuple[float, ...] | None = None


def add_selection(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("calibration data").add_argument
    kinds = f"an .npy or .npz file, a folder of those or of images, a file of texts, or {RANDOM}"
    add("--calibration", metavar="DATA", help=kinds)
    field = "the array, column or JSON field to use; once for each input, or each text of a pair"
    add(FIELD, action="append", default=[], metavar="NAME", help=field)
    add(FILES, metavar="PATTERN", help="the files of a folder to use, such as 'images/*'")
    add(PIXEL_MAX, type=_positive, metavar="N", help="white in 16-bit or float images, as in 4095")
    for name, verb in (("mean", "subtract from"), ("std", "divide")):
        meaning = f"what to {verb} the values of images, which run from 0 to 1"
        add(f"--pixel-{name}", type=_numbers, metavar="R,G,B", help=meaning)


def read_selection(arguments: argparse.Namespace) -> Selection | None:
    source, files = arguments.calibration, arguments.calibration_files
    pixels = arguments.pixel_max, arguments.pixel_mean, arguments.pixel_std
    if source in (None, RANDOM):
        if arguments.calibration_field or files is not None or any(pixels):
            raise TensmithError(
                f"{FIELD}, {FILES} and the --pixel options need files as --calibration"
            )
    elif not (source and Path(source).exists()):
        raise TensmithError(f"--calibration: there is no file or folder {source!r}")
    elif files is not None and not Path(source).is_dir():
        raise TensmithError(f"{FILES} needs a folder as --calibration")
    if 0 in (arguments.pixel_std or ()):
        raise TensmithError("--pixel-std must not be 0")
    return source and Selection(source, arguments.calibration_field, files, *pixels)


def matching(wanted: str, names: Sequence[str], source: str) -> list[str]:
    """The name that equals `wanted`, ignoring case, or else those that match it as a glob."""
    plain = wanted.strip().casefold()
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if name.casefold() == plain]
    found = found or [name for name in names if fnmatch.fnmatchcase(name.casefold(), plain)]
    if not found:
        raise TensmithError(f"calibration {source} has no {wanted!r}, but {listed(names)}")
    return found


def words_of(name: str) -> list[str]:
    """Splits a name into singular words: `trainLabels_2` gives `train`, `label` and `2`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)
    return [word.lower().removesuffix("s") or "s" for word in words]


def is_label_name(name: str) -> bool:
    """Whether the name suggests labels or targets, and not inputs."""
    return any(word in _LABEL_WORDS for word in words_of(name))


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:_MAX_LISTED])
    return shown + (f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else "")


def _positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"give a number above 0, not {text!r}")
    return number


def _numbers(text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise argparse.ArgumentTypeError(f"give one number or three, not {text!r}")
    return numbers
