"""Reads the arguments of a launch. It uses PyTorch only if the program has imported that."""

import ctypes
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensmith.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, DType
from tensmith.errors import TensmithError
from tensmith.graph.ops.launch import KernelMemory
from tensmith.language.dtypes import ELEMENT_TYPES, ElementType, unwrapped
from tensmith.language.source import JitFunction, KernelSource
from tensmith.language.translation import ArrayKind, ConstantKind, Kind, NumberKind
from tensmith.runtime.memory import address_of

_BY_NAME = {f"torch.{dtype.name}": dtype for dtype in ELEMENT_TYPES}


def torch_type(name: str) -> Any:
    """For `isinstance`. In a program without PyTorch it is `()`, which nothing is one of."""
    return getattr(sys.modules.get("torch"), name, ())


def is_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, torch_type("Tensor")))


def is_tracing(arrays: Sequence[Any]) -> bool:
    """Whether the launch is part of a model that is being compiled, and so has no values."""
    if not (tensors := [x for x in arrays if not isinstance(x, np.ndarray)]):
        return False
    torch = sys.modules["torch"]
    if set(map(type, tensors)) <= {torch.Tensor, torch.nn.Parameter}:
        return bool(torch.compiler.is_exporting())
    from tensmith.frontends.torch.internals import is_traced

    return any(map(is_traced, tensors))


def read_arguments(
    source: KernelSource, named: Mapping[str, Any]
) -> tuple[list[Kind], list[Any], list[Any]]:
    """The kind of each parameter, and the arrays and numbers as `ops.Launch` has them."""
    kinds, arrays, numbers = list[Kind](), list[Any](), list[Any]()
    positions: dict[int, int] = {}
    for name, given in named.items():
        value: Any = unwrapped(given)
        try:
            if is_array(given):
                if (number := positions.setdefault(id(value), len(arrays))) == len(arrays):
                    arrays.append(value)
                kinds.append(ArrayKind(number, _element_type(value.dtype)))
            elif name in source.constants or isinstance(value, ElementType | JitFunction | None):
                kinds.append(ConstantKind(repr(_constant(value)), _constant(value)))
            elif type(value) is int and value == 1:
                kinds.append(NumberKind(None))
            else:
                dtype, number = _encoded(value)
                kinds.append(NumberKind(dtype))
                numbers.append(number)
        except TensmithError as error:
            raise TensmithError(f"argument {name} of {source.name} {error}") from None
    return kinds, arrays, numbers


def _element_type(theirs: Any) -> DType:
    dtype = theirs if isinstance(theirs, np.dtype) else _BY_NAME.get(str(theirs))
    if dtype is None or dtype not in ELEMENT_TYPES:
        raise TensmithError(f"has elements of {theirs}, which a kernel cannot take")
    return dtype


def _constant(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_constant(unwrapped(item)) for item in value)
    if isinstance(value, torch_type("SymInt")):
        return int(value)
    if not isinstance(value, int | float | str | ElementType | JitFunction | None):
        raise TensmithError(
            f"is a {type(value).__name__}. A constant is a number, a string, a type such as "
            "tl.float16, a function with @tensmith.jit, None, or a tuple of those"
        )
    return value


def _encoded(value: Any) -> tuple[DType, Any]:
    if isinstance(value, bool):
        return BOOL, int(value)
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 63:
            raise TensmithError("does not fit in an int64")
        return INT32 if -(1 << 31) <= value < 1 << 31 else INT64, int(value)
    if isinstance(value, float):
        return FLOAT32, struct.unpack("i", ctypes.c_float(value))[0]
    if isinstance(value, torch_type("SymInt")):
        return INT32, value
    if isinstance(value, torch_type("SymFloat")):
        raise TensmithError("is a float that varies from call to call: pass a tensor, or a size")
    raise TensmithError(
        f"is a {type(value).__name__}, and must be a tensor, a NumPy array, a number or None"
    )


class ArrayMemory(NamedTuple):
    """The memory of an array on the CPU."""

    address: int
    dtype: DType
    shape: Sequence[int]
    strides: Sequence[int]  # in elements
    length: int  # from its first element to its last

    @property
    def span(self) -> int:
        """In bytes."""
        return self.length * self.dtype.itemsize

    def memory(self) -> KernelMemory:
        data = (ctypes.c_char * self.span).from_address(self.address)
        is_own = np.zeros(self.length, BOOL)
        as_strided(is_own, self.shape, self.strides)[...] = True
        return KernelMemory(np.frombuffer(memoryview(data), UINT8).view(self.dtype), is_own)


_NOTHING = np.zeros(1, INT64)  # An empty array has no address of its own.


def memory_of(array: Any, dtype: DType, is_written: bool) -> ArrayMemory:
    if isinstance(array, np.ndarray):
        address, strides = address_of(array), [step // dtype.itemsize for step in array.strides]
        if not array.flags.aligned:
            raise TensmithError("is not aligned to its elements: pass a copy")
        if is_written and not array.flags.writeable:
            raise TensmithError("is read-only, and the kernel stores into it")
    elif array.layout is not sys.modules["torch"].strided or array.is_nested or array.is_neg():
        raise TensmithError("must be a plain, dense tensor")
    else:
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError:
            raise TensmithError("has no memory of its own, as under torch.vmap") from None
    length, shape = 1, array.shape
    for extent, step in zip(shape, strides, strict=True):
        if extent == 0:
            return ArrayMemory(address_of(_NOTHING), dtype, (0,), (1,), 0)
        if step < 0 and extent > 1:
            raise TensmithError("has a negative stride: pass a copy")
        length += (extent - 1) * step
    return ArrayMemory(address, dtype, shape, strides, length)


def overlapping(written: Sequence[int], starts: Sequence[int], spans: Sequence[int]) -> set[int]:
    """The written arrays and those that overlap them, whose elements a store may change."""
    return {
        other
        for own in written
        for other, start in enumerate(starts)
        if other == own or -spans[other] < start - starts[own] < spans[own]
    }


def mark_changed(arrays: Sequence[Any], written: Sequence[int]) -> None:
    """Bumps the written tensors' version counters, for autograd and compiled models' guards."""
    if tensors := [arrays[n] for n in written if not isinstance(arrays[n], np.ndarray)]:
        sys.modules["torch"].autograd.graph.increment_version(tensors)
