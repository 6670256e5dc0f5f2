"""Finds out before long work, not after it, that its result could not be written."""

import os
from pathlib import Path

from tensmith.errors import TensmithError


def check_destination(path: Path, *suffixes: str) -> None:
    """The suffix is required so that a slip cannot overwrite a model or its source."""
    if path.suffix not in suffixes:
        problem = f"its name must end in {' or '.join(suffixes)}"
    elif not path.parent.is_dir():
        problem = "its folder does not exist"
    elif path.exists() and not path.is_file():
        problem = "it is not a regular file"
    elif not os.access(path.resolve().parent, os.W_OK):
        problem = "its folder is not writable"
    else:
        return
    raise TensmithError(f"cannot write {str(path)!r}: {problem}")
