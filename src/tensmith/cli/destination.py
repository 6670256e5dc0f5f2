"""Checks that an output file can be written, before the long work that produces it."""

from pathlib import Path

from tensmith.errors import TensmithError
from tensmith.runtime.files import check_writable


def check_destination(path: Path, *suffixes: str) -> None:
    """The suffix is required so that a typo cannot overwrite a model or its source."""
    if path.suffix.lower() not in suffixes:
        raise TensmithError(
            f"cannot write {str(path)!r}: its name must end in {' or '.join(suffixes)}"
        )
    check_writable(path)
