"""The functions of `core.functions`, casts and numbers, as Triton spells them."""

import math

from tensmith.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOATS,
    INT32,
    INTEGERS,
    NARROW_FLOATS,
    DType,
    Number,
)

_ANY = {
    "copy": "{0}",
    "negate": "-{0}",
    "abs": "tl.abs({0})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "quotient": "quotient({0}, {1})",
    "remainder": "remainder({0}, {1})",
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
    "at_least": "tl.where({0} < {1}, {1}, {0})",
    "at_most": "tl.where({0} > {1}, {1}, {0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "sqrt": "tl.sqrt({0})",
    "round": "libdevice.nearbyint({0})",
    "floor": "tl.floor({0})",
    "exp": "libdevice.exp({0})",  # `tl.exp` is an approximation
    "log": "tl.log({0})",
    "tanh": "libdevice.tanh({0})",
    "erf": "tl.erf({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "atan": "libdevice.atan({0})",
    "sign_bit": "{0}.to(tl.int64, bitcast=True) < 0",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
    "select": "tl.where({0}, {1}, {2})",
}
_FLOAT = _ANY | {
    "negate": "{0} * -1.0",  # Some versions subtract from zero, which loses the sign of a zero.
    "remainder": "libdevice.fmod({0}, {1})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
}
_FLOAT32 = _FLOAT | {
    "divide": "tl.div_rn({0}, {1})",  # `/` and `tl.sqrt` are approximations in this type
    "sqrt": "square_root({0})",
    "sign_bit": "{0}.to(tl.int32, bitcast=True) < 0",
}
_BOOL = _ANY | {"maximum": "{0} | {1}", "minimum": "{0} & {1}"}

_ALONG_ROWS = {
    "add": "tl.sum({0}, 1, keep_dims=True)",
    "multiply": "tl.reduce({0}, 1, multiply, keep_dims=True)",
    "maximum": "tl.max({0}, 1, keep_dims=True)",
    "minimum": "tl.min({0}, 1, keep_dims=True)",
}

# A module has those that its kernels mention.
HELPERS = {
    "quotient": '''\
def quotient(a, b):
    """Towards zero. The two divisors that could make it undefined are kept from the division."""
    return tl.where(b == -1, -a, a // tl.where((b == 0) | (b == -1), 1, b))''',
    "remainder": """\
def remainder(a, b):
    return a % tl.where((b == 0) | (b == -1), 1, b)""",
    "square_root": '''\
def square_root(x):
    """Scaled exactly, for on AMD's GPUs Triton 3.6 takes a subnormal operand for zero."""
    is_tiny = x < 2.0**-64
    root = tl.sqrt_rn(tl.where(is_tiny, x * 2.0**64, x))
    return tl.where(is_tiny, root * 2.0**-32, root)''',
    "multiply": """\
def multiply(a, b):
    return a * b""",
    "or_nan": '''\
def or_nan(extreme, rows):
    """`tl.max` and `tl.min` pass over a NaN."""
    nans = tl.sum(tl.where(rows == rows, 0.0, rows), 1, keep_dims=True)
    return tl.where(nans == nans, extreme, nans)''',
    "report": """\
def report(flag, fault):
    tl.store(flag + tl.zeros(fault.shape, tl.int32), 1, fault)""",
}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def apply(function: str, dtype: DType, *operands: str) -> str:
    """A function applied to operands. `dtype` is that of the last one."""
    if function in ("quotient", "remainder") and _is_small(dtype):
        return cast(
            apply(function, INT32, *(cast(x, dtype, INT32) for x in operands)), INT32, dtype
        )
    table = _FLOAT32 if dtype == FLOAT32 else _FLOAT if dtype in FLOATS else _ANY
    return (_BOOL if dtype == BOOL else table)[function].format(*operands)


def along_rows(function: str, dtype: DType, rows: str) -> str:
    if dtype == BOOL or _is_small(dtype):
        return cast(along_rows(function, INT32, cast(rows, dtype, INT32)), INT32, dtype)
    text = _ALONG_ROWS[function].format(rows)
    is_extreme = function in ("maximum", "minimum")
    return f"or_nan({text}, {rows})" if is_extreme and dtype in FLOATS else text


def cast(x: str, source: DType, target: DType) -> str:
    if source == target:
        return x
    if (source in NARROW_FLOATS or target in NARROW_FLOATS) and FLOAT32 not in (source, target):
        return cast(cast(x, source, FLOAT32), FLOAT32, target)
    if source in FLOATS and _is_small(target):
        return cast(cast(x, source, INT32), INT32, target)  # so that it wraps
    return f"{x} != 0" if target == BOOL else f"{x}.to({type_name(target)})"


def bare(value: Number, dtype: DType) -> str | None:
    """A number as Python writes it, if Triton would take that for this very value and type."""
    is_normal = not 0 < abs(value) < 2.0**-126 and repr(value) != "-0.0"
    return number(float(value)) if dtype == FLOAT32 and is_normal else None


def full(value: Number, dtype: DType, shape: str = "()") -> str:
    if dtype in NARROW_FLOATS:
        return cast(full(value, FLOAT32, shape), FLOAT32, dtype)
    if repr(value) == "-0.0":  # which `tl.full` takes for zero
        bits = 8 * dtype.itemsize
        sign = f"tl.full({shape}, {-(1 << bits - 1)}, tl.int{bits})"
        return f"{sign}.to({type_name(dtype)}, bitcast=True)"
    return f"tl.full({shape}, {number(value)}, {type_name(dtype)})"


def number(value: Number) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _is_small(dtype: DType) -> bool:
    return dtype in INTEGERS and dtype.itemsize < 4
