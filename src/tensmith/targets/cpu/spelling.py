"""How types, numbers and functions are written in C with gcc's vector extensions.

Every vector has the instruction set's number of lanes, whatever its type. A vector of bools is a
mask of 32-bit lanes, as a comparison of floats gives it; in memory, a bool is a byte.
A narrow float is carried as its bits.

A vector of 64-bit lanes takes two registers. gcc moves one through memory, piece by piece, when it
is stored, compared or carried around a loop, so for those it is split into a pair of halves.
"""

import importlib.resources
import math
import re
from collections.abc import Sequence
from string import Template

import numpy as np

from tensmith.core.dtypes import (
    BOOL,
    BYTES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    NARROW_FLOATS,
    NUMBERS,
    UINT8,
    WIDE_UNSIGNED,
    DType,
    Number,
)
from tensmith.kernel.ir import Register
from tensmith.targets.cpu.isa import Isa

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "quotient": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
}
_DECLARED = NUMBERS + WIDE_UNSIGNED
_OVERFLOWING = ("add", "subtract", "multiply", "shift_left")
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}


def _dot(kind: str, total: str) -> str:
    """A product of two bytes fits in half a lane."""
    return (
        "INLINE i32v $N(i32v a, i32v b, i32v c) {\n"
        f"  const halves even = EVEN_{kind}(a) * EVEN_SIGNED(b);\n"
        f"  const halves odd = ODD_{kind}(a) * ODD_SIGNED(b);\n"
        f"  return c + {total};\n}}"
    )


# Portable definitions. $N is the name, $T the type of an element, and $M a mask as wide as that.
# A macro, which costs a compiler less than a function, uses each argument once.
_SCALAR_HELPERS = {
    "abs": "INLINE $T $N($T x) { return x <= 0 ? ($U)0 - x : x; }",
    "at_least": "INLINE $T $N($T x, $T bound) { return x < bound ? bound : x; }",
    "at_most": "INLINE $T $N($T x, $T bound) { return x > bound ? bound : x; }",
    "fma": "#define $N(a, b, c) ((a) * (b) + (c))",
    "rotate_left": "INLINE $T $N($U x, $U n) { return x << n | x >> (32 - n); }",
    "sqrt": "#define $N $SQRT",
}
_VECTOR_HELPERS = {
    "abs": (
        "INLINE ${T}v $N(${T}v x) {\n"
        "  return BLEND(${T}v, $M, $IS(x, <=, (${T}v){0}), 0 - x, x);\n}"
    ),
    "at_least": (
        "INLINE ${T}v $N(${T}v x, ${T}v y) { return BLEND(${T}v, $M, $IS(x, <, y), y, x); }"
    ),
    "at_most": (
        "INLINE ${T}v $N(${T}v x, ${T}v y) { return BLEND(${T}v, $M, $IS(x, >, y), y, x); }"
    ),
    "fma": "#define $N(a, b, c) ((a) * (b) + (c))",
    "rotate_left": (
        "INLINE i32v $N(i32v x, i32v n) {\n"
        "  return (i32v)((u32v)x << n[0] | (u32v)x >> (32 - n[0]));\n}"
    ),
    "sqrt": (
        "INLINE ${T}v $N(${T}v x) {\n"
        "  FOR_LANES($LANES) x[lane] = sqrt_$T(x[lane]);\n  return x;\n}"
    ),
    "select": (
        "INLINE ${T}v $N(i32v mask, ${T}v a, ${T}v b) {\n"
        "  return BLEND(${T}v, $M, CONVERT(mask, $M), a, b);\n}"
    ),
    "splat": "#define $N(x) ((${T})(x) - (${T}v){0})",
    "load": "#define $N(p) (*(const ${T}u *)(p))",
    "store": "#define $N(p, x) (*(${T}u *)(p) = (x))",
    "dot_u8": _dot("UNSIGNED", "JOINED(even) + JOINED(odd)"),
    "dot_s8": _dot("SIGNED", "JOINED(even) + JOINED(odd)"),
    "dot_u8_pairs": _dot("UNSIGNED", "JOINED(even + odd)"),
    "dot_s8_pairs": _dot("SIGNED", "JOINED(even + odd)"),
    "dot_bf16": (
        "INLINE f32v $N(i32v a, i32v b, f32v c) {\n"
        "  return c + (f32v)(a & -65536) * (f32v)(b & -65536)\n"
        "           + (f32v)(a << 16) * (f32v)(b << 16);\n}"
    ),
    # These two touch only the first n elements.
    "load_first": (
        "INLINE ${T}v $N(const $T *p, ix n) {\n"
        "  ${T}v x = {0};\n  UNROLLED FOR_LANES($LANES) if (lane < n) x[lane] = p[lane];\n"
        "  return x;\n}"
    ),
    "store_first": (
        "INLINE void $N($T *p, ix n, ${T}v x) {\n"
        "  UNROLLED FOR_LANES($LANES) if (lane < n) p[lane] = x[lane];\n}"
    ),
    "load_where": (
        "INLINE ${T}v $N(const $T *p, i32v mask) {\n"
        "  ${T}v x = {0};\n  OPAQUE(mask);\n"
        "  FOR_LANES($LANES) if (mask[lane]) x[lane] = p[lane];\n  return x;\n}"
    ),
    "store_where": (
        "INLINE void $N($T *p, i32v mask, ${T}v x) {\n"
        "  OPAQUE(mask);\n  FOR_LANES($LANES) if (mask[lane]) p[lane] = x[lane];\n}"
    ),
}

