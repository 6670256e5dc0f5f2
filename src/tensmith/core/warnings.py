"""Warnings for the user."""

import inspect
import warnings


def warn_caller(message: str) -> None:
    """Warns at the nearest line outside Tensmith."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("tensmith."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
