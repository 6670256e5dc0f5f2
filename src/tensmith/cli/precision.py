"""The options that lower a model's precision."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensmith.errors import TensmithError
from tensmith.quant.recipe import PRECISIONS

RANDOM = "random"


@dataclass(frozen=True)
class Narrowing:
    precision: str = "fp32"
    calibration: str | None = None
    keep_float: tuple[str, ...] = ()
    max_error: float | None = None
    report: bool = False
    pixel_mean: tuple[float, ...] | None = None
    pixel_std: tuple[float, ...] | None = None
    range_check: bool = True

    def options(self, batches: object) -> dict[str, Any]:
        """Those of `tensmith.compile`."""
        names = ("precision", "keep_float", "max_error", "range_check")
        return {name: getattr(self, name) for name in names} | {"calibration": batches}


def add_narrowing(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("lower precision").add_argument
    add("--precision", choices=PRECISIONS, help="by default fp32, or int8 with --max-error")
    add(
        "--calibration",
        metavar="DATA",
        help=f"an .npy or .npz file, a folder of those or of images, a file of texts, or {RANDOM}",
    )
    add(
        "--keep-float",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave these modules in float32, such as 'encoder.layer.0.*'; may be repeated",
    )
    add("--max-error", type=float, metavar="E", help="widen modules until the error is this low")
    add("--report", action="store_true", help="rank the modules by the error that each makes")
    add(
        "--no-range-check",
        dest="range_check",
        action="store_false",
        help="let int8 clamp inputs that are NaN or far outside the calibrated range",
    )
    for name, verb in (("mean", "subtract from"), ("std", "divide")):
        meaning = f"what to {verb} the values of calibration images, which run from 0 to 1"
        add(f"--pixel-{name}", type=_numbers, metavar="R,G,B", help=meaning)


def read_narrowing(arguments: argparse.Namespace) -> Narrowing:
    """Reads and checks the precision options, before torch is imported."""
    narrowing = Narrowing(
        arguments.precision or ("fp32" if arguments.max_error is None else "int8"),
        arguments.calibration,
        tuple(arguments.keep_float),
        arguments.max_error,
        arguments.report,
        arguments.pixel_mean,
        arguments.pixel_std,
        arguments.range_check,
    )
    # A model that is quantised already has ranges to check with no option.
    if narrowing.precision == "fp32" and narrowing != Narrowing(range_check=narrowing.range_check):
        raise TensmithError("these options need a lower precision, such as --precision int8")
    data = narrowing.calibration
    if data is not None and data != RANDOM and not (data and Path(data).exists()):
        raise TensmithError(f"--calibration: there is no file or folder {data!r}")
    if 0 in (narrowing.pixel_std or ()):
        raise TensmithError("--pixel-std must not be 0")
    return narrowing


def _numbers(text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise argparse.ArgumentTypeError(f"give one number or three, not {text!r}")
    return numbers
