"""The text of one Triton kernel as it grows: its lines, its parameters, and its indices.

An index is an expression in symbols, and a symbol has guards: masks that are true in the lanes
where it keeps to its bounds. An access under the guards of all its symbols is therefore safe, and
nothing else has to pass masks around.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from tensmith.core.origin import Origin
from tensmith.core.symbolic import (
    Atom,
    Dimension,
    Opaque,
    Size,
    Symbol,
    at_most,
    bounds,
    product,
    spell,
    symbols,
    terms,
)
from tensmith.graph.ir import Node


def reach_of(size: Size) -> int:
    """A bound on the magnitude of any partial sum of a size's terms."""
    parts = (product(atom.expr for atom in atoms) * c for atoms, c in terms(size))
    return sum(max(map(abs, bounds(part))) for part in parts)


class KernelText:
    def __init__(self, is_wide: bool) -> None:
        self.index_type = "tl.int64" if is_wide else "tl.int32"
        self.widening = ".to(tl.int64)" if is_wide else ""  # of an int32 that starts an index
        self.reach = 0  # the largest magnitude that an index may have
        self.lines: list[tuple[str, Origin | None]] = []  # with the origin of each access
        # The parameters, besides `out`.
        self.tensors: dict[Node, str] = {}
        self.flags: dict[str, str] = {}  # by the message of the failure
        self.dimensions: dict[Dimension, str] = {}
        self._names: dict[Symbol, str] = {}
        self._guards: dict[Symbol, tuple[str, ...]] = {}
        self._known: dict[Hashable, str] = {}
        self._counts = Counter[str]()
        self._depth = 1

    @property
    def parameters(self) -> list[str]:
        return [*self.tensors.values(), "out", *self.flags.values(), *self.dimensions.values()]

    def write(self, line: str, origin: Origin | None = None) -> None:
        self.lines.append(("    " * self._depth + line, origin))

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def let(self, text: str, stem: str = "v", origin: Origin | None = None) -> str:
        """A variable that has this value."""

        def assign() -> str:
            name = self.fresh(stem)
            self.write(f"{name} = {text}", origin)
            return name

        return text if text.isidentifier() else self.once(text, assign)

    def once(self, key: Hashable, make: Callable[[], str]) -> str:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    @contextmanager
    def loop(self, head: str) -> Iterator[None]:
        outside = dict(self._known)
        self.write(f"for {head}:")
        self._depth += 1
        yield
        self._known, self._depth = outside, self._depth - 1

    def symbol(self, name: str, extent: Size, *guards: str) -> Size:
        """The variable `name` as an index, which is below `extent` where the guards are true."""
        symbol = Symbol(name, 0, extent - 1)
        self._names[symbol], self._guards[symbol] = name, guards
        return symbol.expr

    def lanes(self, name: str, text: str, extent: Size) -> Size:
        """An index that has lanes past its extent."""
        limit = self.spell(extent)
        self.write(f"{name} = {text}")
        self.write(f"{name}_mask = {name} < {limit}")
        return self.symbol(name, extent, f"{name}_mask")

    def inside(self, i: Size, extent: Size) -> tuple[Size, list[str]] | None:
        """`i` where it is in range, and the masks that say where that is. None if it never is."""
        if extent == 0 or at_most(i, -1) or at_most(extent, i):
            return None
        if at_most(0, i) and at_most(i + 1, extent):
            return i, []
        name = self.let(self.spell(i), "i")
        tests = [f"{name} >= 0"] * (not at_most(0, i))
        tests += [f"{name} < {self.spell(extent)}"] * (not at_most(i + 1, extent))
        mask = self.let(f"({') & ('.join(tests)})" if tests[1:] else tests[0], "inside")
        return self.symbol(name, extent, *self.guards(i), mask), [mask]

    def guards(self, *index: Size) -> list[str]:
        used = sorted({symbol for i in index for symbol in symbols(i)})
        return list(dict.fromkeys(mask for symbol in used for mask in self._guards.get(symbol, ())))

    def spell(self, size: Size) -> str:
        self.reach = max(self.reach, reach_of(size))
        return spell(size, self._spell_atom)

    def _spell_atom(self, atom: Atom) -> str:
        if isinstance(atom, Dimension):
            return self.dimensions.setdefault(atom, f"size{len(self.dimensions)}")
        if isinstance(atom, Symbol):
            return self._names[atom]
        assert isinstance(atom, Opaque)
        left, right = self.spell(atom.left), self.spell(atom.right)
        if atom.function in ("min", "max"):
            return self.let(f"tl.{atom.function}imum({left}, {right})", "i")
        left, right = (text if text.isalnum() else f"({text})" for text in (left, right))
        if at_most(0, atom.left):
            return self.let(f"{left} {atom.function} {right}", "i")
        # Triton's division rounds towards zero, and ours down.
        rest = self.let(f"({left} % {right} + {right}) % {right}", "i")
        return rest if atom.function == "%" else self.let(f"({left} - {rest}) // {right}", "i")
