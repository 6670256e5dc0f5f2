"""The file of `save` and `compileAndExport`: a signature, a line of JSON, and then a pickle.

The pickle holds the model, its options and its optimiser. Only `read_objects` opens it.
"""

import io
import json
import os
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from tensmith.compat.batching import Batching
from tensmith.errors import TensmithError
from tensmith.runtime.files import mapped, replacing

Name = str | os.PathLike[str]
_SIGNATURE = b"tensmith poptorch 1\n"
_NAME_IN_FOLDER = "model.poptorch"


@dataclass(frozen=True)
class Fixed:
    """What compiling fixes, and later calls keep to."""

    inputs: dict[str, str]  # each tensor's shape and type, in words
    modes: dict[str, bool]  # whether each module is training


@dataclass(frozen=True)
class Header:
    is_training: bool
    batching: dict[str, int]
    fixed: Fixed
    rng_state: list[int] | None


def describe(batching: Batching) -> dict[str, int]:
    return {name: int(value) for name, value in vars(batching).items()}


def write(filename: Name, header: Header, objects: tuple[Any, ...] | None) -> None:
    pickled = io.BytesIO()
    try:
        if objects is not None:
            torch.save(objects, pickled)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TensmithError(
            f"the model cannot be pickled: {error}. "
            "Define its classes at the top of a module, or pass export_model=False"
        ) from error
    path = _path_of(filename)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(_SIGNATURE + json.dumps(asdict(header)).encode() + b"\n")
            file.write(pickled.getbuffer())
    except OSError as error:
        raise TensmithError(f"cannot write {str(path)!r}: {error.strerror}") from None


def read_header(filename: Name) -> Header:
    line, _ = _parts(filename)
    try:
        fields = json.loads(line)
        fixed = Fixed(dict(fields["fixed"]["inputs"]), dict(fields["fixed"]["modes"]))
        return Header(fields["is_training"], dict(fields["batching"]), fixed, fields["rng_state"])
    except (KeyError, TypeError, ValueError, RecursionError):
        raise _unreadable(filename, "it is damaged") from None


def read_objects(filename: Name) -> tuple[Any, Any, Any]:
    """The model, its options and its optimiser. Unpickling runs code that the file names."""
    _, pickled = _parts(filename)
    if not pickled:
        raise _unreadable(
            filename,
            "it was saved with export_model=False: wrap your model, and call its loadExecutable",
        )
    try:
        model, options, optimizer = torch.load(io.BytesIO(pickled), weights_only=False)
    except Exception as error:  # The model's own classes may raise anything.
        raise _unreadable(filename, f"{type(error).__name__}: {error}") from error
    return model, options, optimizer


def _parts(filename: Name) -> tuple[bytes, bytes]:
    try:
        data = mapped(_path_of(filename))
    except OSError as error:
        raise _unreadable(filename, str(error.strerror)) from None
    if data[: len(_SIGNATURE)] != _SIGNATURE:
        raise _unreadable(filename, "Tensmith's save or compileAndExport did not write it")
    line, _, pickled = bytes(data[len(_SIGNATURE) :]).partition(b"\n")
    return line, pickled


def _path_of(filename: Name) -> Path:
    if not isinstance(filename, str | os.PathLike):
        raise TensmithError(f"the file name must be a path, got {type(filename).__name__}")
    path = Path(filename)
    return path / _NAME_IN_FOLDER if path.is_dir() else path


def _unreadable(filename: Name, reason: str) -> TensmithError:
    return TensmithError(f"cannot load {os.fspath(filename)!r}: {reason}")
