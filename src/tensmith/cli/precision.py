"""The options that lower a model's precision, and all that go on to `tensmith.compile`."""

import argparse
from typing import Any

from tensmith.cli.calibration.selection import add_selection, read_selection
from tensmith.errors import TensmithError
from tensmith.quant.recipe import PRECISIONS


def add_precision(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("lower precision").add_argument
    add("--precision", choices=PRECISIONS, help="by default fp32, or int8 with --max-error")
    kept = "leave these modules in float32, such as 'encoder.layer.0.*'; may be repeated"
    add("--keep-float", action="append", default=[], metavar="PATTERN", help=kept)
    add("--max-error", type=float, metavar="E", help="widen modules until the error is this low")
    add("--report", action="store_true", help="rank the modules by the error that each makes")
    clamping = "let int8 clamp inputs that are NaN or far outside the calibrated range"
    add("--no-range-check", dest="range_check", action="store_false", help=clamping)
    add_selection(command)


def is_exact(arguments: argparse.Namespace) -> bool:
    return arguments.precision == "fp32" or arguments.precision is arguments.max_error is None


def _needs_lower_precision(arguments: argparse.Namespace) -> bool:
    """`--no-range-check` does not, for a model may be quantised already."""
    given = read_selection(arguments), arguments.keep_float, arguments.report
    return any(given) or arguments.max_error is not None


def sets_precision(arguments: argparse.Namespace) -> bool:
    return sets_more_than_precision(arguments) or not is_exact(arguments)


def sets_more_than_precision(arguments: argparse.Namespace) -> bool:
    return _needs_lower_precision(arguments) or not arguments.range_check


def compile_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """They have its names. They are checked before torch is imported, and so with no data yet."""
    from tensmith.options import KEYWORDS, read_options

    if _needs_lower_precision(arguments) and is_exact(arguments):
        raise TensmithError("these options need a lower precision, such as --precision int8")
    options = {name: value for name, value in vars(arguments).items() if name in KEYWORDS}
    options["calibration"] = arguments.calibration and ()
    read_options(**options)
    return options
