"""The kernel language, a subset of `triton.language`. See docs/kernels.md."""

from tensmith.core import dtypes as _core
from tensmith.language import math, random
from tensmith.language.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
    debug_barrier,
)
from tensmith.language.dtypes import ELEMENT_TYPES as _TYPES
from tensmith.language.dtypes import constexpr
from tensmith.language.loops import range, static_range
from tensmith.language.math import (
    abs,
    cdiv,
    ceil,
    clamp,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fma,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    where,
)
from tensmith.language.memory import (
    assume,
    device_assert,
    load,
    max_contiguous,
    multiple_of,
    num_programs,
    program_id,
    static_assert,
    store,
)
from tensmith.language.random import (
    pair_uniform_to_normal,
    philox,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    uint_to_uniform_float,
)
from tensmith.language.reductions import argmax, argmin, cumsum, dot, max, min, softmax, sum
from tensmith.language.shapes import (
    arange,
    broadcast_to,
    cast,
    expand_dims,
    full,
    permute,
    reshape,
    trans,
    zeros,
    zeros_like,
)

int1 = _TYPES[_core.BOOL]
int8 = _TYPES[_core.INT8]
int16 = _TYPES[_core.INT16]
int32 = _TYPES[_core.INT32]
int64 = _TYPES[_core.INT64]
uint8 = _TYPES[_core.UINT8]
uint16 = _TYPES[_core.UINT16]
uint32 = _TYPES[_core.UINT32]
float16 = _TYPES[_core.FLOAT16]
bfloat16 = _TYPES[_core.BFLOAT16]
float32 = _TYPES[_core.FLOAT32]
float64 = _TYPES[_core.FLOAT64]

__all__ = [
    "abs", "arange", "argmax", "argmin", "assume", "atomic_add", "atomic_and", "atomic_cas",
    "atomic_max", "atomic_min", "atomic_or", "atomic_xchg", "atomic_xor", "bfloat16",
    "broadcast_to", "cast", "cdiv", "ceil", "clamp", "constexpr", "cos", "cumsum", "debug_barrier",
    "device_assert", "dot", "erf", "exp", "exp2", "expand_dims", "float16", "float32", "float64",
    "floor", "fma", "full", "int1", "int8", "int16", "int32", "int64", "load", "log", "log2",
    "math", "max", "max_contiguous", "maximum", "min", "minimum", "multiple_of", "num_programs",
    "pair_uniform_to_normal", "permute", "philox", "program_id", "rand", "rand4x", "randint",
    "randint4x", "randn", "randn4x", "random", "range", "reshape", "rsqrt", "sigmoid", "sin",
    "softmax", "sqrt", "static_assert", "static_range", "store", "sum", "trans", "uint8", "uint16",
    "uint32", "uint_to_uniform_float", "where", "zeros", "zeros_like",
]  # fmt: skip
