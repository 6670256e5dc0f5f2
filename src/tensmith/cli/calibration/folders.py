"""Finds the calibration files in a folder."""

import fnmatch
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensmith.cli.calibration.selection import FILES, is_label_name, words_of
from tensmith.errors import TensmithError


def files_in(folder: Path, pattern: str | None) -> list[Path]:
    """The files in a folder and its subfolders, following links and skipping hidden ones."""
    paths = [
        path
        for path in _walk(folder)
        if pattern is None
        or fnmatch.fnmatchcase(str(path.relative_to(folder)).lower(), pattern.lower())
    ]
    if pattern is not None and not paths:
        raise TensmithError(f"{FILES} {pattern!r} matches no path inside {str(folder)!r}")
    for path in paths:
        if not path.exists():  # It may stand for a whole class.
            raise TensmithError(
                f"calibration link {str(path)!r} is broken: mend it, or leave it out with {FILES}"
            )
    return [path for path in paths if path.is_file()]


def refuse_labels(folder: Path, files: Sequence[Path]) -> None:
    """Refuses a folder that seems to keep a target beside each input, as the two look alike.

    A small share is a class that happens to have such a name.
    """
    names = [str(file.relative_to(folder).with_suffix("")) for file in files]
    labels = [x for x in names if is_label_name(x) or {"mask", "y"}.intersection(words_of(x))]
    if len(names) / 4 <= len(labels) < len(names):
        other = next(iter(sorted(set(names).difference(labels))))
        raise TensmithError(
            f"the folder {str(folder)!r} seems to hold targets, such as {labels[0]!r}, beside "
            f"inputs, such as {other!r}.\nGive a pattern for the inputs' paths, as in "
            f"{FILES} 'images/*', or {FILES} '*' if all are inputs."
        )


def _walk(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise TensmithError(f"cannot read the folder {error.filename!r}: {error.strerror}")

    root = folder.resolve()
    seen = {root, *root.parents}  # A link to one of these would lead in a circle.
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        found, folders[:] = sorted(folders), []
        for name in found:
            if not name.startswith(".") and (real := Path(parent, name).resolve()) not in seen:
                seen.add(real)
                folders.append(name)
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
