"""Shapes, and the indices that address their elements."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tensmith.core.symbolic import (
    Condition,
    Dimension,
    Size,
    Symbol,
    evaluate,
    is_computed,
    product,
    recombine,
    weighted_total,
)

Shape: TypeAlias = tuple[Size, ...]
Index: TypeAlias = tuple[Size, ...]

LARGEST_EXTENT = 2**31 - 1  # of an axis that is given no upper bound


def dense_strides(shape: Sequence[Size], order: Sequence[int]) -> tuple[Size, ...]:
    """Strides in elements, with the axes nested as `order` lists them, outermost first."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def dot(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    return recombine(weighted_total(index, strides))


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The position of `index` in row-major order."""
    return dot(index, dense_strides(shape, range(len(shape))))


def unflatten(position: Size, shape: Sequence[Size]) -> Index:
    """The inverse of `flatten`, for a position inside the shape."""
    index: list[Size] = []
    outermost = True
    for axis, extent in enumerate(shape):
        if extent == 1:
            index.append(0)
            continue
        digit = position // product(shape[axis + 1 :])
        index.append(digit if outermost else digit % extent)
        outermost = False
    return tuple(index)


def reindex(index: Index, shape: Shape, new_shape: Shape) -> Index:
    """Where the element at `index` lands when `shape` is reshaped to `new_shape`."""
    if shape == new_shape:
        return index
    old = [axis for axis, extent in enumerate(shape) if extent != 1]
    new = [axis for axis, extent in enumerate(new_shape) if extent != 1]
    result: list[Size] = [0] * len(new_shape)
    # Axes that survive whole at either end keep their index, and need no division.
    for end in (0, -1):
        while old and new and shape[old[end]] == new_shape[new[end]]:
            result[new.pop(end)] = index[old.pop(end)]
    position = flatten([index[axis] for axis in old], [shape[axis] for axis in old])
    for axis, digit in zip(new, unflatten(position, [new_shape[a] for a in new]), strict=True):
        result[axis] = digit
    return tuple(result)


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The element of an operand of this shape that broadcasting puts at `index`."""
    tail = index[len(index) - len(shape) :]
    return tuple(0 if extent == 1 else i for i, extent in zip(tail, shape, strict=True))


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """The shape that all of these broadcast to by NumPy's rule, if there is one."""
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                return None
    return tuple(result)


def replaced(values: Sequence[Size], axis: int, value: Size) -> tuple[Size, ...]:
    """A shape or index with one entry changed."""
    changed = list(values)
    changed[axis] = value
    return tuple(changed)


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation of axes that undoes this one."""
    return sorted(range(len(order)), key=order.__getitem__)


def sizes_for(
    expected: Iterable[Shape],
    shapes: Iterable[Sequence[int]],
    dimensions: Iterable[Dimension],
    conditions: Iterable[Condition],
) -> dict[Symbol, int] | None:
    """The value of each dimension with which `expected` becomes `shapes`, if all are allowed."""
    pairs = [
        pair for both in zip(expected, shapes, strict=False) for pair in zip(*both, strict=False)
    ]
    extents = dict(pairs)
    values = {d: extents.get(d.expr, -1) for d in dimensions}
    known = dict[Symbol, int](values.items())
    fits = (
        all(d.low <= value <= d.high for d, value in values.items())
        and all(evaluate(size, known) == extent for size, extent in pairs)
        and all(is_computed(x.slack) or evaluate(x.slack, known) >= 0 for x in conditions)
    )
    return known if fits else None
