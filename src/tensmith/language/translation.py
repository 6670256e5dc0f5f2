"""Translates a kernel to a tile program, for given argument types and constant values."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensmith.core.dtypes import INT32, INT64, DType
from tensmith.errors import TensmithError
from tensmith.graph.ops import tiles
from tensmith.language.captures import Captures
from tensmith.language.source import KernelSource
from tensmith.language.statements import Translator
from tensmith.language.values import Pointer, TileBuilder


class ArrayKind(NamedTuple):
    number: int  # A tensor that is passed twice is one array.
    dtype: DType


class NumberKind(NamedTuple):
    dtype: DType | None  # None is for the integer 1, which as a stride allows vector loads.


class ConstantKind(NamedTuple):
    spelling: str  # which tells 1 from True and 0.0 from -0.0
    value: Any


Kind: TypeAlias = ArrayKind | NumberKind | ConstantKind


def translate(source: KernelSource, kinds: Sequence[Kind], captures: Captures) -> tiles.TileProgram:
    """Adds the outer values that it reads to `captures`."""
    b, origin = TileBuilder(), source.origin(source.definition)
    b.origins = (origin,)
    translator = Translator(b, source, captures)
    arrays, numbers = dict[int, tiles.Parameter](), []
    for name, kind in zip(source.signature.parameters, kinds, strict=True):
        match kind:
            case ArrayKind(number, dtype):
                arrays.setdefault(number, tiles.Parameter(name, dtype))
                translator.scope[name] = Pointer(number, dtype, b.literal(0, INT64))
            case NumberKind(dtype=None):
                translator.scope[name] = b.literal(1, INT32)
            case NumberKind():
                assert kind.dtype is not None
                numbers.append(b.given(kind.dtype))
                translator.scope[name] = numbers[-1]
            case ConstantKind(_, value):
                translator.scope[name] = value
    try:
        translator.run(source.definition.body)
    except RecursionError:
        reason = "the kernel nests too deeply"
        raise TensmithError(source.explain(source.definition, reason)) from None
    parameters = tuple(arrays.values())
    return tiles.TileProgram(origin, parameters, tuple(numbers), b.place, b.grid, tuple(b.nodes))
