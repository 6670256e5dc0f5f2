"""Shapes as the command line spells them: `[NAME=]1x3x224x224[:dtype]`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.errors import TensmithError

MAX_ELEMENTS = 1 << 31
DTYPES = (
    *("float32", "float64", "float16", "bfloat16"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)

_FORM = re.compile(
    r"((?P<name>[^=]+)=)?(?P<shape>scalar|[0-9]{1,18}(x[0-9]{1,18})*)(:(?P<dtype>\w+))?"
)


@dataclass(frozen=True)
class InputShape:
    name: str | None  # None for the model's next argument
    shape: tuple[int, ...]
    dtype: str | None = None  # None to go by the argument's name


def parse_input_shape(text: str) -> InputShape:
    match = _FORM.fullmatch(text)
    if match is None:
        raise TensmithError(f"{text!r} is not a shape like 1x3x224x224 or input_ids=1x128:int64")
    if match["dtype"] not in (None, *DTYPES):
        raise TensmithError(f"{match['dtype']!r} is not one of the dtypes {', '.join(DTYPES)}")
    shape = () if match["shape"] == "scalar" else tuple(map(int, match["shape"].split("x")))
    if not 1 <= math.prod(shape) <= MAX_ELEMENTS:
        raise TensmithError(f"{text!r} must have from 1 to {MAX_ELEMENTS:,} elements")
    return InputShape(match["name"], shape, match["dtype"])


def spell_shape(shape: Sequence[int | str]) -> str:
    sizes = (f"({size})" if isinstance(size, str) else str(size) for size in shape)
    return "x".join(sizes) or "scalar"
