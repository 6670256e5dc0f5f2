"""Emits the atomic update of one element.

What a CPU has no instruction for, such as a sum of floats, is a compare-and-swap loop.
"""

from tensmith.core.atomics import word_type
from tensmith.core.dtypes import FLOATS, NARROW_FLOATS, extremes, working
from tensmith.core.symbolic import Size
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder
from tensmith.library import maths

_MAX_ATTEMPTS = 1 << 62


def emit_atomic(
    k: KernelBuilder, function: str, buffer: ir.Buffer, offset: Size, *operands: ir.Register
) -> ir.Register:
    """Gives the element's old value. The operands are as `core.atomics.updated` has them."""
    dtype, word = buffer.dtype, word_type(buffer.dtype)
    is_float_sum = function == "add" and dtype in FLOATS + NARROW_FLOATS
    if function not in ("max", "min") and not is_float_sum:
        words = [k.bitcast(x, word) for x in operands]
        return k.bitcast(k.atomic(function, buffer, offset, *words), dtype)
    (value,) = operands
    seen = k.variable(k.atomic("load", buffer, offset), vector=False)
    for _ in k.loop(0, _MAX_ATTEMPTS):
        new = _combine(k, function, k.bitcast(seen, dtype), value)
        found = k.atomic("cas", buffer, offset, k.bitcast(new, word), seen)
        k.leave(k.apply("equal", found, seen))
        k.assign(seen, found)
    return k.bitcast(seen, dtype)


def _combine(k: KernelBuilder, function: str, old: ir.Register, value: ir.Register) -> ir.Register:
    if function == "add":
        terms = [maths.cast(k, x, working(x.dtype)) for x in (old, value)]
        return maths.cast(k, k.apply("add", *terms), old.dtype)
    is_greater = k.apply("less", _rank(k, old), _rank(k, value))
    choices = (value, old) if function == "max" else (old, value)
    return k.apply("select", is_greater, *choices)


def _rank(k: KernelBuilder, x: ir.Register) -> ir.Register:
    """An integer in the same order. A negative float's magnitude counts downwards."""
    if x.dtype not in FLOATS:
        return k.cast(x, working(x.dtype))
    bits = k.bitcast(x, word_type(x.dtype))
    flipped = k.apply("xor", bits, extremes(bits.dtype)[1])
    return k.apply("select", k.apply("less", bits, 0), flipped, bits)
