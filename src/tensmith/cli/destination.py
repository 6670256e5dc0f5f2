"""Finds out before long work, not after it, that its result could not be written."""

from pathlib import Path

from tensmith.errors import TensmithError
from tensmith.runtime.files import check_writable


def check_destination(path: Path, *suffixes: str) -> None:
    """The suffix is required so that a slip cannot overwrite a model or its source."""
    if path.suffix.lower() not in suffixes:
        raise TensmithError(
            f"cannot write {str(path)!r}: its name must end in {' or '.join(suffixes)}"
        )
    check_writable(path)
