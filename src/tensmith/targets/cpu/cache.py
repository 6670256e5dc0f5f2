"""A disk cache of built code, which any number of processes may share.

It needs no lock: an entry appears by one rename, is checked whenever it is read, and may vanish
at any time.
"""

import contextlib
import hashlib
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from tensmith.runtime.files import replacing

MAX_BYTES = 512 << 20

_ENTRY_NAME = r"[0-9a-f]{64}\.tensmith-code"
_SEAL_BYTES = 32

_warned_about: set[Path] = set()


@dataclass(frozen=True)
class Cache:
    folder: Path
    max_bytes: int = MAX_BYTES

    def get(self, key: str) -> bytes | None:
        path = self.path(key)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        seal, data = entry[:_SEAL_BYTES], entry[_SEAL_BYTES:]
        if seal != _seal(path, data):
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(path)
        return data

    def put(self, key: str, data: bytes) -> None:
        """Stores `data` if it can. A cache that cannot be written gets one warning."""
        path = self.path(key)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(_seal(path, data) + data)
            self.trim()
        except OSError as error:
            if self.folder not in _warned_about:
                _warned_about.add(self.folder)
                warnings.warn(
                    f"Tensmith cannot write to its cache {str(self.folder)!r} ({error.strerror}), "
                    "so code will be built again next time. Set TENSMITH_CACHE_DIR to move it.",
                    stacklevel=1,
                )

    def path(self, key: str) -> Path:
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        return self.folder / f"{digest}.tensmith-code"

    def trim(self) -> None:
        """Drops the least recently used entries, and never a file that is not the cache's."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(OSError):  # Another process is trimming too.
                if re.fullmatch(_ENTRY_NAME, path.name):
                    status = path.lstat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.max_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()


def default_cache() -> Cache:
    folder = os.environ.get("TENSMITH_CACHE_DIR") or platformdirs.user_cache_dir("tensmith")
    return Cache(Path(os.path.expanduser(folder)))  # noqa: PTH111 (Path's raises with no home)


def _seal(path: Path, data: bytes) -> bytes:
    # Over the name too, so that a sound entry under another's name is refused.
    return hashlib.sha256(path.name.encode() + data).digest()
