"""Writes what each stage made, for people to read."""

import itertools
from collections.abc import Callable
from pathlib import Path

from tensmith.errors import TensmithError
from tensmith.runtime.files import replacing


class Dump:
    """The files of one build, named `BUILD.STAGE-NAME`. Earlier builds' files stay."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._build = 0
        self._stages = itertools.count()

    def write(self, name: str, text: Callable[[], str]) -> None:
        folder = self._folder
        if folder is None:
            return
        try:
            folder.mkdir(parents=True, exist_ok=True)
            free = (n for n in itertools.count(1) if not any(folder.glob(f"{n}.00-*")))
            self._build = self._build or next(free)
            with replacing(folder / f"{self._build}.{next(self._stages):02}-{name}") as file:
                file.write(f"{text()}\n".encode(errors="backslashreplace"))
        except OSError as error:
            raise TensmithError(f"cannot dump into {str(folder)!r}: {error.strerror}") from None
