"""Finds the sizes in a declared range that no trace serves yet.

A trace holds under guards, such as `length >= 5` after `x[:, :5]`. They are evaluated on a grid:
every small size, and those around each number that a guard mentions. What lies between is almost
never different, and a call there is refused, never answered by the wrong trace.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.core.dtypes import Array
from tensmith.core.shapes import Shape, sizes_for
from tensmith.core.symbolic import Condition, Dimension, Opaque, Size, Symbol, is_computed, terms

_POINTS = 1 << 16
_LARGEST = 1 << 20  # that is tried in a range with no bound
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "//": lambda left, right: left // np.where(right == 0, 1, right),
    "%": lambda left, right: left % np.where(right == 0, 1, right),
    "min": np.minimum,
    "max": np.maximum,
}


@dataclass(frozen=True)
class Domain:
    """The shapes of arguments that one trace serves."""

    shapes: Sequence[Shape]
    dimensions: Sequence[Dimension]
    conditions: Sequence[Condition]

    def sizes_for(self, shapes: Sequence[Sequence[int]]) -> dict[Symbol, int] | None:
        """The value of each dimension, if these are among the shapes."""
        return sizes_for(self.shapes, shapes, self.dimensions, self.conditions)


class Grid:
    """Points of the first trace's dimensions. Each starts out open, unless that trace serves it."""

    def __init__(self, first: Domain, declared: Sequence[Size]) -> None:
        self._first = first
        self._values = _points(first)
        self._extents = [[self._each(n, self._values) for n in shape] for shape in first.shapes]
        # Points that break the same conditions, or have the same axes empty, are of a kind.
        self._traits = [values == 0 for values in self._values.values()]
        self._is_open = np.logical_and.reduce(
            [np.ones(self._count, bool), *(self._each(x, self._values) >= 0 for x in declared)]
        )
        self._distance = sum(
            abs(np.log((values + 0.1) / (d.typical + 0.1)))
            for d, values in self._values.items()
            if isinstance(d, Dimension)
        )
        self.close(first)

    @property
    def _count(self) -> int:
        return len(next(iter(self._values.values())))

    def close(self, domain: Domain) -> None:
        pairs = [
            pair
            for both in zip(domain.shapes, self._extents, strict=False)
            for pair in zip(*both, strict=True)
        ]
        extents = dict(pairs)
        values: dict[Symbol, Array] = {d: extents[d.expr] for d in domain.dimensions}
        holds = [self._each(size, values) == extent for size, extent in pairs]
        holds += [(d.low <= x) & (x <= d.high) for d, x in values.items()]
        known = (x for x in domain.conditions if not is_computed(x.slack))
        guards = [self._each(x.slack, values) >= 0 for x in known]
        self._traits += guards if domain is self._first else ()
        self._is_open &= ~np.logical_and.reduce([*holds, *guards])

    def nearest(self) -> int | None:
        """The open point that is most like the example."""
        distances = np.where(self._is_open, self._distance, np.inf)
        return int(distances.argmin()) if self._is_open.any() else None

    def shapes_at(self, point: int) -> list[tuple[int, ...]]:
        return [tuple(int(n[point]) for n in shape) for shape in self._extents]

    def spelled(self, point: int) -> str:
        return ", ".join(f"{d.name} is {values[point]:.0f}" for d, values in self._values.items())

    def kind_of(self, point: int) -> bytes:
        return bytes(bool(trait[point]) for trait in self._traits)

    def give_up(self, point: int, whole_kind: bool) -> None:
        self._is_open[point] = False
        if whole_kind:
            self._is_open &= ~np.logical_and.reduce([x == x[point] for x in self._traits])

    def _each(self, size: Size, values: Mapping[Symbol, Array]) -> Array:
        """In floats, which cannot wrap around, and are exact at any size that fits in memory."""

        def of_atom(atom: Any) -> Any:
            if not isinstance(atom, Opaque):
                return values[atom]
            sides = (self._each(side, values) for side in (atom.left, atom.right))
            return _FUNCTIONS[atom.function](*sides)

        products = (
            functools.reduce(np.multiply, map(of_atom, monomial), float(coefficient))
            for monomial, coefficient in terms(size)
        )
        return np.broadcast_to(sum(products), self._count)


def _points(domain: Domain) -> dict[Symbol, Array]:
    slacks = [x.slack for x in domain.conditions if not is_computed(x.slack)]
    mentioned = {abs(n) for slack in slacks for n in _numbers_in(slack)}
    landmarks = sorted({n + step for n in mentioned for step in (-1, 0, 1)})
    guarded = [d for d in domain.dimensions if _mentions(slacks, d)]
    each = max(4, int(_POINTS ** (1 / max(1, len(guarded)))))

    def candidates(d: Dimension) -> Array:
        high = min(d.high, max(_LARGEST, d.typical))
        small = range(d.low, d.low + each // 2)
        spread = np.geomspace(max(d.low, 1), high, each // 8).astype(int).tolist()
        inside = [n for n in landmarks if n >= small.stop][: each // 2]
        chosen = (*small, *spread, *inside, high) if d in guarded else ()
        return np.array([n for n in {d.typical, *chosen} if d.low <= n <= high], float)

    axes = list(map(candidates, domain.dimensions))
    if np.prod([float(len(x)) for x in axes]) > 16 * _POINTS:  # for very many dimensions
        generator = np.random.default_rng(0)
        columns = [generator.choice(x, 16 * _POINTS) for x in axes]
    else:
        columns = [x.ravel() for x in np.meshgrid(*axes)]
    return dict(zip(domain.dimensions, columns, strict=True))


def _mentions(slacks: Iterable[Size], dimension: Dimension) -> bool:
    return any(not isinstance(x, int) and dimension in x.symbols for x in slacks)


def _numbers_in(size: Size) -> Iterator[int]:
    """Its constants, and each of those over a coefficient: where a linear guard changes sign."""
    constant = dict(terms(size)).get((), 0)
    for monomial, coefficient in terms(size):
        yield from (coefficient, constant // coefficient)
        for atom in (x for x in monomial if isinstance(x, Opaque)):
            yield from (*_numbers_in(atom.left), *_numbers_in(atom.right))
            if atom.function == "//" and isinstance(atom.right, int):
                yield from (constant * atom.right, (constant + 1) * atom.right)
