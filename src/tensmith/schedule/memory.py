"""Places intermediate buffers in one arena, sharing space between those never live together.

The packing is found for typical sizes. What is kept of it is which buffer lies above which, so
with dynamic sizes the offsets are computed for each call, and memory follows the size in use.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tensmith.core.symbolic import Size, Symbol, bounds, round_up, typical
from tensmith.runtime.memory import ALIGNMENT

Key = TypeVar("Key")


@dataclass(frozen=True)
class Lifetime:
    bytes: Size
    first: int  # the first and the last launch that touch the buffer
    last: int


@dataclass(frozen=True)
class Arena(Generic[Key]):
    offsets: Mapping[Key, Size]
    bytes: Size
    # The symbols in the above, in order, each the largest of some sizes.
    maxima: Mapping[Symbol, Sequence[Size]]
    live_bytes: int  # the most that is live at once, at the largest sizes


def plan_arena(lifetimes: Mapping[Key, Lifetime], start: Size = 0) -> Arena[Key]:
    """The bytes below `start` are the caller's."""
    keys, spans = list(lifetimes), list(lifetimes.values())
    sizes = [round_up(span.bytes, ALIGNMENT) for span in spans]
    live: defaultdict[int, list[int]] = defaultdict(list)
    for number, span in enumerate(spans):
        for launch in range(span.first, span.last + 1):
            live[launch].append(number)
    rivals = [
        {other for launch in range(span.first, span.last + 1) for other in live[launch]}
        for span in spans
    ]
    trial = _pack([max(1, typical(size)) for size in sizes], spans, rivals)

    maxima: dict[Symbol, Sequence[Size]] = {}

    def largest(candidates: Iterable[Size]) -> Size:
        distinct = list(dict.fromkeys(candidates))
        if len(distinct) < 2 or all(isinstance(size, int) for size in distinct):
            return max(distinct, key=bounds, default=start)
        symbol = Symbol("offset", 0, max(bounds(size)[1] for size in distinct))
        maxima[symbol] = distinct
        return symbol.expr

    offsets: dict[int, Size] = {}
    under: dict[int, set[int]] = {}

    def top_of(numbers: set[int]) -> Size:
        """Those that lie under another cannot matter, and would make the code quadratic."""
        uppermost = numbers.difference(*(under[n] for n in numbers))
        return largest(offsets[n] + sizes[n] for n in sorted(uppermost))

    for number in sorted(range(len(spans)), key=trial.__getitem__):
        under[number] = rivals[number] & offsets.keys()
        offsets[number] = top_of(under[number])
    return Arena(
        {keys[number]: offset for number, offset in offsets.items()},
        top_of(set(offsets)),
        maxima,
        max((sum(bounds(sizes[n])[1] for n in numbers) for numbers in live.values()), default=0),
    )


def fullest(lifetimes: Mapping[Key, Lifetime]) -> list[Key]:
    """The buffers that are live when the most bytes are, at the largest sizes."""
    loads = Counter[int]()
    for span in lifetimes.values():
        loads.update(dict.fromkeys(range(span.first, span.last + 1), bounds(span.bytes)[1]))
    moment = max(loads, key=loads.__getitem__, default=0)
    return [key for key, span in lifetimes.items() if span.first <= moment <= span.last]


def _pack(sizes: list[int], spans: list[Lifetime], rivals: list[set[int]]) -> dict[int, int]:
    """The best of a few greedy packings; none of them wins on every graph."""
    priorities: list[Callable[[int], float]] = [
        lambda n: -sizes[n],
        lambda n: -sizes[n] * (spans[n].last - spans[n].first + 1),
        lambda n: spans[n].first - spans[n].last,
        lambda n: spans[n].first,
        lambda n: -spans[n].last,
    ]
    packings = []
    for priority in priorities:
        offsets: dict[int, int] = {}
        for number in sorted(range(len(sizes)), key=priority):
            offset = 0
            for start, size in sorted(
                (offsets[n], sizes[n]) for n in rivals[number] if n in offsets
            ):
                if offset + sizes[number] <= start:
                    break
                offset = max(offset, start + size)
            offsets[number] = offset
        packings.append(offsets)
    return min(packings, key=lambda o: max((o[n] + sizes[n] for n in o), default=0))
