"""Maps a file, and writes one whole or not at all, so that its mappings stay as they were."""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from tensmith.errors import TensmithError

_PARTIAL_NAME = re.compile(r"\.tensmith-[0-9a-f]{16}\.partial")
_DESCRIPTORS = Path("/proc/self/fd")
_ABANDONED_SECONDS = 3600  # the age at which a writer is taken to be dead, if no lock tells


def mapped(path: str | os.PathLike[str], kind: type[mmap.mmap] = mmap.mmap) -> memoryview:
    """A file's bytes, read-only. They stay valid after it is removed or replaced."""
    if not stat.S_ISREG(Path(path).stat().st_mode):  # Opening a pipe could wait for ever.
        raise OSError(errno.EINVAL, "it is not a regular file")
    with Path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            return memoryview(kind(file.fileno(), 0, access=mmap.ACCESS_READ))
        except ValueError:  # It is empty.
            return memoryview(b"")
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError(f"cannot map the {size:,} bytes of {file.name!r}") from None
            raise


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block succeeds, and else is removed.

    Where the system allows it, the file has no name until it is whole, so that a killed process
    leaves nothing. Elsewhere, the next write to the folder removes what was left.
    """
    target = Path(os.path.realpath(path))
    try:
        old = target.stat()
    except FileNotFoundError:
        old = None
    if old is not None and not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    _remove_abandoned(target.parent)
    partial = target.with_name(f".tensmith-{os.urandom(8).hex()}.partial")
    try:
        unnamed = _open_unnamed(target.parent)
        with unnamed or partial.open("xb") as file:
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)  # It shows that the writer is alive.
            if old is not None:
                _copy_access(old, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:  # With a descriptor, `link` follows the symbolic link in /proc.
                os.link(f"{_DESCRIPTORS}/{file.fileno()}", partial, src_dir_fd=file.fileno())
            partial.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    """The mode alone would open a file that was for one group to another."""
    with contextlib.suppress(OSError):  # Some file systems have no permissions.
        os.fchmod(descriptor, old.st_mode & 0o777)
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)  # which only root may change


def _open_unnamed(folder: Path) -> BinaryIO | None:
    if not hasattr(os, "O_TMPFILE") or not _DESCRIPTORS.is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:  # If the file system is not the cause, the other way fails too.
        return None


def _remove_abandoned(folder: Path) -> None:
    """A partial file that nobody has locked. One that is still empty may be about to be."""
    with contextlib.suppress(OSError):  # A folder may allow writing and no listing.
        for name in filter(_PARTIAL_NAME.fullmatch, os.listdir(folder)):  # noqa: PTH208 (speed)
            flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor := os.open(folder / name, flags))
                status = os.fstat(descriptor)
                is_old = status.st_mtime < time.time() - _ABANDONED_SECONDS
                if (status.st_size or is_old) and not _is_locked(descriptor, otherwise=not is_old):
                    (folder / name).unlink()


def _is_locked(descriptor: int, otherwise: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # The file system has no locks.
        return otherwise
    return False


def write_together(files: Mapping[Path, bytes]) -> None:
    """None takes its place until all are on the disk."""
    try:
        with contextlib.ExitStack() as stack:
            for path, data in files.items():
                file = stack.enter_context(replacing(path))
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise TensmithError(f"cannot write {str(path)!r}: {error.strerror}") from None


def check_writable(path: Path, *suffixes: str, purpose: str = "") -> None:
    """Finds out before long work that its result could not be written, or is not meant to be."""
    if suffixes and path.suffix.lower() not in suffixes:  # A typo must not replace a model.
        problem = f"{purpose and f'for {purpose}, '}its name must end in {' or '.join(suffixes)}"
    elif not path.parent.is_dir():
        problem = "its folder does not exist"
    elif len(os.fsencode(path.name)) > os.pathconf(path.parent, "PC_NAME_MAX"):
        problem = "its name is too long"
    elif path.exists() and not path.is_file():
        problem = "it is not a regular file"
    elif not os.access(path.resolve().parent, os.W_OK):
        problem = "its folder is not writable"
    else:
        return
    raise TensmithError(f"cannot write {str(path)!r}: {problem}")
