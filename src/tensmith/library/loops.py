"""Loop nests over a tensor's axes: merged where strides allow, parallelised and vectorised."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensmith.core.shapes import Index, Shape, unflatten
from tensmith.core.symbolic import (
    Size,
    Symbol,
    ceil_divide,
    minimum,
    product,
    round_up,
    stride,
    typical,
)
from tensmith.kernel.builder import KernelBuilder, Span
from tensmith.kernel.ir import Register

# Element-instructions in a task: a few microseconds, against a fraction of one to hand it out.
_TASK_SIZE = 1 << 15


@dataclass(frozen=True)
class Run:
    """Neighbouring axes that one loop steps through."""

    axes: tuple[int, ...]
    shape: Shape

    @property
    def extent(self) -> Size:
        return product(self.shape)

    def place(self, index: Index, position: Size) -> Index:
        """`index` with this run's axes set from a position in the loop."""
        digits = dict(zip(self.axes, unflatten(position, self.shape), strict=True))
        return tuple(digits.get(axis, i) for axis, i in enumerate(index))


def merge_axes(
    shape: Shape, axes: Sequence[int], probe: Callable[[Index], list[Size]]
) -> list[Run]:
    """Groups `axes`, outermost first, so that no address that `probe` lists needs a division."""
    symbols = [Symbol("axis", 0, extent - 1) for extent in shape]
    offsets = probe(tuple(0 if n == 1 else s.expr for s, n in zip(symbols, shape, strict=True)))

    def continues(outer: int, inner: int) -> bool:
        steps = ((stride(x, symbols[outer]), stride(x, symbols[inner])) for x in offsets)
        return all(step is not None and leap == step * shape[inner] for leap, step in steps)

    groups: list[list[int]] = []
    for axis in axes:
        if shape[axis] != 1:
            if not (groups and continues(groups[-1][-1], axis)):
                groups.append([])
            groups[-1].append(axis)
    return [Run(tuple(group), tuple(shape[axis] for axis in group)) for group in groups]


def should_vectorise(k: KernelBuilder, runs: Sequence[Run]) -> bool:
    return bool(runs) and 2 * typical(runs[-1].extent) >= k.machine.lanes


def split_into_tasks(
    k: KernelBuilder, runs: Sequence[Run], cost: int, vector: bool, block: int = 1
) -> list[Span]:
    """Cuts the runs into the kernel's tasks, given the cost of an element. Returns one task.

    The innermost run is cut only between blocks of so many vectors or scalars.
    """
    if not runs:
        return []
    extents = [run.extent for run in runs]
    cut = len(runs) - 1
    while cut and cost * typical(extents[cut]) <= _TASK_SIZE:
        cost *= max(1, typical(extents[cut]))
        cut -= 1
    grain = block * (k.machine.lanes if vector else 1)
    size = round_up(max(1, _TASK_SIZE // cost), grain if cut == len(runs) - 1 else 1)
    assert isinstance(size, int)
    *outer, part = k.tasks(*extents[:cut], ceil_divide(extents[cut], size))
    return [
        *(Span.part(extent, 1, i) for extent, i in zip(extents, outer, strict=False)),
        Span.part(extents[cut], size, part),
        *map(Span.whole, extents[cut + 1 :]),
    ]


def sweep(
    k: KernelBuilder,
    runs: Sequence[Run],
    index: Index,
    vector: bool,
    spans: Sequence[Span] | None = None,
) -> Iterator[Index]:
    """Loops over the runs, or over `spans` of them. Other axes stay as they are in `index`."""
    if not runs:
        yield index
        return
    span, *inner = spans or [Span.whole(run.extent) for run in runs]
    for position in k.vectors(span) if vector and not inner else k.loop(span.start, span.stop):
        yield from sweep(k, runs[1:], runs[0].place(index, position), vector, inner)


def interleaved(
    k: KernelBuilder, parts: Sequence[Register], count: Size
) -> Iterator[tuple[Size, Size, Register]]:
    """The first `count` lanes of one vector or two, taking turns, as they are to be stored.

    With each vector, it gives the lane and the part that its lanes came from.
    """
    lanes, width = k.machine.lanes, len(parts)
    if width > 1 and lanes > 1:
        a, b = (x if x.vector else k.variable(x, vector=True) for x in parts)
        picks = [n // 2 + n % 2 * lanes for n in range(2 * lanes)]
        parts = k.shuffle(a, b, picks[:lanes]), k.shuffle(a, b, picks[lanes:])
    for number, value in enumerate(parts):
        for _ in k.when(left := width * count - number * lanes):
            place = number * lanes + k.lane(minimum(left, lanes))
            yield place // width, place % width, value
