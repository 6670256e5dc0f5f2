"""Reads an ONNX model and its tensors, and refuses what is damaged."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from tensmith.core.dtypes import DTYPES, Array, DType
from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.errors import TensmithError
from tensmith.targets.cpu.build_cache import stamp

MOST_ELEMENTS = 1 << 34  # of one tensor
MOST_AXES = 32
_MOST_BYTES = 1 << 31  # of a protobuf message
_OLDEST_OPSET = 7

Source = str | os.PathLike[str] | bytes | onnx.ModelProto


class Unsupported(Exception):
    """A node cannot be compiled. The text is the reason."""


@dataclass(frozen=True)
class OnnxFile:
    proto: onnx.ModelProto
    folder: Path | None  # that its external data lies in
    stamps: dict[Path, str] = field(default_factory=dict)  # of the files of that data, once used

    def loader(self, tensor: TensorProto) -> Callable[[], Array]:
        """Checks a tensor now, and reads it when it is called."""
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0 or not is_modest(shape):
            raise Unsupported(f"tensor {tensor.name!r} has the absurd shape {list(shape[:9])}")
        size = math.prod(shape) * dtype.itemsize
        if tensor.data_location != TensorProto.EXTERNAL:
            try:
                numpy_helper.to_array(tensor)
            except (ValueError, TypeError):
                raise Unsupported(f"the data of {tensor.name!r} does not fit its shape") from None
            return partial(numpy_helper.to_array, tensor)
        fields = {x.key: x.value for x in tensor.external_data}
        path, start = self._beside(fields.get("location", "")), int(fields.get("offset", 0))
        if int(fields.get("length", size)) != size or not 0 <= start <= path.stat().st_size - size:
            raise TensmithError(f"{str(path)!r} is cut short: it lacks tensor {tensor.name!r}")
        first = self.stamps.setdefault(path, stamp(path))

        def load() -> Array:
            if not path.is_file() or stamp(path) != first:
                raise TensmithError(
                    f"{str(path)!r} has changed since the model was read: compile it again"
                )
            return np.fromfile(path, dtype, math.prod(shape), offset=start).reshape(shape)

        return load

    def _beside(self, location: str) -> Path:
        if self.folder is None:
            raise TensmithError(f"the model has its data in {location!r}: give it by its path")
        path = Path(os.path.normpath(self.folder / location))
        if "\0" in location or not path.is_relative_to(self.folder) or self._leaves(path):
            raise TensmithError(f"the model's data, {location!r}, lies outside its folder")
        if not path.is_file():
            raise TensmithError(f"the model's external data, {str(path)!r}, is missing")
        refuse_lfs_pointer(path)
        return path

    def _leaves(self, path: Path) -> bool:
        """By a link. In Hugging Face's cache, a snapshot's files all link to the model's blobs."""
        assert self.folder is not None
        blobs = (x.parent / "blobs" for x in self.folder.parents if x.name == "snapshots")
        return not any(path.resolve().is_relative_to(x) for x in (self.folder, *blobs))


def read(source: Source) -> OnnxFile:
    if isinstance(source, onnx.ModelProto):
        return _parsed(source.SerializeToString(), "the model", None)  # The caller may change it.
    if isinstance(source, bytes):
        return _parsed(source, "the model", None)
    path = Path(source)
    return _parsed(contents(path), repr(str(path)), path.parent.resolve())


def contents(path: Path) -> bytes:
    if not path.is_file():
        raise TensmithError(f"there is no file {str(path)!r}")
    refuse_lfs_pointer(path)
    if path.stat().st_size > _MOST_BYTES:
        raise TensmithError(f"{str(path)!r} is over 2 GiB, which no ONNX file can be")
    try:
        return path.read_bytes()
    except OSError as error:
        raise TensmithError(f"cannot read {str(path)!r}: {error.strerror}") from None


def _parsed(data: bytes, name: str, folder: Path | None) -> OnnxFile:
    try:
        proto = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        reason = "it is cut short, damaged, nested too deeply or of another format"
        raise TensmithError(f"{name} is not an ONNX model: {reason}") from None
    if not proto.graph.output or not proto.opset_import:
        raise TensmithError(f"{name} is not a whole ONNX model: it has no outputs or no opset")
    names = (x.name for x in (*proto.graph.input, *proto.graph.output))
    if not all(isinstance(x, str) for x in names):  # as protobuf gives what is not UTF-8
        raise TensmithError(f"{name} is damaged: the name of an input or output is not text")
    newest = onnx.defs.onnx_opset_version()
    version = next((x.version for x in proto.opset_import if x.domain in ("", "ai.onnx")), newest)
    if not _OLDEST_OPSET <= version <= newest:
        way_out = "upgrade onnx" if version > newest else "convert it with onnx.version_converter"
        raise TensmithError(
            f"{name} has opset {version}, not one of {_OLDEST_OPSET} to {newest}: {way_out}"
        )
    return OnnxFile(proto, folder)


def is_modest(shape: tuple[int, ...]) -> bool:
    return len(shape) <= MOST_AXES and math.prod(filter(None, shape)) <= MOST_ELEMENTS


def dtype_of(number: int) -> DType:
    if number not in helper.get_all_tensor_dtypes():
        raise Unsupported(f"there is no element type {number}")
    if (dtype := np.dtype(helper.tensor_dtype_to_np_dtype(number))) not in DTYPES:
        raise Unsupported(
            f"tensors of {TensorProto.DataType.Name(number).lower()} are not supported"
        )
    return dtype
