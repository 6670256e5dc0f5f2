"""Functions that no target has as an instruction, built from those that all have.

`tests/test_maths.py` holds the error of each, in units in the last place.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tensmith.core.dtypes import FLOAT32, INT32, NARROW_FLOATS, UINT8, DType, Number, unsigned
from tensmith.core.terms import Term
from tensmith.core.threefry import threefry
from tensmith.kernel.builder import KernelBuilder
from tensmith.kernel.ir import Register
from tensmith.library.maths import exact, exponential, narrow, trigonometric


def _random_word(number: int, k: KernelBuilder, key: Term, start: Term, position: Term) -> Term:
    """Where a kernel uses both words, the C compiler finds the rounds that they share."""
    halves = ((x.to(INT32), (x >> 32).to(INT32)) for x in (key, start + position))
    return threefry(lambda x, bits: x.call("rotate_left", bits), *halves)[number]


_EXPANSIONS: dict[str, Callable[..., Term]] = {
    "copy": lambda k, x: x,
    "maximum": partial(exact.extreme, "maximum", "at_least", "or"),
    "minimum": partial(exact.extreme, "minimum", "at_most", "and"),
    "fmax": lambda k, a, b: a.differs(a).pick(b, a.call("at_least", b)),
    "fmin": lambda k, a, b: a.differs(a).pick(b, a.call("at_most", b)),
    "round": exact.round_to_even,
    "floor": exact.floor,
    "quotient": exact.quotient,
    "remainder": exact.remainder,
    "to_bf16": narrow.to_bf16,
    "sign_bit": exact.sign_bit,
    "exp": exponential.exp,
    "log": exponential.log,
    "exp2": exponential.exp2,
    "log2": exponential.log2,
    "logaddexp": exponential.logaddexp,
    "sigmoid": lambda k, x: 1 / exponential.logistic_divisor(k, x),
    "silu": lambda k, x: x / exponential.logistic_divisor(k, x),
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "sin": partial(trigonometric.sine, 0),
    "cos": partial(trigonometric.sine, 1),
    "atan": trigonometric.atan,
    **{f"threefry_{number}": partial(_random_word, number) for number in (0, 1)},
}


def apply(k: KernelBuilder, function: str, *operands: Register | Number) -> Register:
    """Any function of `core.functions`."""
    if function not in _EXPANSIONS:
        return k.apply(function, *operands)
    dtype = next(x.dtype for x in operands if isinstance(x, Register))
    registers = (x if isinstance(x, Register) else k.immediate(x, dtype) for x in operands)
    result: Register = _EXPANSIONS[function](k, *(term(k, x) for x in registers)).value
    return result


def term(k: KernelBuilder, x: Register) -> Term:
    return Term(x, partial(apply, k), partial(cast, k))


def cast(k: KernelBuilder, x: Register, dtype: DType) -> Register:
    if x.dtype == dtype:
        return x
    if x.dtype in NARROW_FLOATS:
        x = narrow.widen(k, term(k, x)).value
    if dtype in NARROW_FLOATS:
        x = narrow.narrow(k, term(k, k.cast(x, FLOAT32)), dtype).value
    return k.cast(x, dtype)


def multiply_add(k: KernelBuilder, a: Register, b: Register, c: Register) -> Register:
    if c.dtype.kind == "f":
        return k.apply("fma", a, b, c)
    return k.apply("add", k.apply("multiply", a, b), c)


def to_word(k: KernelBuilder, values: Sequence[Register]) -> Register:
    """Packs narrow numbers into an int32, the first one lowest."""
    word = term(k, k.immediate(0, INT32))
    for number, value in enumerate(values):
        bits, insertion = term(k, k.bitcast(value, unsigned(value.dtype))), f"with_byte_{number}"
        if value.vector and bits.dtype == UINT8 and insertion in k.machine.extras:
            word = word.call(insertion, bits)
        else:
            word = word | bits.to(INT32) << 8 * number * value.dtype.itemsize
    result: Register = word.value
    return result


def exp_of_nonpositive(k: KernelBuilder, x: Register) -> Register:
    result: Register = exponential.exp_of_nonpositive(k, term(k, x)).value
    return result


def across(k: KernelBuilder, function: str, x: Register) -> Register:
    result: Register = exact.across(k, function, term(k, x)).value
    return result


def transpose(k: KernelBuilder, rows: Sequence[Register]) -> list[Register]:
    """Transposes a square of vectors. Each round swaps the corners of ever larger squares."""
    result, lanes, side = list(rows), range(len(rows)), 1
    if not rows[0].vector:  # Along an axis of extent 1 there is no lane.
        result = [k.variable(row, vector=True) for row in rows]
    while side < len(rows):
        upper = [lane + (len(rows) - side) * bool(lane & side) for lane in lanes]
        for top in (row for row in lanes if not row & side):
            pair = result[top], result[top + side]
            result[top] = k.shuffle(*pair, upper)
            result[top + side] = k.shuffle(*pair, (lane + side for lane in upper))
        side *= 2
    return result
