"""Parses `--input-shape`: `[NAME=]1x3x224x224[:dtype]`, or `ids=B:1..32,L`."""

import re

from tensmith.errors import TensmithError
from tensmith.models.shapes import InputShape, checked
from tensmith.runtime.manifest import SizeRange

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
            if extent["low"] and not (size.low <= size.high and size.high):
                raise TensmithError(f"{extent[0]!r} must run upwards, to 1 or more")
            dynamic.append((axis, size))
    shape = tuple(1 if extent["size"] else int(extent[0]) for extent in extents)
    return checked(InputShape(match["name"], shape, match["dtype"], tuple(dynamic)))
