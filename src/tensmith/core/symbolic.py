"""Integer arithmetic on bounded symbols: dimensions, loop indices and addresses.

A `Size` is a Python int or a polynomial in atoms. An atom is a symbol, or a division, remainder,
minimum or maximum that the bounds could not remove. Every operation returns a normal form, so
equal expressions usually compare equal, and an address that is affine looks affine:

    (8*i + lane) // 64   ->   i // 8          given 0 <= lane < 8
    (b*L + t) % L        ->   t               given 0 <= t < L

Division rounds down, and a divisor must be positive.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias

Monomial: TypeAlias = "tuple[Atom, ...]"

# Only the order of two serial numbers matters, so sharing the counter changes no result.
_serials = itertools.count()
_REMEMBERED = 1024  # divisions: an unrolled tile makes the same few over and over


class NotStatic(TypeError):
    """Python needs the value of a size that is not known before run time."""


class Atom:
    """A factor that polynomial arithmetic does not look into."""

    key: tuple[Any, ...]  # identifies and orders atoms
    low: int
    high: int
    ceiling: Size  # an upper bound that mentions no index, only dimensions
    symbols: frozenset[Symbol]

    @property
    def expr(self) -> Expr:
        return Expr((((self,), 1),))

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key


class Symbol(Atom):
    """An integer between inclusive bounds. Two symbols are the same only if they are one object."""

    def __init__(self, name: str, low: int, high: Size) -> None:
        self.name = name
        self.key = ("", next(_serials))
        self.low, self.high = low, max(low, bounds(high)[1])
        self.symbols = frozenset((self,))
        self.ceiling = ceiling(high)

    def __repr__(self) -> str:
        return self.name


class Dimension(Symbol):
    """An extent that is fixed during a call, but may differ between calls."""

    def __init__(self, name: str, low: int, high: int, typical: int) -> None:
        super().__init__(name, low, high)
        self.typical = typical  # steers the choice of tiles; no result depends on it
        self.ceiling = self.expr


class ComputedSize(Dimension):
    """An extent that a call computes from its data, from 0 to a `limit` in other dimensions."""

    def __init__(self, name: str, limit: Size) -> None:
        super().__init__(name, 0, bounds(limit)[1], (typical(limit) + 1) // 2)
        self.limit = limit


class Room(Dimension):
    """The limit of a computed size that has no other. A caller raises it until a call fits."""

    FIRST, LARGEST = 256, 1 << 27

    def __init__(self, name: str) -> None:
        super().__init__(name, 0, self.LARGEST, self.FIRST)


class Opaque(Atom):
    """A non-polynomial function of two sizes."""

    def __init__(self, function: Literal["//", "%", "min", "max"], left: Size, right: Size) -> None:
        self.function, self.left, self.right = function, left, right
        self.key = (function, _key(left), _key(right))
        self._hash = hash((function, left, right))
        self.symbols = symbols(left) | symbols(right)
        (a, b), (c, d) = bounds(left), bounds(right)
        if function == "//":
            c, d = max(c, 1), max(d, 1)
            self.low, self.high = min(a // c, a // d), max(b // c, b // d)
        elif function == "%":
            self.low, self.high = 0, max(d - 1, 0)
        else:
            pick = min if function == "min" else max
            self.low, self.high = pick(a, c), pick(b, d)
        self.ceiling = self._find_ceiling()

    def _find_ceiling(self) -> Size:
        if is_fixed(self.expr):
            return self.expr
        left, right = ceiling(self.left), ceiling(self.right)
        if self.function == "%":
            return right - 1
        if self.function == "//":
            return left // self.right if is_fixed(self.right) else self.high
        return FUNCTIONS[self.function](left, right)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self.key == other.key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        if self.function in ("min", "max"):
            return f"{self.function}({self.left}, {self.right})"
        left, right = (
            text if text.isalnum() else f"({text})" for text in map(str, (self.left, self.right))
        )
        return f"({left}{self.function}{right})"


class Expr:
    """A sum of products of atoms, with integer coefficients. Never just a constant."""

    __slots__ = ("_bounds", "_hash", "symbols", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.symbols: frozenset[Symbol] = frozenset().union(
            *[atom.symbols for monomial, _ in terms for atom in monomial]
        )
        self._hash = hash(terms)
        self._bounds: tuple[int, int] | None = None

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return self if other == 0 else _collect(self.terms + terms(other))

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else _collect((m, c * other) for m, c in self.terms)
        if not isinstance(other, Expr):
            return NotImplemented
        return weighted_total([self], [other])

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return self if other == 0 else weighted_total([self, other], [1, -1])

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return _remainder(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _remainder(other, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        raise NotStatic(self)

    def __index__(self) -> int:
        raise NotStatic(self)

    def _compare(self, other: Size) -> bool:
        if not isinstance(other, int | Expr):
            return NotImplemented
        raise NotStatic(self)

    __lt__ = __le__ = __gt__ = __ge__ = _compare

    def __repr__(self) -> str:
        return spell(self, repr)


Size: TypeAlias = int | Expr


@dataclass(frozen=True)
class Condition:
    """It holds if `slack` is not negative."""

    slack: Size
    message: str


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def symbols(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Expr) else frozenset()


def is_fixed(size: Size) -> bool:
    """Whether `size` keeps one value throughout a call."""
    return all(isinstance(symbol, Dimension) for symbol in symbols(size))


def is_computed(size: Size) -> bool:
    return any(isinstance(symbol, ComputedSize) for symbol in symbols(size))


def capacity(size: Size) -> Size:
    """An upper bound of `size` that is known when a call starts. Memory is planned for it."""

    def unknown(symbol: Symbol) -> Size:
        if isinstance(symbol, ComputedSize):
            symbol = Symbol(symbol.name, 0, capacity(symbol.limit))
        return symbol.expr

    return ceiling(substitute(size, unknown)) if is_computed(size) else size


def spell(size: Size, spell_atom: Callable[[Atom], str]) -> str:
    """Infix text for `size`, valid in Python and in C if the atoms' text is."""
    text = ""
    for monomial, coefficient in sorted(terms(size), key=lambda term: not term[0]):
        factors = [spell_atom(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)
        text += sign + "*".join(factors)
    return text or "0"


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms(size))


