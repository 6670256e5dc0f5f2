"""Counter-based random numbers: Philox-4x32, with the key and the counter laid out as in Triton.

The generator is from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

import math
from typing import Any

from tensmith.core.dtypes import FLOAT32, INT32, INT64, UINT32, convert
from tensmith.core.terms import Term
from tensmith.graph.ir import Node
from tensmith.language.dtypes import KernelError, is_float
from tensmith.language.primitive import Primitive
from tensmith.language.values import TileBuilder, constant_int, describe

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
# By an integer's bytes: Triton's factor, which keeps even the largest below 1.
_UNIT_SCALES = {4: (1 - 2**-24) / 2**31, 8: (1 - 2**-23) / 2**63}
_SMALLEST_UNIFORM = 1e-7  # whose logarithm is taken


def _integer(b: TileBuilder, value: Any, role: str) -> Node:
    if isinstance(value, int) and 1 << 63 <= value < 1 << 64:  # The bits of a uint64.
        value -= 1 << 64
    node = b.tile(value)
    if is_float(node.dtype):
        raise KernelError(f"{role} must be an integer, but is {describe(value)}")
    return node


def _halves(x: Term) -> tuple[Term, Term]:
    """The low and the high word of an int64."""
    return x.to(INT32), (x >> 32).to(INT32)


def _philox(b: TileBuilder, seed: Any, counter: list[Node], n_rounds: Any) -> tuple[Node, ...]:
    key = _integer(b, seed, "the seed")
    shape = b.common_shape([key, *counter])
    keys = list(_halves(b.term(b.cast(key, INT64))))
    words = [b.term(b.cast(x, INT32)) for x in counter]
    for _ in range(constant_int(n_rounds, "n_rounds")):
        first_low, first_high = _halves(words[0].to(UINT32).to(INT64) * _MULTIPLIERS[0])
        second_low, second_high = _halves(words[2].to(UINT32).to(INT64) * _MULTIPLIERS[1])
        words = [
            second_high.call("xor", words[1]).call("xor", keys[0]),
            second_low,
            first_high.call("xor", words[3]).call("xor", keys[1]),
            first_low,
        ]
        keys = [x + convert(step, INT32) for x, step in zip(keys, _KEY_STEPS, strict=True)]
    return tuple(b.broadcast(x.to(UINT32).value, shape) for x in words)


@Primitive
def philox(
    b: TileBuilder, seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: Any = _ROUNDS
) -> tuple[Node, ...]:
    counter = [_integer(b, x, "a counter") for x in (c0, c1, c2, c3)]
    for word in counter:
        if word.dtype.itemsize != 4:
            raise KernelError(f"a counter must have 32 bits, but is {describe(word)}")
    return _philox(b, seed, counter, n_rounds)


@Primitive
def randint4x(b: TileBuilder, seed: Any, offset: Any, n_rounds: Any = _ROUNDS) -> tuple[Node, ...]:
    position, zero = _integer(b, offset, "the offset"), b.literal(0, INT32)
    high = b.compute("shift_right", position, 32) if position.dtype == INT64 else zero
    return _philox(b, seed, [position, high, zero, zero], n_rounds)


@Primitive
def randint(b: TileBuilder, seed: Any, offset: Any, n_rounds: Any = _ROUNDS) -> Any:
    return randint4x.apply(b, seed, offset, n_rounds)[0]


@Primitive
def uint_to_uniform_float(b: TileBuilder, x: Any) -> Any:
    """Random bits as a float32 in [0, 1)."""
    node = _integer(b, x, "the argument")
    if node.dtype.itemsize not in _UNIT_SCALES:
        raise KernelError(f"the argument must have 32 or 64 bits, but is {describe(node)}")
    bits = b.term(b.cast(node, INT64 if node.dtype == INT64 else INT32))
    magnitude = bits.call("xor", bits >> 8 * node.dtype.itemsize - 1)  # ~x for a negative x
    return (magnitude.to(FLOAT32) * _UNIT_SCALES[node.dtype.itemsize]).value


@Primitive
def rand4x(b: TileBuilder, seed: Any, offsets: Any, n_rounds: Any = _ROUNDS) -> tuple[Node, ...]:
    words = randint4x.apply(b, seed, offsets, n_rounds)
    return tuple(uint_to_uniform_float.apply(b, x) for x in words)


@Primitive
def rand(b: TileBuilder, seed: Any, offset: Any, n_rounds: Any = _ROUNDS) -> Any:
    return uint_to_uniform_float.apply(b, randint.apply(b, seed, offset, n_rounds))


@Primitive
def pair_uniform_to_normal(b: TileBuilder, u1: Any, u2: Any) -> tuple[Node, Node]:
    """The Box-Muller transform."""
    for uniform in (u1, u2):
        if not is_float(b.tile(uniform).dtype):
            raise KernelError(f"expected a float, got {describe(uniform)}")
    logarithm = b.compute("log", b.compute("fmax", u1, _SMALLEST_UNIFORM))
    radius = b.compute("sqrt", b.compute("multiply", logarithm, -2.0))
    angle = b.compute("multiply", u2, math.tau)
    cosine, sine = b.compute("cos", angle), b.compute("sin", angle)
    return b.compute("multiply", radius, cosine), b.compute("multiply", radius, sine)


@Primitive
def randn4x(b: TileBuilder, seed: Any, offset: Any, n_rounds: Any = _ROUNDS) -> tuple[Node, ...]:
    uniforms = rand4x.apply(b, seed, offset, n_rounds)
    first = pair_uniform_to_normal.apply(b, *uniforms[:2])
    second = pair_uniform_to_normal.apply(b, *uniforms[2:])
    return *first, *second


@Primitive
def randn(b: TileBuilder, seed: Any, offset: Any, n_rounds: Any = _ROUNDS) -> Any:
    return randn4x.apply(b, seed, offset, n_rounds)[0]
