"""Constant data, kept as a formula of the model's named weights until it is packed.

    conv.weight * bn.weight / sqrt(bn.running_var + eps), in panels

So a build holds no copy of the weights, and new values need only the formulas evaluated again.
That is sound while the code depends on no value. A pass that looks at one has two ways to say so:
`holds` leaves a guard that new values must pass, and `read` pins the weights behind it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensmith.core.dtypes import Array, DType


@dataclass(eq=False)
class Weight:
    """A named tensor of the model, and what compiled code has assumed of its values."""

    name: str
    is_pinned: bool = False
    guards: list[Callable[[], bool]] = field(default_factory=list)

    def keeps_code(self) -> bool:
        """Whether the code is right for the values that it has now."""
        return not self.is_pinned and all(guard() for guard in self.guards)


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    dtype: DType
    shape: tuple[int, ...]
    function: Callable[..., Array]  # of the values of the operands
    operands: tuple["Data", ...] = ()
    weights: frozenset[Weight] = frozenset()  # that it comes from

    @staticmethod
    def of(array: Array) -> "Data":
        return Data(array.dtype, array.shape, lambda: array)

    @staticmethod
    def of_weight(
        weight: Weight, dtype: DType, shape: Sequence[int], load: Callable[[], Array]
    ) -> "Data":
        """`load` gives the values of now."""
        return Data(dtype, tuple(shape), load, (), frozenset([weight]))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted(weight.name for weight in self.weights))

    def read(self) -> Array:
        """The values, for a pass that builds on them. New ones then need a new build."""
        for weight in self.weights:
            weight.is_pinned = True
        return next(evaluate([self]))


def derive(
    function: Callable[..., Array], dtype: DType, shape: Sequence[int], *operands: Data
) -> Data:
    """What comes from no weight is computed at once."""
    weights = frozenset[Weight]().union(*(x.weights for x in operands))
    data = Data(dtype, tuple(shape), function, operands, weights)
    return data if weights else Data.of(data.read())


def holds(test: Callable[..., object], *operands: Data) -> bool:
    """Tests some values. The code serves new ones for which the answer is the same."""

    def answer() -> bool:
        with np.errstate(all="ignore"):
            return bool(test(*evaluate(operands)))

    first = answer()
    for weight in {weight for x in operands for weight in x.weights if not weight.is_pinned}:
        weight.guards.append(lambda: answer() == first)
    return first


def is_finite(data: Data) -> bool:
    """By its extremes, which unlike `np.isfinite` take no memory."""
    return holds(lambda x: not x.size or np.isfinite([float(x.min()), float(x.max())]).all(), data)


def evaluate(results: Sequence[Data]) -> Iterator[Array]:
    """One at a time. Each formula is computed once, and dropped after its last use."""
    order = list(_operands_first(results))
    uses = Counter([*results, *(x for data in order for x in data.operands)])
    values: dict[Data, Array] = {}

    def take(data: Data) -> Array:
        uses[data] -= 1
        return values[data] if uses[data] else values.pop(data)

    steps = iter(order)
    for result in results:
        while result not in values:
            data = next(steps)
            with np.errstate(all="ignore"):
                values[data] = np.asarray(data.function(*map(take, data.operands)))
        yield take(result)


def _operands_first(results: Iterable[Data]) -> Iterator[Data]:
    """With no recursion, for an unrolled loop makes a long chain."""
    seen: set[Data] = set()
    for result in results:
        stack = [(result, False)]
        while stack:
            data, is_ready = stack.pop()
            if is_ready:
                yield data
            elif data not in seen:
                seen.add(data)
                stack += [(data, True), *((x, False) for x in data.operands)]