def weighted_total(sizes: Iterable[Size], weights: Iterable[Size]) -> Size:
    """The sum of the products, without a normal form for each on the way."""
    return _collect(
        (tuple(sorted(m + n)) if m and n else m + n, c * d)
        for size, weight in zip(sizes, weights, strict=True)
        for m, c in terms(size)
        for n, d in terms(weight)
    )


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def round_up(size: Size, multiple: int) -> Size:
    return ceil_divide(size, multiple) * multiple


def minimum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else Opaque("min", *sorted((left, right), key=_key)).expr


def maximum(left: Size, right: Size) -> Size:
    if at_most(right, left):
        return left
    return right if at_most(left, right) else Opaque("max", *sorted((left, right), key=_key)).expr


FUNCTIONS: Mapping[str, Callable[[Size, Size], Size]] = {
    # At sizes that a model does not serve, a divisor may be 0. Generated code takes 1 for it too.
    "//": lambda left, right: left // (1 if right == 0 else right),
    "%": lambda left, right: left % (1 if right == 0 else right),
    "min": minimum,
    "max": maximum,
}


def bounds(size: Size) -> tuple[int, int]:
    """Numbers that `size` never goes below and never goes above."""
    if isinstance(size, int):
        return size, size
    if size._bounds is None:
        ranges = [_term_bounds(*term) for term in size.terms]
        size._bounds = sum(low for low, _ in ranges), sum(high for _, high in ranges)
    return size._bounds


