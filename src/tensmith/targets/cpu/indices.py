"""Index expressions and addresses in C.

Each division and each partial address gets a name, right where the last of its symbols is bound.
That keeps the source short, and leaves an inner loop nothing but constant displacements.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensmith.core.symbolic import Atom, Opaque, Size, Symbol, bounds, product, spell, terms, total
from tensmith.kernel import ir


@dataclass
class Binding:
    """A place in a function where symbols come into scope, and the definitions that follow it."""

    rank: int  # of two that are both in scope, the later has the higher
    lines: list[str] = field(default_factory=list)


class Indices:
    def __init__(self, names: Mapping[Symbol, str]) -> None:
        """`names` are the symbols that are in scope from the start."""
        self.start = Binding(0)
        self._names: dict[Atom, str] = dict(names.items())
        self._bindings = dict.fromkeys(names, self.start)
        self._pointers: dict[tuple[str, Size], str] = {}
        self._serials = itertools.count(1)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._serials)}"

    def bind(self, symbol: Symbol, name: str) -> Binding:
        self._names[symbol] = name
        binding = self._bindings[symbol] = Binding(len(self._bindings) + 1)
        return binding

    def spell(self, size: Size) -> str:
        """A size with a lane in it is spelled for one lane, whose number is in `lane`."""
        return spell(size, self._atom)

    def spell_value(self, size: Size) -> str:
        """Unlike an address, a number that the model computes with may be too large for `ix`."""

        def widened(atom: Atom) -> str:
            if not isinstance(atom, Opaque) or _fits_32_bits(atom.expr):
                return f"(i64){self._atom(atom)}"
            name = {"//": "quotient", "%": "remainder"}.get(atom.function, atom.function)
            return f"wide_{name}({self.spell_value(atom.left)}, {self.spell_value(atom.right)})"

        return self.spell(size) if _fits_32_bits(size) else spell(size, widened)

    def split(self, base: str, element: str, offset: Size) -> tuple[str, Size]:
        """A pointer into `base`, and the rest of the offset: a constant, and what the lanes add."""
        parts: dict[int, tuple[Binding, list[Size]]] = {}
        rest: Size = 0
        for monomial, coefficient in terms(offset):
            term = product(atom.expr for atom in monomial) * coefficient
            if isinstance(term, int) or ir.lane_of(term):
                rest = rest + term
            else:
                binding = self._last_binding(term.symbols)
                parts.setdefault(binding.rank, (binding, []))[1].append(term)
        for _, (binding, summands) in sorted(parts.items()):
            key = base, total(summands)
            if key not in self._pointers:
                step, self._pointers[key] = self.spell(key[1]), self.fresh("p")
                binding.lines.append(f"{element} *const {self._pointers[key]} = {base} + ({step});")
            base = self._pointers[key]
        return base, rest

    def _last_binding(self, symbols: frozenset[Symbol]) -> Binding:
        return max((self._bindings[symbol] for symbol in symbols), key=lambda place: place.rank)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, ir.Lane):
            return "lane"
        if atom not in self._names:
            assert isinstance(atom, Opaque)
            text = self._function(atom)
            if ir.lane_of(atom.expr):
                return text
            self._names[atom] = self.fresh("n")
            self._last_binding(atom.symbols).lines.append(f"const ix {self._names[atom]} = {text};")
        return self._names[atom]

    def _function(self, atom: Opaque) -> str:
        left, right = self.spell(atom.left), self.spell(atom.right)
        if atom.function in ("min", "max"):
            return f"{atom.function}({left}, {right})"
        if bounds(atom.right)[0] < 1:  # It may have moved out of a loop that then does not run.
            right = f"max({right}, 1)"
        low, high = bounds(atom.left)
        if low < 0:
            return f"floor_{'quotient' if atom.function == '//' else 'remainder'}({left}, {right})"
        width = "u32" if max(high, bounds(atom.right)[1]) < 2**32 else "u64"
        divisor = right if isinstance(atom.right, int) else f"({width})({right})"
        return f"(ix)(({width})({left}) {atom.function[0]} {divisor})"


def _fits_32_bits(size: Size) -> bool:
    """Whether every step on the way to its value does."""
    reach = 0
    for monomial, coefficient in terms(size):
        reach += abs(coefficient) * math.prod(max(1, *map(abs, bounds(x.expr))) for x in monomial)
        inner = (y for x in monomial if isinstance(x, Opaque) for y in (x.left, x.right))
        if not all(map(_fits_32_bits, inner)):
            return False
    return reach < 1 << 31
