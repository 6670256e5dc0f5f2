"""Reads and writes `.npy` and `.npz` files, without pickle."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, write_array

from tensmith.core.dtypes import EXOTIC, unsigned
from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.errors import TensmithError
from tensmith.runtime.files import replacing


def read_arrays(path: Path, mapped: bool = False) -> np.ndarray | dict[str, np.ndarray]:
    """The array of an `.npy` file, or those of an `.npz` file by name, whatever its suffix.

    A `mapped` array is read from its `.npy` file only as it is used.
    """
    refuse_lfs_pointer(path)
    problem = f"cannot read {str(path)!r}"
    try:
        if path.exists() and not path.is_file():  # Opening a pipe could wait for ever.
            raise TensmithError(f"{problem}: it is not a regular file")
        with path.open("rb") as file:
            start = file.read(len(MAGIC_PREFIX))
            if not start.startswith((MAGIC_PREFIX, b"PK")):
                raise TensmithError(f"{problem}: it is not an .npy or .npz file")
            if mapped and start == MAGIC_PREFIX:
                return np.asarray(np.load(path, "r", allow_pickle=False))
            file.seek(0)
            contents = np.load(file, allow_pickle=False)
            if isinstance(contents, np.ndarray):
                return contents
            with contents:
                arrays = dict(contents)
    except TensmithError:
        raise
    except OSError as error:
        raise TensmithError(f"{problem}: {error.strerror or error}") from None
    except Exception as error:  # NumPy, zipfile and zlib have a dozen kinds for a damaged file.
        if "allow_pickle" in str(error) or "Python objects" in str(error):
            raise TensmithError(f"{problem}: it holds Python objects, not numbers") from None
        reason = str(error).partition("\n")[0]
        raise TensmithError(f"{problem}: it is damaged ({reason})") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise TensmithError(f"{problem}: its member {name!r} is not an array")
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the file atomically. An `.npy` file takes one array, and drops its name."""
    arrays = {
        n: x.view(unsigned(x.dtype)) if x.dtype.name in EXOTIC else x for n, x in arrays.items()
    }
    try:
        with replacing(path) as file:
            if path.suffix.lower() == ".npy":
                (array,) = arrays.values()
                write_array(file, array, allow_pickle=False)
                return
            # Not `np.savez`, which would take an array named "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        write_array(member, array, allow_pickle=False)
    except OSError as error:
        raise TensmithError(f"cannot write {str(path)!r}: {error.strerror or error}") from None