def ceiling(size: Size) -> Size:
    """An upper bound of `size` that holds for every value of the indices in it."""
    if is_fixed(size):
        return size
    parts: list[Size] = []
    for monomial, coefficient in terms(size):
        if any(atom.low < 0 for atom in monomial):
            parts.append(_term_bounds(monomial, coefficient)[1])
        else:
            factors = [
                atom.ceiling if coefficient > 0 or is_fixed(atom.expr) else atom.low
                for atom in monomial
            ]
            parts.append(product(factors) * coefficient)
    return total(parts)


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` can be proved. False does not prove the opposite."""
    excess = left - right
    if bounds(excess)[1] <= 0:
        return True
    if not any(isinstance(symbol.ceiling, Expr) for symbol in symbols(excess)):
        return False
    return bounds(ceiling(excess))[1] <= 0


def substitute(size: Size, replace: Callable[[Symbol], Size]) -> Size:
    """`size` with each symbol replaced, and simplified again."""

    def atom_value(atom: Atom) -> Size:
        if isinstance(atom, Opaque):
            left, right = substitute(atom.left, replace), substitute(atom.right, replace)
            return FUNCTIONS[atom.function](left, right)
        assert isinstance(atom, Symbol)
        return replace(atom)

    if isinstance(size, int):
        return size
    return total(product(map(atom_value, monomial)) * c for monomial, c in size.terms)


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    result = substitute(size, values.__getitem__)
    assert isinstance(result, int)
    return result


def typical(size: Size) -> int:
    """The value to tune for: dimensions as in the example inputs, indices at their largest."""
    fixed = ceiling(size)
    return evaluate(fixed, {s: s.typical for s in symbols(fixed) if isinstance(s, Dimension)})


def stride(size: Size, symbol: Symbol) -> Size | None:
    """What `size` gains when `symbol` gains one, or None if it is not linear in `symbol`."""
    parts = []
    for monomial, coefficient in terms(size):
        others = tuple(atom for atom in monomial if symbol not in atom.symbols)
        if len(others) < len(monomial):
            if len(others) + 1 < len(monomial) or symbol not in monomial:
                return None
            parts.append((others, coefficient))
    return _collect(parts)


def recombine(size: Size) -> Size:
    """Joins the digits of a split index again: `c*(x//c) + x%c` becomes `x`."""
    count = _count_opaque(size)
    for monomial, coefficient in terms(size) if count > 1 else ():
        for position, atom in enumerate(monomial):
            if isinstance(atom, Opaque) and atom.function == "%":
                scale = _collect([(monomial[:position] + monomial[position + 1 :], coefficient)])
                expanded = atom.left - atom.left // atom.right * atom.right
                joined = size + scale * (expanded - atom.expr)
                if _count_opaque(joined) < count:
                    return recombine(joined)
    return size


def _count_opaque(size: Size) -> int:
    return sum(
        1 + _count_opaque(atom.left)
        for atom in {atom for monomial, _ in terms(size) for atom in monomial}
        if isinstance(atom, Opaque) and not is_fixed(atom.expr)
    )


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = sorted(term for term in sums.items() if term[1])
    if kept and kept[-1][0]:
        return Expr(tuple(kept))
    return kept[0][1] if kept else 0


def _key(size: Size) -> tuple[Any, ...]:
    return tuple((tuple(atom.key for atom in monomial), c) for monomial, c in terms(size))


def _term_bounds(monomial: Monomial, coefficient: int) -> tuple[int, int]:
    low = high = coefficient
    for atom in monomial:
        corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
        low, high = min(corners), max(corners)
    return low, high


def _split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`whole` and `rest` with `size == whole*divisor + rest`, moving what it can into `whole`."""
    lead, lead_coefficient = max(terms(divisor), key=lambda term: len(term[0]))
    parts = []
    for monomial, coefficient in terms(size):
        others = list(monomial)
        for atom in lead:
            if atom not in others:
                break
            others.remove(atom)
        else:
            if coefficient % lead_coefficient == 0 or not monomial:
                parts.append((tuple(others), coefficient // lead_coefficient))
    whole = _collect(parts)
    return whole, size - whole * divisor


def _is_below(size: Size, limit: Size) -> bool:
    return at_most(0, size) and at_most(size, limit - 1)


def _split_low_digit(size: Size, divisor: Size) -> tuple[int, Size, Size] | None:
    """A factor `base` of the divisor, with `size == base*high + low` and `0 <= low < base`."""
    common = math.gcd(*(coefficient for _, coefficient in terms(divisor)))
    bases = {math.gcd(common, coefficient) for monomial, coefficient in terms(size) if monomial}
    for base in sorted(bases - {1}, reverse=True):
        high, low = _split(size, base)
        if _is_below(low, base):
            return base, high, low
    return None


def _lone_atom(size: Size, function: str) -> Opaque | None:
    match terms(size):
        case (((Opaque() as atom,), 1),) if atom.function == function:
            return atom
    return None


@lru_cache(_REMEMBERED)
def _divide(size: Size, divisor: Size) -> Size:
    whole, rest = _split(size, divisor)
    if _is_below(rest, divisor):
        return whole
    if isinstance(divisor, int):
        low, high = bounds(rest)
        if low // divisor == high // divisor:
            return whole + low // divisor
    elif not at_most(0, rest):
        whole, rest = 0, size
    if digits := _split_low_digit(rest, divisor):
        base, high_digit, _ = digits
        return whole + high_digit // (divisor // base)
    constant = dict(terms(rest)).get((), 0)
    if inner := _lone_atom(rest - constant, "//"):
        return whole + (inner.left + constant * inner.right) // (inner.right * divisor)
    return whole + Opaque("//", rest, divisor).expr


@lru_cache(_REMEMBERED)
def _remainder(size: Size, divisor: Size) -> Size:
    _, rest = _split(size, divisor)
    if _is_below(rest, divisor):
        return rest
    if isinstance(divisor, int):
        low, high = bounds(rest)
        if low // divisor == high // divisor:
            return rest - low // divisor * divisor
    elif not at_most(0, rest):
        rest = size
    if digits := _split_low_digit(rest, divisor):
        base, high_digit, low_digit = digits
        return high_digit % (divisor // base) * base + low_digit
    if (inner := _lone_atom(rest, "%")) and inner.right % divisor == 0:
        return inner.left % divisor
    return Opaque("%", rest, divisor).expr
