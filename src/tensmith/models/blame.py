"""Turns an exception from the user's code or files into one short message."""

import contextlib
import site
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from tensmith.errors import TensmithError

_MAX_LINES = 4
_LIBRARIES: tuple[str | Path, ...] = (
    Path(__file__).parents[1],
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)


@contextlib.contextmanager
def blaming(problem: str) -> Iterator[None]:
    """Reports any failure in the block as `problem`, with the last line of the user's that ran."""
    try:
        yield
    except (TensmithError, BrokenPipeError):
        raise
    except (Exception, SystemExit) as error:
        text = error.msg if isinstance(error, SyntaxError) else str(error)
        reason = "\n  ".join(text.strip().splitlines()[:_MAX_LINES])
        parts = _position(error), type(error).__name__, reason
        raise TensmithError(f"{problem}\n  {': '.join(filter(None, parts))}") from None


def _position(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not any(map(path.is_relative_to, _LIBRARIES)):
            return f"{path}:{frame.lineno}"
    return ""
