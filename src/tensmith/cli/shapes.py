"""Shapes as the command line spells them: `[NAME=]1x3x224x224[:dtype]`, or `ids=B:1..32,L`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensmith.errors import TensmithError
from tensmith.runtime.manifest import SizeRange

MAX_ELEMENTS = 1 << 31
DTYPES = (
    *("float32", "float64", "float16", "bfloat16"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)

_FORM = re.compile(r"((?P<name>[^=]+)=)?(?P<shape>.+?)(:(?P<dtype>[a-z]\w*))?", re.ASCII)
_EXTENT = re.compile(
    r"[0-9]{1,18}|(?P<size>[A-Za-wyz_]\w{0,63})(:(?P<low>[0-9]{1,9})\.\.(?P<high>[0-9]{1,9}))?",
    re.ASCII,
)
_TIMES = re.compile(r"(?<=[0-9A-Z])x|x(?=[0-9])")
# What a dynamic size is traced and tuned at, if its range allows: the first axis, and any other.
_TYPICAL_BATCH, _TYPICAL_SIDE = 2, 128


@dataclass(frozen=True)
class InputShape:
    name: str | None  # None for the model's next argument
    shape: tuple[int, ...]  # of the example, once `join_sizes` has chosen the dynamic extents
    dtype: str | None = None  # None to go by the argument's name
    # The dynamic axes. A size whose range is given elsewhere has the bounds 0 and 0.
    dynamic: tuple[tuple[int, SizeRange], ...] = ()


def parse_input_shape(text: str) -> InputShape:
    match = _FORM.fullmatch(text)
    whole = match["shape"] if match else ""
    words = [] if whole == "scalar" else whole.split(",") if "," in whole else _TIMES.split(whole)
    extents = list(filter(None, map(_EXTENT.fullmatch, words)))
    if match is None or len(extents) < len(words):
        raise TensmithError(
            f"{text[:200]!r} is not a shape like 1x3x224x224 or input_ids=B:1..32,128:int64"
        )
    if match["dtype"] not in (None, *DTYPES):
        raise TensmithError(f"{match['dtype']!r} is not one of the dtypes {', '.join(DTYPES)}")
    dynamic = []
    for axis, extent in enumerate(extents):
        if extent["size"]:
            size = SizeRange(extent["size"], int(extent["low"] or 0), int(extent["high"] or 0))
            if extent["low"] and not 1 <= size.low <= size.high:
                raise TensmithError(f"{extent[0]!r} must run from 1 or more up to no less")
            dynamic.append((axis, size))
    shape = tuple(1 if extent["size"] else int(extent[0]) for extent in extents)
    return _checked(InputShape(match["name"], shape, match["dtype"], tuple(dynamic)))


def join_sizes(shapes: Sequence[InputShape]) -> list[InputShape]:
    """Gives each use of a named size its range, and an example's extent."""
    uses = [use for shape in shapes for use in shape.dynamic]
    ranges = {size.name: size for _, size in uses if size.high}
    for _, size in uses:
        if size.name not in ranges:
            raise TensmithError(f"give the size {size.name} a range once, as in {size.name}:1..32")
        if size.high and size != ranges[size.name]:
            raise TensmithError(f"the size {size.name} is given two different ranges")
    batches = {size.name for axis, size in uses if axis == 0}

    def joined(shape: InputShape) -> InputShape:
        dynamic = {axis: ranges[size.name] for axis, size in shape.dynamic}
        extents = list(shape.shape)
        for axis, size in dynamic.items():
            wanted = _TYPICAL_BATCH if size.name in batches else _TYPICAL_SIDE
            extents[axis] = min(max(wanted, size.low), size.high)
        return _checked(replace(shape, shape=tuple(extents), dynamic=tuple(dynamic.items())))

    return list(map(joined, shapes))


def _checked(shape: InputShape) -> InputShape:
    if not 1 <= math.prod(shape.shape) <= MAX_ELEMENTS:
        spelled = spell_shape(shape.shape)[:200]
        raise TensmithError(f"{spelled} must have from 1 to {MAX_ELEMENTS:,} elements")
    return shape


def spell_shape(shape: Sequence[int | str]) -> str:
    sizes = (f"({size})" if isinstance(size, str) else str(size) for size in shape)
    return "x".join(sizes) or "scalar"