_PAIR_HELPERS = {
    "split": "INLINE ${T}p $N(${T}v x) { return (${T}p){{LOW(x)}, {HIGH(x)}}; }",
    "join": "INLINE ${T}v $N(${T}p x) { return (${T}v){LOW(x.low), LOW(x.high)}; }",
    "splat": "INLINE ${T}v $N($T x) {\n  const ${T}h h = x - (${T}h){0};\n"
    "  return (${T}v){LOW(h), LOW(h)};\n}",
    "store": (
        "INLINE void $N($T *p, ${T}v x) {\n"
        "  ((${T}h *)p)[0] = (${T}h){LOW(x)};\n  ((${T}h *)p)[1] = (${T}h){HIGH(x)};\n}"
    ),
}

_BASICS = """\
#ifndef __has_builtin
#define __has_builtin(name) 0
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define FOR_LANES(n) for (ix lane = 0; lane < (n); lane++)
/* gcc 12 crashes on the lanes of a mask that it knows in part. */
#define OPAQUE(x) __asm__("" : "+m"(x))
#define CONVERT __builtin_convertvector
#define BLEND(T, M, mask, a, b) ((T)(((M)(mask) & (M)(a)) | (~(M)(mask) & (M)(b))))
#define IS(a, relation, b) ((a) relation (b))
#if __has_builtin(__builtin_shufflevector)
#define SHUFFLE(M, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(M, a, b, ...) __builtin_shuffle(a, b, (M){__VA_ARGS__})
#endif
#ifdef __clang__ /* which has no pragma for -fno-strict-aliasing */
#define ALIASING __attribute__((may_alias))
#else
#define ALIASING
#endif
typedef __UINT64_TYPE__ u64;
typedef tsm_int ix;
"""

_HALVES = """\
typedef i16 halves __attribute__((vector_size(sizeof(i32v))));
#ifdef __clang__
#define IS_WIDE IS
#else
#define IS_WIDE(a, relation, b) __extension__({ \\
  typedef __typeof__((a)[0]) half __attribute__((vector_size(sizeof(i32v)))); \\
  const __typeof__(a) left = a, right = b; \\
  const i64h low = (half){LOW(left)} relation (half){LOW(right)}, \\
             high = (half){HIGH(left)} relation (half){HIGH(right)}; \\
  (i64v){LOW(low), LOW(high)}; })
#endif
#define EVEN_UNSIGNED(x) ((halves)(x) & 255)
#define ODD_UNSIGNED(x) ((halves)(x) >> 8 & 255)
#define EVEN_SIGNED(x) ((halves)(x) << 8 >> 8)
#define ODD_SIGNED(x) ((halves)(x) >> 8)
#define JOINED(x) (((i32v)(x) << 16 >> 16) + ((i32v)(x) >> 16))
"""

_SCALAR_FUNCTIONS = """\
typedef i32 word __attribute__((aligned(1)));
#define WORD_AT(p) (*(const word *)(p))
INLINE ix min(ix a, ix b) { return a < b ? a : b; }
INLINE ix max(ix a, ix b) { return a > b ? a : b; }
INLINE ix floor_quotient(ix a, ix b) { return a / b - (a % b < 0); }
INLINE ix floor_remainder(ix a, ix b) { return a % b + (a % b < 0) * b; }
INLINE i64 wide_min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 wide_max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 wide_quotient(i64 a, i64 b) { return b = wide_max(b, 1), a / b - (a % b < 0); }
INLINE i64 wide_remainder(i64 a, i64 b) { return a - wide_quotient(a, b) * wide_max(b, 1); }
"""


