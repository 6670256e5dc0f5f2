"""Maps a file, and writes one whole or not at all, so that its mappings stay as they were."""

import contextlib
import errno
import mmap
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from tensmith.errors import TensmithError

PARTIAL_NAME = r"\.tensmith-[0-9a-f]{16}\.partial"  # the pattern of a file that is being written


def mapped(path: str | os.PathLike[str]) -> memoryview:
    """A file's bytes, read-only. They stay valid after it is removed or replaced."""
    if not stat.S_ISREG(Path(path).stat().st_mode):  # Opening a pipe could wait for ever.
        raise OSError(errno.EINVAL, "it is not a regular file")
    with Path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except ValueError:  # It is empty.
            return memoryview(b"")
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError(f"cannot map the {size:,} bytes of {file.name!r}") from None
            raise


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block succeeds, and else is removed."""
    target = Path(os.path.realpath(path))
    try:
        old_mode = target.stat().st_mode
    except FileNotFoundError:
        old_mode = None
    if old_mode is not None and not stat.S_ISREG(old_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    partial = target.with_name(f".tensmith-{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            if old_mode is not None:
                with contextlib.suppress(OSError):  # Some file systems have no permissions.
                    os.fchmod(file.fileno(), old_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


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


def check_writable(path: Path) -> None:
    """Finds out before long work, not after it, that its result could not be written."""
    if not path.parent.is_dir():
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
