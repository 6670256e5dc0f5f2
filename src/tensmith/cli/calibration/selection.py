"""The options that say which part of some calibration data is the model's input."""

import argparse
import fnmatch
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensmith.cli.precision import RANDOM
from tensmith.errors import TensmithError

FIELD, FILES, PIXEL_MAX = "--calibration-field", "--calibration-files", "--pixel-max"

_LABEL_WORDS = ("target", "label", "output", "gt", "truth", "groundtruth", "annotation")
_MAX_LISTED = 8


@dataclass(frozen=True)
class Selection:
    fields: tuple[str, ...] = ()
    files: str | None = None
    pixel_max: float | None = None


def add_selection(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group(
        "calibration data that could be read in several ways"
    ).add_argument
    add(
        FIELD,
        action="append",
        default=[],
        metavar="NAME",
        help="the array, column or JSON field to use; once for each input, or each text of a pair",
    )
    add(FILES, metavar="PATTERN", help="the files of a folder to use, such as 'images/*'")
    add(PIXEL_MAX, type=_positive, metavar="N", help="white in 16-bit or float images, as in 4095")


def read_selection(arguments: argparse.Namespace) -> Selection:
    """Reads and checks these options, before torch is imported."""
    selection = Selection(
        tuple(arguments.calibration_field), arguments.calibration_files, arguments.pixel_max
    )
    if selection != Selection() and arguments.calibration in (None, RANDOM):
        raise TensmithError(f"{FIELD}, {FILES} and {PIXEL_MAX} need files as --calibration")
    if selection.files is not None and not Path(arguments.calibration).is_dir():
        raise TensmithError(f"{FILES} needs a folder as --calibration")
    return selection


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
