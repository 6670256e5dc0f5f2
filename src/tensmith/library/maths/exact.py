"""Exact functions: minimum and maximum, rounding, and remainders."""

import math

from tensmith.core.dtypes import BOOL, FLOAT32, FLOATS, INT64, UINT8
from tensmith.core.terms import Term
from tensmith.kernel.builder import KernelBuilder
from tensmith.kernel.ir import Immediate
from tensmith.library.maths.bits import FORMATS, bits_of, with_sign_of


def extreme(function: str, clamp: str, logical: str, k: KernelBuilder, a: Term, b: Term) -> Term:
    if a.dtype == BOOL:
        return a.call(logical, b)
    if a.dtype not in FLOATS or (isinstance(b.value, Immediate) and not math.isnan(b.value.value)):
        return a.call(clamp, b)
    if a.dtype == FLOAT32 and b.value.vector and function in k.machine.extras:
        return a.like(k.apply(function, a.value, b.value))
    return b.differs(b).pick(b, a.call(clamp, b))


def across(k: KernelBuilder, function: str, x: Term) -> Term:
    """The horizontal reduction of a vector's lanes by a function."""
    distance = lanes = k.machine.lanes
    while distance := distance // 2:
        partners = (lane ^ distance for lane in range(lanes))
        x = x.call(function, x.like(k.shuffle(x.value, x.value, partners)))
    return x.like(k.first(x.value))


def sign_bit(k: KernelBuilder, x: Term) -> Term:
    return bits_of(k, x) < 0


def round_to_even(k: KernelBuilder, x: Term) -> Term:
    integral = 2.0 ** FORMATS[x.dtype].mantissa_bits  # from here up, there are no fractions
    size = abs(x)
    return (size < integral).pick(with_sign_of(k, size + integral - integral, x), x)


def floor(k: KernelBuilder, x: Term) -> Term:
    rounded = round_to_even(k, x)
    return (x < rounded).pick(rounded - 1, rounded)


def quotient(k: KernelBuilder, a: Term, b: Term) -> Term:
    """Integer division that avoids the traps: a divisor of 0, and the lowest number over -1."""
    if a.dtype == UINT8:
        return a.like(k.apply("quotient", a.value, b.call("at_least", 1).value))
    negates = b.equals(-1)
    divisor = (negates | b.equals(0)).pick(1, b)
    return negates.pick(-a, a.like(k.apply("quotient", a.value, divisor.value)))


def remainder(k: KernelBuilder, a: Term, b: Term) -> Term:
    """The remainder. For floats it is long division in base 2, so every subtraction is exact."""
    if a.dtype not in FLOATS:
        return a - quotient(k, a, b) * b
    form, size, unit = FORMATS[a.dtype], abs(a), abs(b)
    is_defined = (size < math.inf) & (unit > 0)
    digits = (bits_of(k, size) - bits_of(k, unit) >> form.mantissa_bits) + 2
    digits = (unit < 2.0 ** (1 - form.bias)).pick(digits + form.mantissa_bits, digits)
    digits = is_defined.pick(digits.call("at_least", 0), 0)
    vector = digits.value.vector
    most = (across(k, "at_least", digits) if vector else digits).to(INT64)
    count = k.to_index(most.value, 2 * form.bias + form.mantissa_bits + 4, None)
    rest, part = (a.like(k.variable(x.value, vector)) for x in (size, unit))
    for _ in k.loop(0, count):
        k.assign(part.value, (part + part <= size).pick(part + part, part).value)
    for _ in k.loop(0, count):
        k.assign(rest.value, (part <= rest).pick(rest - part, rest).value)
        k.assign(part.value, (part > unit).pick(part * 0.5, part).value)
    return is_defined.pick(with_sign_of(k, rest, a), math.nan)