def in_memory(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype


def c_type(dtype: DType, vector: bool = False) -> str:
    if dtype == BOOL:
        return "i32v" if vector else "_Bool"
    return f"{'i' if dtype in NARROW_FLOATS else dtype.kind}{8 * dtype.itemsize}{'v' * vector}"


def c_number(value: Number, dtype: DType) -> str:
    if dtype not in FLOATS:
        if dtype == INT64 and abs(value) >= 2**31 - 1:  # the lowest has no literal of its own
            return f"(i64){int(value) % 2**64:#x}u"
        return f"({c_type(dtype)}){int(value)}" if dtype != INT32 or value < 0 else str(value)
    suffix = "f" * (dtype == FLOAT32)
    if math.isnan(value):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(value):
        size = f"__builtin_inf{suffix}()"
    else:
        size = np.format_float_scientific(dtype.type(abs(value)), trim="0", exp_digits=1)
        size = size.removesuffix("e+0") + suffix
    return f"(-{size})" if math.copysign(1, value) < 0 else size


def common_prelude() -> str:
    """What is the same for every instruction set."""
    abi = importlib.resources.files("tensmith.runtime").joinpath("abi.h").read_text("utf-8")
    types = "".join(f"typedef {_builtin(x)} {c_type(x)} ALIASING;\n" for x in _DECLARED)
    return "\n".join([abi, _BASICS + types, _SCALAR_FUNCTIONS])


def _builtin(dtype: DType) -> str:
    return {FLOAT32: "float", FLOAT64: "double"}.get(dtype, f"__{dtype.name.upper()}_TYPE__")


class Speller:
    """Writes expressions for one instruction set, and keeps the definitions that they need."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self._definitions: dict[str, str] = {}

    def prelude(self) -> str:
        """All that must follow `common_prelude`, and precede the expressions written so far."""
        numbers, half = ", ".join(map(str, range(self.isa.lanes))), self.isa.lanes // 2
        low, high = (", ".join(f"x[{first + n}]" for n in range(half)) for first in (0, half))
        return "\n".join(
            [
                "".join(map(self._declare, _DECLARED)) + f"#define LANES ((i32v){{{numbers}}})",
                f"#define LOW(x) {low}\n#define HIGH(x) {high}",
                _HALVES,
                *(text for _, text in sorted(self._definitions.items())),
            ]
        )

    def names(self) -> list[str]:
        """All that the prelude defines."""
        vectors = (f"{c_type(dtype)}{kind}" for dtype in _DECLARED for kind in "vuhp")
        macros = dict.fromkeys(re.findall(r"#define (\w+)", _HALVES))
        return [*vectors, "LANES", "LOW", "HIGH", "halves", *macros, *self._definitions]

    def call(self, helper: str, dtype: DType, vector: bool, *arguments: str) -> str:
        name = f"{helper}_{c_type(dtype, vector)}"
        if name not in self._definitions:
            self._definitions[name] = self._define(name, helper, dtype, vector)
        return f"{name}({', '.join(arguments)})"

    def _define(self, name: str, helper: str, dtype: DType, vector: bool) -> str:
        own, guard = self.isa.instructions.get(name), self.isa.guard
        if own and not guard:
            return own
        if helper == "sqrt" and vector:
            self.call(helper, dtype, False)
        helpers = _VECTOR_HELPERS if vector else _SCALAR_HELPERS
        helpers = helpers | _PAIR_HELPERS if vector and self.is_wide(dtype) else helpers
        portable = Template(helpers[helper]).substitute(
            N=name,
            T=c_type(dtype),
            U=c_type(dtype).replace("i", "u"),
            M=f"i{8 * dtype.itemsize}v",
            IS=self._comparing(dtype),
            LANES=self.isa.lanes,
            SQRT="__builtin_sqrt" + "f" * (dtype == FLOAT32),
        )
        return f"#if {guard}\n{own}\n#else\n{portable}\n#endif" if own else portable

    def is_wide(self, dtype: DType) -> bool:
        """Whether a vector of it takes two registers."""
        return dtype.itemsize == 8 and self.isa.lanes > 1

    def _comparing(self, dtype: DType) -> str:
        return "IS_WIDE" if self.is_wide(dtype) else "IS"

    def _compare(self, a: str, relation: str, b: str, dtype: DType, vector: bool) -> str:
        if not vector or dtype == BOOL or dtype.itemsize == 4:
            return f"({a} {relation} {b})"
        # To clang, a mask of bytes is made of `char`, which has no sign on Arm.
        signed = "(i8v)" * (dtype.itemsize == 1)
        return f"CONVERT({signed}{self._comparing(dtype)}({a}, {relation}, {b}), i32v)"

    def splat(self, scalar: str, dtype: DType) -> str:
        if dtype == BOOL:
            return self.call("splat", INT32, True, f"-(i32){scalar}")
        return self.call("splat", dtype, True, scalar)

    def compute(self, function: str, result: Register, dtype: DType, args: Sequence[str]) -> str:
        """`dtype` is that of the last operand. If the result is a vector, so are all operands."""
        vector = result.vector
        if function == "cast":
            return self.cast(args[0], dtype, result.dtype, vector)
        if function == "bitcast":
            return _bitcast(args[0], dtype, result)
        if function in _COMPARISONS:
            return self._compare(args[0], _COMPARISONS[function], args[1], dtype, vector)
        if function == "select" and vector:
            return self.call(function, INT32 if dtype == BOOL else dtype, True, *args)
        if function == "select":
            return f"({args[0]} ? {args[1]} : {args[2]})"
        if dtype in (INT32, INT64) and not vector and function in (*_OVERFLOWING, "negate"):
            # These must wrap, and clang has no pragma for -fwrapv. Its vectors always do.
            a, b = args if function != "negate" else ("0", *args)
            sign = _OPERATORS.get(function, "-")
            return f"({c_type(dtype)})((u{8 * dtype.itemsize}){a} {sign} {b})"
        if function in _OPERATORS:
            text = f"({args[0]} {_OPERATORS[function]} {args[1]})"
        elif function == "not":
            text = f"({'!' if dtype == BOOL and not vector else '~'}{args[0]})"
        elif function == "negate":
            text = f"(-{args[0]})"
        else:
            return self.call(function, dtype, vector, *args)
        # C computes on narrow scalars as on `int`.
        return f"({c_type(dtype)}){text}" if dtype.itemsize < 4 and not vector else text

    def cast(self, value: str, source: DType, target: DType, vector: bool) -> str:
        if source == target:
            return value
        if vector and source == BOOL and target in BYTES:  # The next step has an instruction.
            return self.cast(f"(-{value})", INT32, target, True)
        if vector and source in BYTES and target == BOOL:
            return self.cast(self.cast(value, source, INT32, True), INT32, BOOL, True)
        if target == BOOL:
            zero = self.splat("0", source) if vector and source.itemsize == 8 else "0"
            return self._compare(value, "!=", zero, source, vector)
        if source in FLOATS and target.itemsize < 4:  # so that it wraps, as in PyTorch
            return self.cast(self.cast(value, source, INT32, vector), INT32, target, vector)
        if not vector:
            return f"({c_type(target)}){value}"
        if source in BYTES and target == FLOAT32:  # Compilers find no good way in one step.
            return self.cast(self.cast(value, source, INT32, True), INT32, target, True)
        if (
            source != BOOL
            and f"to_{c_type(target)}_{c_type(source, True)}" in self.isa.instructions
        ):
            return self.call(f"to_{c_type(target)}", source, True, value)
        return f"CONVERT({'-' * (source == BOOL)}{value}, {c_type(target, True)})"

    def _declare(self, dtype: DType) -> str:
        """A vector of a type, the same vector at any address, and any half and pair of halves."""
        name, size = c_type(dtype), f"vector_size({self.isa.lanes * dtype.itemsize})"
        halves = (
            f"typedef {_builtin(dtype)} {name}h\n"
            f"  __attribute__((vector_size({self.isa.lanes * 4}), aligned(1))) ALIASING;\n"
            f"typedef struct {{ {name}h low, high; }} {name}p;\n"
        )
        return halves * self.is_wide(dtype) + (
            f"typedef {_builtin(dtype)} {name}v __attribute__(({size})),\n"
            f"  {name}u __attribute__(({size}, aligned(1))) ALIASING;\n"
        )


def _bitcast(value: str, source: DType, result: Register) -> str:
    if result.vector:
        return f"({c_type(result.dtype, True)}){value}"
    return f"(union {{ {c_type(source)} from; {c_type(result.dtype)} to; }}){{{value}}}.to"
