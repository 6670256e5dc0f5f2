"""A disk cache of whole builds, as `.tsm` files, so that a second start skips the compiler."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from tensmith.errors import TensmithError
from tensmith.runtime import host
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.tsm import read_artifact, write_artifact
from tensmith.targets.cpu.cache import Cache, default_cache

_MOST_BYTES = 16 << 30


class CachedBuild:
    def __init__(self, sources: Iterable[Path | str]) -> None:
        """The build of these files and settings, by this compiler for this CPU."""
        own = sorted(Path(__file__).parents[2].glob("**/*.py"))
        stamps = [x if isinstance(x, str) else stamp(x) for x in (*sources, *own)]
        self._cache = Cache(default_cache().folder / "models", _MOST_BYTES)
        cpu = sorted(host.features()), os.environ.get("TENSMITH_ISA")
        self._path = self._cache.path(repr((stamps, cpu)))

    def get(self) -> Artifact | None:
        with contextlib.suppress(TensmithError):  # It is missing or damaged.
            return read_artifact(self._path)
        return None

    def put(self, artifact: Artifact) -> Artifact:
        """Gives it back as a file, whose weights other processes share."""
        with contextlib.suppress(TensmithError, OSError):  # The cache of code has warned of that.
            self._cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_artifact(artifact, self._path)
            artifact = read_artifact(self._path)
            self._cache.trim()
        return artifact


def stamp(path: Path) -> str:
    """It changes whenever the file does."""
    status = path.stat()
    return repr((str(path), status.st_ino, status.st_size, status.st_ctime_ns))
