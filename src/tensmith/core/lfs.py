"""Detects Git LFS pointers, which a clone has in place of large files not yet fetched."""

from pathlib import Path

from tensmith.errors import TensmithError

_POINTER_START = b"version https://git-lfs.github.com/spec/"


def refuse_lfs_pointer(path: Path) -> None:
    """Raises if the file is an LFS pointer. Other problems are left to its reader."""
    try:
        if not path.is_file():  # Opening a pipe could wait for ever.
            return
        with path.open("rb") as file:
            start = file.read(len(_POINTER_START))
    except OSError:
        return
    if start == _POINTER_START:
        raise TensmithError(
            f"{str(path)!r} is a Git LFS pointer, not the file itself: "
            "run `git lfs pull` in its repository"
        )
