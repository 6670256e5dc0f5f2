"""What a user asks of a build. Options are checked here, and travel as one value."""

import math
import numbers
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensmith.errors import TensmithError
from tensmith.quant.calibrator import Calibrator
from tensmith.quant.recipe import PRECISIONS, Recipe
from tensmith.runtime.threads import resolve_threads
from tensmith.targets.choice import choose_target
from tensmith.targets.target import Target


@dataclass(frozen=True)
class Options:
    target: Target
    calibrator: Calibrator
    dump: Path | None = None
    # The rest are for the front end.
    passes: tuple[Callable[[Any], Any], ...] = ()
    fallback: bool = False
    freeze: bool = False
    tune: bool = False

    def __post_init__(self) -> None:
        self.target.check_options(self.calibrator.asked, self.calibrator.has_data, self.fallback)


def read_options(
    *,
    target: object = "native",
    threads: Any = None,
    precision: object = None,
    calibration: Any = None,
    keep_float: object = None,
    max_error: Any = None,
    io: object = None,
    range_check: object = True,
    delegate: object = False,
    require_full_delegation: object = False,
    passes: object = None,
    fallback: object = False,
    freeze: object = False,
    tune: object = False,
    dump: object = None,
) -> Options:
    """From the keywords of `tensmith.compile`."""
    if not isinstance(dump, str | os.PathLike | None):
        raise TensmithError(f"dump must be the path of a folder, got {type(dump).__name__}")
    threads = None if threads is None else resolve_threads(threads)
    precision = precision if precision is not None else "fp32" if max_error is None else "int8"
    recipe = _recipe(precision, keep_float, io, bool(range_check))
    chosen = choose_target(target, threads, bool(delegate), bool(require_full_delegation))
    if tune and chosen.name != "native":
        raise TensmithError(f"tune=True times code on this CPU, and so is not for {target}")
    if max_error is not None:
        if not isinstance(max_error, numbers.Real) or not 0 <= float(max_error) < math.inf:
            raise TensmithError(f"max_error must be a number from 0 up, got {max_error!r}")
        max_error = float(max_error)
    calibrator = Calibrator(recipe, calibration, max_error)
    folder = None if dump is None else Path(dump)
    return Options(
        chosen, calibrator, folder, _passes(passes), *map(bool, (fallback, freeze, tune))
    )


KEYWORDS = tuple(read_options.__kwdefaults__ or ())


def _recipe(precision: object, keep_float: object, io: object, range_check: bool) -> Recipe:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise TensmithError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    patterns = () if keep_float is None else keep_float
    if not isinstance(patterns, list | tuple | set) or not all(
        isinstance(x, str) for x in patterns
    ):
        raise TensmithError(
            f"keep_float must be a list of patterns for modules, got {keep_float!r}"
        )
    if io is not None and (not isinstance(io, str) or io != "int8"):
        raise TensmithError(f"io must be 'int8' or None, got {io!r}")
    return Recipe(precision, tuple(patterns), int8_io=io is not None, range_check=range_check)


def _passes(passes: object) -> tuple[Callable[[Any], Any], ...]:
    if not isinstance(passes, list | tuple | None):
        raise TensmithError(f"passes must be a list of functions, got {type(passes).__name__}")
    for number, function in enumerate(passes or (), 1):
        if not callable(function):
            raise TensmithError(f"pass {number} must be a function, got {type(function).__name__}")
    return tuple(passes or ())
