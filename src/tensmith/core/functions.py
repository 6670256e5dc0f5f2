"""The scalar functions that both IRs are made of: their types, and their meaning in NumPy.

To add one, give it a row here, and a spelling in C (`targets/cpu/spelling.py`) or an expansion
into other functions (`library/maths/`). One that a model's graph may hold also needs a spelling in
`targets/gpu/spelling.py`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensmith.core.dtypes import (
    BFLOAT16,
    BOOL,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT8,
    INT16,
    INT32,
    INT64,
    INTEGERS,
    NUMBERS,
    PART,
    UINT8,
    UINT32,
    Array,
    DType,
    Number,
    extremes,
)
from tensmith.core.threefry import threefry


@dataclass(frozen=True)
class ScalarFunction:
    arity: int
    dtypes: tuple[DType, ...]  # that the operands may have; they all have the same one
    meaning: Callable[..., Any]
    gives: DType | None = None  # if not that same type
    cost: int = 1  # roughly, in instructions
    words: int = 0  # how many of the first operands are instead int32s that hold narrower numbers


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    return a.astype(np.float64) * b + c


def _quotient(a: Array, b: Array) -> Array:
    divisor = np.where(b == 0, 1, b).astype(b.dtype)
    return np.asarray((a - np.fmod(a, divisor)) // divisor)


def _dot(left: DType, right: DType, total: DType, paired: bool = False) -> ScalarFunction:
    def meaning(a: Array, b: Array, c: Array) -> Array:
        x, y = (np.array(w)[..., None].view(t).astype(total) for w, t in ((a, left), (b, right)))
        products = x * y
        if paired:
            products = (products[..., ::2] + products[..., 1::2]).astype(np.int16)
        return np.asarray(c + products.sum(-1, total))

    return ScalarFunction(3, (total,), meaning, words=2)


def _block_product(dot: ScalarFunction) -> ScalarFunction:
    """The four lanes are matrices of 2x2: `c + a @ b.T`, with a dot product for a product."""

    def meaning(a: Array, b: Array, c: Array) -> Array:
        for step in (0, 1):
            c = dot.meaning(np.repeat(a[step::2], 2), np.tile(b[step::2], 2), c)
        return c

    return replace(dot, meaning=meaning)


def _with_byte(number: int) -> ScalarFunction:
    def meaning(word: Array, byte: Array) -> Array:
        return np.asarray(word & ~(np.int32(255) << 8 * number) | byte.astype(INT32) << 8 * number)

    return ScalarFunction(2, (UINT8,), meaning, gives=INT32, words=1)


def _rotate_left(x: Array, bits: Array | int) -> Array:
    word, count = x.astype(UINT32), np.asarray(bits, UINT32)
    return np.asarray(word << count | word >> 32 - count).astype(INT32)


def _threefry(number: int) -> ScalarFunction:
    def meaning(key: Array, start: Array, position: Array) -> Array:
        halves = ((x.astype(INT32), (x >> 32).astype(INT32)) for x in (key, start + position))
        return np.asarray(threefry(_rotate_left, *halves)[number])

    return ScalarFunction(3, (INT64,), meaning, gives=INT32, cost=100)


def _nearest(x: Array) -> Array:
    """Rounds half to even. What an int32 cannot hold gives the lowest int32."""
    return np.where(np.abs(x) < 2**31, np.rint(x), -(2**31))


def _flushed(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo(FLOAT32).tiny, np.copysign(0, x), x)


_BITS = (BOOL, *INTEGERS)

FUNCTIONS = {
    "copy": ScalarFunction(1, (*DTYPES, *PART), np.array, cost=0),
    "negate": ScalarFunction(1, NUMBERS, np.negative),
    "abs": ScalarFunction(1, NUMBERS, np.abs),
    "add": ScalarFunction(2, NUMBERS, np.add),
    "subtract": ScalarFunction(2, NUMBERS, np.subtract),
    "multiply": ScalarFunction(2, NUMBERS, np.multiply),
    "divide": ScalarFunction(2, FLOATS, np.divide, cost=5),
    # These two round the quotient towards zero. An integer divisor of 0 acts as any other might.
    "quotient": ScalarFunction(2, INTEGERS, _quotient, cost=60),
    "remainder": ScalarFunction(2, NUMBERS, np.fmod, cost=60),
    # A NaN in either operand wins.
    "maximum": ScalarFunction(2, DTYPES, np.maximum),
    "minimum": ScalarFunction(2, DTYPES, np.minimum),
    # A number wins over a NaN.
    "fmax": ScalarFunction(2, FLOATS, np.fmax, cost=3),
    "fmin": ScalarFunction(2, FLOATS, np.fmin, cost=3),
    # An extreme against a bound that is not NaN, which is one instruction on every CPU.
    "at_least": ScalarFunction(2, NUMBERS, lambda x, bound: np.where(x < bound, bound, x)),
    "at_most": ScalarFunction(2, NUMBERS, lambda x, bound: np.where(x > bound, bound, x)),
    # a*b + c, rounded once where the target has the instruction and twice elsewhere.
    "fma": ScalarFunction(3, FLOATS, _fused_multiply_add),
    # c plus the products of the numbers in word a and those in word b, which are signed.
    "dot_u8": _dot(UINT8, INT8, INT32),
    "dot_s8": _dot(INT8, INT8, INT32),
    "dot_bf16": _dot(BFLOAT16, BFLOAT16, FLOAT32),
    # The same where the sum of each pair of products is known to fit in 16 bits.
    "dot_u8_pairs": _dot(UINT8, INT8, INT32, paired=True),
    "dot_s8_pairs": _dot(INT8, INT8, INT32, paired=True),
    # Rounds an operand for "dot_bf16", to which a subnormal number is zero anyway.
    "to_bf16": ScalarFunction(1, (FLOAT32,), _flushed, gives=BFLOAT16, cost=2),
    # Those down to "scale" are only for vectors, on a machine that has instructions for them.
    "nearest": ScalarFunction(1, (FLOAT32,), _nearest, gives=INT32),
    "saturate": ScalarFunction(1, (INT32,), lambda x: x.clip(0, 255), gives=UINT8),
    **{f"with_byte_{number}": _with_byte(number) for number in (1, 2, 3)},
    # The float16 in the low bits of a word.
    "low_half": ScalarFunction(
        1, (INT32,), lambda x: x.astype(np.int16).view(np.float16), gives=FLOAT32
    ),
    "to_half": ScalarFunction(1, (FLOAT32,), np.array, gives=FLOAT16),
    "from_half": ScalarFunction(1, (FLOAT16,), np.array, gives=FLOAT32),
    "dot_s8_symmetric": _dot(INT8, INT8, INT32),  # where no byte of b is -128
    "dot_s16": _dot(INT16, INT16, INT32),
    "dot_s8_block": _block_product(_dot(INT8, INT8, INT32)),
    "dot_bf16_block": _block_product(_dot(BFLOAT16, BFLOAT16, FLOAT32)),
    # x * 2**n, for a whole n.
    "scale": ScalarFunction(2, (FLOAT32,), lambda x, n: x * np.exp2(n.astype(np.float64))),
    "sqrt": ScalarFunction(1, FLOATS, np.sqrt, cost=5),
    "round": ScalarFunction(1, FLOATS, np.rint, cost=5),  # ties go to the even neighbour
    "floor": ScalarFunction(1, FLOATS, np.floor, cost=8),
    "exp": ScalarFunction(1, FLOATS, np.exp, cost=16),
    "log": ScalarFunction(1, FLOATS, np.log, cost=30),
    "exp2": ScalarFunction(1, FLOATS, np.exp2, cost=16),
    "log2": ScalarFunction(1, FLOATS, np.log2, cost=30),
    "logaddexp": ScalarFunction(2, FLOATS, np.logaddexp, cost=55),  # only for scans
    # Only a CPU's last passes make these two.
    "sigmoid": ScalarFunction(1, (FLOAT32,), lambda x: 1 / (np.exp(-x) + 1), cost=16),
    "silu": ScalarFunction(1, (FLOAT32,), lambda x: x / (np.exp(-x) + 1), cost=16),
    "tanh": ScalarFunction(1, FLOATS, np.tanh, cost=20),
    "erf": ScalarFunction(1, FLOATS, np.vectorize(math.erf, otypes=[np.float64]), cost=20),
    "sin": ScalarFunction(1, FLOATS, np.sin, cost=200),
    "cos": ScalarFunction(1, FLOATS, np.cos, cost=200),
    "atan": ScalarFunction(1, FLOATS, np.arctan, cost=35),
    "sign_bit": ScalarFunction(1, FLOATS, np.signbit, gives=BOOL),
    "equal": ScalarFunction(2, DTYPES, np.equal, gives=BOOL),
    "not_equal": ScalarFunction(2, DTYPES, np.not_equal, gives=BOOL),
    "less": ScalarFunction(2, NUMBERS, np.less, gives=BOOL),
    "less_equal": ScalarFunction(2, NUMBERS, np.less_equal, gives=BOOL),
    "and": ScalarFunction(2, _BITS, np.bitwise_and),
    "or": ScalarFunction(2, _BITS, np.bitwise_or),
    "xor": ScalarFunction(2, _BITS, np.bitwise_xor),
    "not": ScalarFunction(1, _BITS, np.invert),
    # By less than the width of the type. A signed shift to the right keeps the sign.
    "shift_left": ScalarFunction(2, INTEGERS, np.left_shift),
    "shift_right": ScalarFunction(2, INTEGERS, np.right_shift),
    "rotate_left": ScalarFunction(2, (INT32,), _rotate_left),  # by a constant, from 1 to 31
    # The two words of random bits for a key, and for a counter that is the sum of the others.
    **{f"threefry_{number}": _threefry(number) for number in (0, 1)},
    # The first operand is a bool that picks the second or the third.
    "select": ScalarFunction(3, DTYPES, np.where),
}


def result_dtype(name: str, operands: Sequence[DType]) -> DType | None:
    """What the function gives for operands of these types, or None if it does not take them."""
    function = FUNCTIONS[name]
    if len(operands) != function.arity or (name == "select" and operands[0] != BOOL):
        return None
    if any(word != INT32 for word in operands[: function.words]):
        return None
    first, *others = operands[1 if name == "select" else function.words :]
    if first not in function.dtypes or any(other != first for other in others):
        return None
    return first if function.gives is None else function.gives


def apply(name: str, operands: Sequence[Array]) -> Array:
    dtype = result_dtype(name, [operand.dtype for operand in operands])
    assert dtype is not None
    with np.errstate(all="ignore"):
        return np.asarray(FUNCTIONS[name].meaning(*operands)).astype(dtype, copy=False)


def identity(name: str, dtype: DType) -> Number:
    """The value that a reduction by this function starts from."""
    if name in ("fmax", "fmin"):
        return math.nan
    lowest, highest = extremes(dtype)
    starts = {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest, "logaddexp": lowest}
    return starts[name]
