"""Operations that move elements, of any type, bit for bit."""

import builtins
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensmith.builder.checks import axes_of, axis_of, expect, integer, integers, shape_of
from tensmith.builder.graphs import Tensor, View, alias, read, recorder, write
from tensmith.builder.operation import operation
from tensmith.builder.ops.operands import alike, in_place, positions
from tensmith.builder.records import TensorSpec
from tensmith.core.shapes import inverse
from tensmith.graph import ops
from tensmith.graph.ir import IllTyped, Node, require

__all__ = [
    "concat", "concat_", "dynamic_slice", "dynamic_update", "dynamic_update_", "flatten",
    "flatten_", "gather", "init", "reshape", "reshape_", "slice", "slice_", "split", "squeeze",
    "transpose", "transpose_",
]  # fmt: skip


def _copy_and_alias(name: str, view_of: Callable[..., View]) -> tuple[Callable[..., Tensor], ...]:
    """Two operations with the arguments of `view_of`: one copies, and the other aliases."""
    view_of.__qualname__ = name  # for Python's error about a wrong argument

    @functools.wraps(view_of)
    def copying(t: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return Tensor(view_of(t, *args, **kwargs)(read(t)))

    @functools.wraps(view_of)
    def aliasing(t: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return alias(t, view_of(t, *args, **kwargs))

    return operation(copying, name), operation(aliasing, f"{name}_")


def _reshaping(t: Tensor, shape: Any) -> View:
    read(t)
    extents = integers(shape, "an extent", -1)
    known = math.prod(n for n in extents if n != -1)
    require(extents.count(-1) <= 1, "only one extent may be -1")
    new = shape_of(t.nelms // (known or 1) if n == -1 else n for n in extents)
    require(math.prod(new) == t.nelms, f"{t.nelms} elements do not fill the shape {extents}")
    return lambda x: recorder().reshape(x, new)


def _transposing(t: Tensor, permutation: Any = None) -> View:
    """Without a permutation, the axes are reversed."""
    rank = read(t).rank
    axes = axes_of(reversed(range(rank)) if permutation is None else permutation, rank)
    require(len(axes) == rank, "the permutation must have every axis")
    return lambda x: recorder().permute(x, axes)


def _cut(x: Node, axis: int, key: builtins.slice) -> Node:
    start, stop, step = (
        None if n is None else integer(n, "a bound") for n in (key.start, key.stop, key.step)
    )
    require(step != 0, "the step must not be zero")
    kept = range(shape_of(x.shape)[axis])[start:stop:step]
    return recorder().slice(
        x, axis, kept.start if kept else 0, len(kept), kept.step if len(kept) > 1 else 1
    )


def _slicing(
    t: Tensor, start: Any = None, stop: Any = None, step: Any = None, axis: Any = None
) -> View:
    """Each argument is one number, or a list with an entry for each axis that is cut."""
    rank = read(t).rank
    lists = [
        None if x is None else list(x) if isinstance(x, Iterable) else [x]
        for x in (start, stop, step, axis)
    ]
    counts = {len(x) for x in lists if x is not None}
    require(len(counts) <= 1, "start, stop, step and axis must be equally long")
    count = max(counts, default=0)
    keys = map(builtins.slice, *(x or [None] * count for x in lists[:3]))
    cuts = list(zip(axes_of(lists[3] or range(count), rank), keys, strict=True))

    def view(x: Node) -> Node:
        for cut in cuts:
            x = _cut(x, *cut)
        return x

    return view


reshape, reshape_ = _copy_and_alias("reshape", _reshaping)
transpose, transpose_ = _copy_and_alias("transpose", _transposing)
slice, slice_ = _copy_and_alias("slice", _slicing)


@operation
def flatten(t: Tensor) -> Tensor:
    return reshape(t, -1)


@operation
def flatten_(t: Tensor) -> Tensor:
    return reshape_(t, -1)


@operation
def squeeze(t: Tensor, axes: Any = None) -> Tensor:
    x = read(t)
    ones = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    dropped = ones if axes is None else axes_of(axes, x.rank)
    require(set(dropped) <= set(ones), "only an axis of extent 1 can be dropped")
    return reshape(t, [n for axis, n in enumerate(x.shape) if axis not in dropped])


@operation
def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    require(isinstance(ts, Iterable) and not isinstance(ts, Tensor), "it takes a list of tensors")
    parts = alike(*ts)
    require(len({x.rank for x in parts}) == 1, "the parts must have one rank")
    return Tensor(recorder().concat(parts, axis_of(axis, parts[0].rank)))


class _Joined(Tensor):
    """It has no value of its own, but shows its parts."""

    def __init__(self, parts: list[Tensor], axis: int) -> None:
        self._parts, self._axis = list[Tensor](), axis  # so that nothing is written back
        super().__init__(read(concat(parts, axis)))
        self._parts = parts

    @property
    def _node(self) -> Node:
        return read(concat(self._parts, self._axis))

    @_node.setter
    def _node(self, value: Node) -> None:
        start = 0
        for part in self._parts:
            write(part, recorder().slice(value, self._axis, start, part.shape[self._axis]))
            start += part.shape[self._axis]


@operation
def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    require(isinstance(ts, Iterable) and not isinstance(ts, Tensor), "it takes a list of tensors")
    parts = [expect(x, Tensor, "a part") for x in ts]
    return _Joined(parts, axis_of(axis, concat(parts, axis).rank))


@operation
def split(t: Tensor, splits: Any, axis: int = 0) -> list[Tensor]:
    """Into a number of equal parts, or into parts of the listed extents."""
    x = read(t)
    axis = axis_of(axis, x.rank)
    if not isinstance(splits, Iterable):
        count = integer(splits, "the number of parts", 1, max(1, t.shape[axis]))
        splits = [t.shape[axis] // count] * count
    extents = integers(splits, "an extent", 0)
    require(sum(extents) == t.shape[axis], f"the parts must add up to {t.shape[axis]}")
    bounds = itertools.pairwise([0, *itertools.accumulate(extents)])
    return [Tensor(_cut(x, axis, builtins.slice(*pair))) for pair in bounds]


@operation
def init(shape: Any, dtype: Any, name: str | None = None, init_type: str = "zero") -> Tensor:
    """Zeros, in a tensor that may be changed in place."""
    require(init_type in ("zero", "undef"), f"there is no init_type {init_type!r}")
    g, spec = recorder(), TensorSpec(shape, dtype)
    return Tensor(g.broadcast(g.constant(np.zeros((), spec.dtype.dtype)), spec.shape), name)


def within(index: Node, low: int, high: int) -> Node:
    g = recorder()
    require(low <= high, "an empty axis has no elements to pick")
    holds = (g.term(index) >= low) & (g.term(index) <= high)
    checked = g.checked(index, holds.value, f"an index is outside the range from {low} to {high}")
    # Only the check above may fail, for it has the better message.
    return g.apply("select", holds.value, checked, 0)


@operation
def gather(
    t: Tensor,
    indices: Any,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """NumPy's `take`. An index out of range fails the run or, with `zero_OOR`, gives zeros."""
    g, x, index = recorder(), read(t), positions(indices)
    axis = axis_of(axis, x.rank)
    extent = t.shape[axis]
    if not zero_OOR:
        return Tensor(g.take_along(x, axis, within(index, -extent, extent - 1), wraps=True))
    holds = ((g.term(index) >= 0) & (g.term(index) < extent)).value
    taken = g.take_along(x, axis, within(g.apply("select", holds, index, 0), 0, extent - 1))
    holds = g.reshape(holds, (*holds.shape, *(1,) * (x.rank - 1 - axis)))
    return Tensor(g.apply("select", holds, taken, alike(t, 0)[1]))


def _box(t: Tensor, index: Any, axes: Any, sizes: Any) -> tuple[Node, list[Node], list[int]]:
    """`t` with the axes first, the indices of the box along them, and that order of all axes."""
    g, x, starts = recorder(), read(t), positions(index)
    chosen, extents = axes_of(axes, x.rank), integers(sizes, "a size", 1)
    require(
        0 < len(chosen) == len(extents) == starts.type.size, "each axis needs an index and a size"
    )
    indices = []
    for number, (axis, size) in enumerate(zip(chosen, extents, strict=True)):
        require(size <= t.shape[axis], f"a size of {size} does not fit in axis {axis}")
        start = g.reshape(g.slice(g.reshape(starts, [len(chosen)]), 0, number, 1), ())
        offsets = g.iota(size, len(chosen) - 1 - number)
        indices.append(g.apply("add", within(start, 0, t.shape[axis] - size), offsets))
    order = [*chosen, *(axis for axis in range(x.rank) if axis not in chosen)]
    return g.permute(x, order), indices, order


@operation
def dynamic_slice(t: Tensor, index: Any, axes: Any, sizes: Any, no_overlap: bool = False) -> Tensor:
    """A box that starts where `index` says, with one entry for each of `axes`."""
    g, (x, indices, order) = recorder(), _box(t, index, axes, sizes)
    return Tensor(g.permute(g.take(x, indices), inverse(order)))


@operation
def dynamic_update(
    t: Tensor, index: Any, t_update: Tensor, axes: Any, sizes: Any, no_overlap: bool = False
) -> Tensor:
    """`t` with such a box replaced."""
    g, (x, indices, order), update = recorder(), _box(t, index, axes, sizes), alike(t, t_update)[1]
    require(update.rank == x.rank, "the update must have the shape of the box")
    updated = g.add(ops.Scatter(None, False), x, g.permute(update, order), *indices)
    return Tensor(g.permute(updated, inverse(order)))


dynamic_update_ = in_place(dynamic_update)


@operation
def index(t: Tensor, key: Any) -> Tensor:
    """`t[key]`, for integers, slices, `None` and `...`, or for one tensor or list of indices."""
    if isinstance(key, Tensor | list | np.ndarray):
        return gather(t, key)
    g, x, keys = recorder(), read(t), list(key) if isinstance(key, tuple) else [key]
    dots = [number for number, item in enumerate(keys) if item is Ellipsis]
    spare = x.rank - sum(item is not None and item is not Ellipsis for item in keys)
    require(spare >= 0 and len(dots) <= 1, "there are too many indices")
    place = dots[0] if dots else len(keys)
    keys[place : place + 1] = [builtins.slice(None)] * spare
    axis, shape = 0, []
    for item in keys:
        if isinstance(item, builtins.slice):
            x = _cut(x, axis, item)
            shape.append(x.shape[axis])
        elif item is None:
            shape.append(1)
        elif isinstance(item, Tensor):
            raise IllTyped("a tensor must be the only index: use ops.gather")
        else:
            extent = t.shape[axis]
            x = g.slice(x, axis, integer(item, "an index", -extent, extent - 1) % extent, 1)
        axis += item is not None
    return Tensor(g.reshape(x, shape))
