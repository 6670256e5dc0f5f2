"""Checks a call's arrays against the inputs that a model was compiled for."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.errors import TensmithError
from tensmith.runtime.manifest import Signature, TensorSpec

Shape = tuple[int, ...]


def dtype_of(spec: TensorSpec) -> np.dtype:
    # Looked up, not parsed: NumPy would also read text that describes objects or records.
    scalar = np.sctypeDict.get(spec.dtype)
    if scalar is not None and np.dtype(scalar).kind in "biufc":
        return np.dtype(scalar)
    from tensmith.core.dtypes import EXOTIC  # ml_dtypes takes longer to import than NumPy.

    if spec.dtype not in EXOTIC:
        raise TensmithError(f"{spec.name!r} has dtype {spec.dtype!r}, which is not supported")
    return EXOTIC[spec.dtype]


def as_input(value: object, spec: TensorSpec, role: str = "input") -> np.ndarray:
    """`value` as native code needs it: dense, aligned and in this machine's byte order."""
    is_masked = hasattr(value, "hardmask")  # Converting it would drop the mask without a word.
    if isinstance(value, np.ndarray | np.generic) and not is_masked:
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__") and not is_masked:
        try:
            array = np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TensmithError(f"{role} {spec.name!r} cannot be read by DLPack: {error}") from None
    else:
        raise TensmithError(
            f"{role} {spec.name!r}: expected a {spec.dtype} array of shape {_spelled(spec.shape)}, "
            f"got {type(value).__name__}"
        )
    dtype = dtype_of(spec)
    if array.dtype not in (dtype, dtype.newbyteorder()):
        raise TensmithError(f"{role} {spec.name!r}: expected dtype {spec.dtype}, got {array.dtype}")
    return np.require(array, dtype, ("C_CONTIGUOUS", "ALIGNED"))


def fill_defaults(
    specs: Sequence[TensorSpec], defaults: Mapping[int, object], inputs: list[Any]
) -> None:
    """Puts an array in place of each optional input that is None."""
    for number, value in defaults.items():
        if inputs[number] is None:
            shape = as_input(inputs[0], specs[0]).shape
            inputs[number] = np.full(shape, value, dtype_of(specs[number]))


def bind_sizes(signature: Signature, shapes: Sequence[Shape]) -> list[int]:
    """The value of each dynamic size, given the inputs' shapes. Formulas are not checked."""
    ranges = {size.name: size for size in signature.sizes}
    values: dict[str, int] = {}
    sources: dict[str, str] = {}
    for spec, shape in zip(signature.native_inputs, shapes, strict=False):
        if not fits(spec, shape):
            raise wrong_shape(spec, shape)
        for axis, (name, extent) in enumerate(zip(spec.shape, shape, strict=True)):
            if not isinstance(name, str) or name not in ranges:
                continue
            size, source = ranges[name], f"dimension {axis} of input {spec.name!r}"
            if not size.low <= extent <= size.high:
                raise TensmithError(
                    f"{source} ({name}): expected from {size.low} to {size.high}, got {extent}"
                )
            sources.setdefault(name, source)
            if values.setdefault(name, extent) != extent:
                raise TensmithError(
                    f"{source} ({name}): expected {values[name]} like {sources[name]}, got {extent}"
                )
    if unset := [name for name in ranges if name not in values]:
        raise TensmithError(f"no input of the model sets its dynamic size {unset[0]!r}")
    return [values[size.name] for size in signature.sizes]


def fits(spec: TensorSpec, shape: Shape) -> bool:
    """Whether a shape has the rank and the fixed extents of `spec`."""
    return len(shape) == len(spec.shape) and all(
        isinstance(expected, str) or expected == extent
        for expected, extent in zip(spec.shape, shape, strict=True)
    )


def is_addressable(shape: Sequence[int], dtype: np.dtype) -> bool:
    """Whether NumPy would try to allocate such an array. It counts an empty axis as 1."""
    return math.prod(filter(None, shape)) * dtype.itemsize <= sys.maxsize


def wrong_shape(
    spec: TensorSpec, shape: Shape, measured: Shape | None = None, role: str = "input"
) -> TensmithError:
    here = "" if measured is None else f", which is {measured} in this call"
    return TensmithError(
        f"{role} {spec.name!r}: expected shape {_spelled(spec.shape)}{here}, got {shape}"
    )


def _spelled(shape: tuple[int | str, ...]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def fixed_bytes(spec: TensorSpec) -> int:
    """A tensor whose shape changes from call to call is not counted."""
    extents = (extent if isinstance(extent, int) else 0 for extent in spec.shape)
    return math.prod(extents) * dtype_of(spec).itemsize


def as_array(data: bytes | memoryview, spec: TensorSpec) -> np.ndarray:
    return np.frombuffer(data, dtype_of(spec)).reshape(list(map(int, spec.shape)))
